"""The output files, and reruns."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import pytest
import slicerio
from filelock import FileLock
from PIL import Image

from nnunetv2_mamba import segment
from nnunetv2_mamba.evaluation.burden import list_lesions
from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.evaluation.overlay import PREDICTION_COLOUR
from nnunetv2_mamba.inference.segmentation.model import select_lesion_regions
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.utils.errors import InputError
from tests.datasets.files import AFFINE, read_all_files, save_nifti, save_reoriented
from tests.segmentation.scans import make_model, make_numbers, make_voxels, read_array, read_rows, save_series


@pytest.fixture
def scan(source):
    return save_nifti(source / "a.nii.gz", make_voxels(), description="Private")


def test_slicer_reads_names_colours_and_geometry(network_inputs, scan, output, tmp_path):
    model = make_model(tmp_path / "model", labels={"background": 0, "liver": 1, "<b>Läsion": 2})
    (case,) = segment(model, scan, output)
    actual = slicerio.read_segmentation(str(case.report.with_name("lesions.seg.nrrd")))
    np.testing.assert_array_equal(actual["voxels"], make_numbers())
    np.testing.assert_allclose(actual["ijkToLPS"], np.diag([-1, -1, 1, 1]) @ AFFINE)
    assert [item["labelValue"] for item in actual["segments"]] == [1, 2]
    assert "Segment1_Name:=<b>Läsion 2\n".encode() in case.report.with_name("lesions.seg.nrrd").read_bytes()
    page = case.report.read_text()
    colours = [", ".join(str(round(255 * value)) for value in item["color"]) for item in actual["segments"]]
    assert colours[0] != colours[1] and all(f"rgb({colour})" in page for colour in colours)
    assert "&lt;b&gt;Läsion 2" in page and "<b>Läsion" not in page


def test_the_table_agrees_with_the_lesions_command_and_evaluate_reads_the_masks(model, source, output, tmp_path):
    save_reoriented(source / "a.nii.gz", make_voxels())
    (case,) = segment(model, source, output, keep_names=True)
    expected, burdens = list_lesions(output, labels={"tumour": 2}, workers=1)
    assert [lesion[:-1] for lesion in case.lesions] == expected and case.burdens == burdens
    rows = read_rows(case.report.with_name("lesions.csv"))
    assert [float(row["confidence"]) for row in rows] == pytest.approx([0.9, 0.75])
    assert read_rows(output / "lesions.csv") == rows and read_rows(output / "burden.csv")[0]["lesions"] == "2"
    save_nifti(tmp_path / "labels" / "a.nii.gz", (make_voxels() > 50) + (make_numbers() > 0).astype(np.uint8))
    assert evaluate(tmp_path / "labels", output, workers=1).labels["tumour"].means["dice"].mean == 1


def test_the_page_shows_each_lesion_in_radiological_orientation(model, source, output):
    """Feet first: the large lesion, in the first columns and rows, is left and anterior."""
    (case,) = segment(model, save_series(source, ImageOrientationPatient=[-1, 0, 0, 0, 1, 0]), output)
    page = case.report.read_text()
    images = [np.array(Image.open(io.BytesIO(base64.b64decode(text)))) for text in re.findall('base64,([^"]*)', page)]
    assert len(images) == 4 and "confidence 0.90, image 3" in page
    for overview, expected in zip(images[::2], [(2.5 / 11, 10.5 / 14), (7.5 / 11, 3 / 14)], strict=True):
        outline = np.argwhere((overview == PREDICTION_COLOUR).all(-1))
        assert (outline.min(0) + outline.max(0)) / 2 / overview.shape[:2] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("labels", "calibrated", "expected"),
    [
        ({"liver": 1, "tumour": 2, "cyst": 3}, [], ["tumour", "cyst"]),
        ({"Leber": 1, "Herd": 2}, ["Herd"], ["Herd"]),
        ({"liver": [1, 2], "tumour": 2}, [], ["tumour"]),
        ({"core": [2, 3], "whole tumour": [1, 2, 3], "enhancing": 3}, [], ["whole tumour"]),
        ({"Anterior": 1, "Posterior": 2, "ignore": 3}, [], ["Anterior", "Posterior"]),
    ],
)
def test_the_default_lesion_labels(labels, calibrated, expected):
    assert list(select_lesion_regions(DatasetJson(labels={"background": 0} | labels), None, calibrated)) == expected


def test_labels_select_what_is_numbered(model, scan, output):
    (case,) = segment(model, scan, output, labels={"tumour": 2, "rest": 1})
    assert [(lesion.label, lesion.lesion) for lesion in case.lesions] == [("tumour", 1), ("tumour", 2), ("rest", 3)]
    (case,) = segment(model, scan, output, labels={"all": [1, 2]})
    assert [lesion.confidence for lesion in case.lesions] == pytest.approx([1])
    for labels, message in [({"a": 3}, "the model predicts liver=1, tumour=2"), ({"a": 2, "b": [1, 2]}, "shares")]:
        with pytest.raises(InputError, match=message):
            segment(model, scan, output, labels=labels)


def test_noise_is_refused(model, source, output):
    voxels = np.zeros((40, 40, 12), np.int16)
    voxels[::2, ::2, ::2] = 300
    (case,) = segment(model, save_nifti(source / "noise.nii", voxels), output)
    assert "2,400 lesions, and the limit is 2,000" in case.error


def test_a_rerun_skips_only_what_is_unchanged(model, scan, output, network_inputs):
    def get_status(**options):
        return segment(model, scan, output, keep_names=True, **options)[0].status

    first, files = segment(model, scan, output, keep_names=True), read_all_files(output)
    (second,) = segment(model, scan, output, keep_names=True, device="cpu")
    assert second.status == "skipped" and second.lesions == first[0].lesions
    assert len(network_inputs) == 1 and read_all_files(output) == files
    for options in ({"use_mirroring": False}, {"folds": [0, 1]}, {"labels": {"lesion": 2}}, {"checkpoint": "best"}):
        assert [get_status(**options), get_status(**options), get_status()] == ["segmented", "skipped", "segmented"]
    for change in (
        lambda: (model / "fold_0" / "checkpoint_final.pth").write_text("Weights"),
        lambda: (model / "plans.json").write_text('{"dataset_name": "Dataset001_Tiny", "spacing": 1}'),
        lambda: save_nifti(scan, make_voxels(1)),
        lambda: (output / "a" / "report.html").unlink(),
        lambda: (output / "a.nii.gz").unlink(),
    ):
        change()
        assert [get_status(), get_status()] == ["segmented", "skipped"]


def test_a_changed_slice_or_series_is_segmented_again(model, source, output):
    assert segment(model, save_series(source), output)[0].status == "segmented"
    assert segment(model, source.rename(source.with_name("moved")), output)[0].status == "skipped"
    assert segment(model, save_series(source, voxels=make_voxels(9)), output)[0].status == "segmented"
    assert segment(model, save_series(source, 3), output, series=3)[0].status == "segmented"
    assert len(list(output.glob("*/lesions.dcm"))) == 2


def test_an_edited_result_is_replaced_only_on_request(model, scan, output):
    (case,) = segment(model, scan, output)
    (path := case.report.with_name("lesions.seg.nrrd")).write_text("corrected in 3D Slicer")
    (notes := path.with_name("notes.txt")).write_text("mine")
    assert segment(model, scan, output)[0].status == "skipped"
    (case,) = segment(model, scan, output, use_mirroring=False)
    assert "lesions.seg.nrrd was edited" in case.error and path.read_text() == "corrected in 3D Slicer"
    assert segment(model, scan, output, use_mirroring=False, overwrite=True)[0].status == "segmented"
    assert read_array(path).max() == 2 and notes.read_text() == "mine"


@pytest.mark.parametrize("interrupted_name", ["record.json.partial", "a.nii.gz", "lesions.csv", "report.html"])
def test_an_interrupted_run_is_completed(interrupted_name, model, scan, output, monkeypatch):
    segment(model, scan, output, keep_names=True, labels={"old": 1})
    replace = Path.replace

    def interrupt(path, target):
        if path.name == interrupted_name:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt)
        segment(model, scan, output, keep_names=True)
    (case,) = segment(model, scan, output, keep_names=True)
    assert case.status == "segmented" and len(read_rows(output / "a" / "lesions.csv")) == 2
    assert not list(output.glob(".incomplete*"))


def test_the_output_cannot_replace_other_files(model, scan, source, output):
    (case,) = segment(model, scan, output)
    before = read_all_files(source.parent)
    for arguments, message in [
        ((scan, source), "contains an input"),
        ((case.mask, output), "contains an input"),
        ((scan, model / "fold_0"), "was not written by `segment`"),
    ]:
        with pytest.raises(InputError, match=message):
            segment(model, *arguments, keep_names=True, overwrite=True)
    with FileLock(output / ".lock"), pytest.raises(InputError, match="another `segment`"):
        segment(model, scan, output)
    assert read_all_files(source.parent) == before
