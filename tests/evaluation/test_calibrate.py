"""`calibrate`, `evaluate` and `lesions` on probabilities that nnU-Net exports for scans that are not stored in RAS."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.inference.export_prediction import export_prediction_from_logits
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.evaluation.froc import compute_froc
from nnunetv2_mamba.evaluation.metrics import LesionScore
from nnunetv2_mamba.evaluation.operating_point import LesionCriteria, read_operating_point
from nnunetv2_mamba.evaluation.summary import load_summary
from tests.evaluation.helpers import (
    make_box_mask,
    make_image,
    read_array,
    read_csv,
    read_files,
    run_command,
    save_images,
)
from tests.workflow.commands import install_stored_model
from tests.workspace import STORED_DIRECTORY, edit_json

SHAPE = (16, 16, 20)  # two equal sizes, so that the shape does not reveal the axis order
ORGAN = np.s_[1:9, 1:12, 1:14]
STRONG, FAINT, SPECK = np.s_[2:5, 2:5, 2:6], np.s_[5:8, 7:10, 8:11], np.s_[2:3, 9:10, 3:4]
DETACHED = np.s_[12:15, 11:15, 15:19]
ORIENTATIONS = {"a": "LPS", "b": "ASL", "c": "RIP", "d": "PLI"}


def export_case(plans, dataset, path, lesion_probabilities, orientation):
    """Let nnU-Net read a probability map in place of a scan, and export it as the network's output."""
    configuration, reader = plans.get_configuration("3d_fullres"), plans.image_reader_writer_class()
    lesion = sum(make_box_mask(box, shape=SHAPE) * value for box, value in lesion_probabilities)
    organ = make_box_mask(ORGAN, shape=SHAPE) * (1 - lesion)
    channels, scan = [], path.parents[2] / "scan.nii.gz"
    for channel in (1 - organ - lesion, organ, lesion):
        sitk.WriteImage(sitk.DICOMOrient(make_image(channel.astype(np.float32), oblique=True), orientation), scan)
        [voxels], properties = reader.read_images([str(scan)])
        channels.append(np.log(voxels.clip(1e-9)).transpose(plans.transpose_forward))
    shape = channels[0].shape
    properties |= {
        "shape_before_cropping": shape,
        "shape_after_cropping_and_before_resampling": shape,
        "bbox_used_for_cropping": [[0, size] for size in shape],
    }
    export_prediction_from_logits(np.stack(channels), properties, configuration, plans, dataset, str(path), True, 1)


@pytest.fixture
def model(request, tmp_path, monkeypatch):
    """Two folds of two cases. Case d has only a faint lesion, so its mask has no lesion at all."""
    for variable in ("nnUNet_results", "nnUNet_raw", "nnUNet_preprocessed"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    model = install_stored_model(STORED_DIRECTORY / "format_1" / "PromptMambaTrainer")
    shutil.copytree(model / "fold_0", model / "fold_1")
    reader = getattr(request, "param", "NibabelIOWithReorient")
    edit_json(
        model / "plans.json",
        lambda plans: plans.update(image_reader_writer=reader, dataset_name=model.parent.name, mamba_orientation="LAS"),
    )
    plans, dataset = PlansManager(str(model / "plans.json")), json.loads((model / "dataset.json").read_text())
    for index, (case, orientation) in enumerate(ORIENTATIONS.items()):
        predicted = [(FAINT, 0.35)] + [(STRONG, 0.9 - index / 100), (SPECK, 0.95), (DETACHED, 0.7)] * (case != "d")
        (directory := model / f"fold_{index // 2}" / "validation").mkdir(exist_ok=True)
        export_case(plans, dataset, directory / case, predicted, orientation)
        labels = make_box_mask(ORGAN, shape=SHAPE) + make_box_mask(FAINT, *[STRONG] * (case != "d"), shape=SHAPE)
        reference = sitk.DICOMOrient(make_image(labels, oblique=True), orientation)
        save_images(tmp_path / "nnUNet_raw" / model.parent.name / "labelsTr", {case: reference})
    return model


@pytest.mark.parametrize("model", ["NibabelIOWithReorient", "SimpleITKIOWithReorient", "SimpleITKIO"], indirect=True)
def test_calibration_recovers_the_references(model, tmp_path, capsys):
    assert run_command("calibrate", model, "-np", 1, "-o", tmp_path / "masks") == 0
    expected = LesionCriteria(threshold=0.3, min_volume_mm3=2, organ="organ")
    assert read_operating_point(model, [0, 1]).criteria == {"lesion": expected}
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [line[1:3] for line in lines[1:3]] == [["uncalibrated", "0.375"], ["calibrated", "1.000"]]
    for path in (tmp_path / "nnUNet_raw").rglob("*.nii.gz"):
        np.testing.assert_array_equal(read_array(tmp_path / "masks" / path.name), read_array(path))


def test_an_empty_mask_takes_its_axis_order_from_the_plans(model, tmp_path):
    """Every axis order reproduces an empty mask."""
    for path in model.glob("fold_*/validation/*.npz"):
        lesion = np.load(path)["probabilities"][2] * 0.5
        np.savez(path, probabilities=np.stack([1 - lesion, 0 * lesion, lesion]))
        sitk.WriteImage(sitk.ReadImage(mask := path.with_suffix(".nii.gz")) * 0, mask)
    assert run_command("calibrate", model, "-np", 1, "-o", tmp_path / "masks") == 0
    for path in (tmp_path / "nnUNet_raw").rglob("*.nii.gz"):
        assert (read_array(tmp_path / "masks" / path.name)[read_array(path) == 2] == 2).all()


def test_a_dry_run_on_one_fold_splits_it_and_changes_nothing(model, capsys):
    files = read_files(model)
    assert run_command("calibrate", model, "--folds", 0, "--dry-run", "--false-positives", 0, "-np", 1) == 0
    assert "only one fold" in capsys.readouterr().out and read_files(model) == files


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (Path.unlink, [], "nnUNetv2_train Dataset001_Tiny 3d_fullres 1 -tr PromptMambaTrainer -p tiny --val --npz"),
        (lambda path: shutil.copy(path.with_stem("d"), path), [], "c.npz does not reproduce c.nii.gz"),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), [], "c.npz: cannot be read"),
        (lambda path: np.savez(path, probabilities=np.zeros((2, *SHAPE))), [], "shape (3, z, y, x)"),
        (lambda path: np.savez_compressed(path, probabilities=np.zeros(10**6)), [], "too many"),
        (None, ["--organs", "organ", "lesion"], "no lesion label"),
        (None, ["--organs", "liver"], "no label 'liver'"),
        (None, ["--false-positives", "nan"], "must be finite"),
        (None, ["--folds", "7"], "are [0, 1]"),
    ],
)
def test_bad_input_leaves_the_model_unchanged(model, tmp_path, capsys, change, options, message):
    if change:
        change(model / "fold_1/validation/c.npz")
    files = read_files(model)
    assert run_command("calibrate", model, "-np", 1, "-o", tmp_path / "masks", *options) == 1
    assert message in capsys.readouterr().err
    assert read_files(model) == files and not (tmp_path / "masks").exists()


def test_evaluate_reports_confidences_and_the_froc_curve(model, tmp_path):
    assert run_command("evaluate", model, "-o", tmp_path / "scores", "-np", 1) == 0
    rows = [row for row in read_csv(tmp_path / "scores/lesions.csv") if (row["case"], row["label"]) == ("b", "lesion")]
    assert [row["status"] for row in rows] == ["detected", "missed", "false_positive", "false_positive"]
    assert [row["confidence"] and round(float(row["confidence"]), 5) for row in rows] == [0.89, "", 0.7, 0.95]
    [(label, curve)] = load_summary(tmp_path / "scores").froc.items()
    assert (label, curve.recall_at_rates[0.5], curve.recall_at_rates[1]) == ("lesion", 0, 3 / 7)
    assert "<h2>FROC</h2>" in (tmp_path / "scores/report.html").read_text("utf-8")
    assert not evaluate(None, model, confidences=False, workers=1).froc


def test_stale_probabilities_cost_only_the_confidences(model, tmp_path, capsys):
    directory = model / "fold_1/validation"
    shutil.copy(directory / "d.npz", directory / "c.npz")
    summary = evaluate(None, model, workers=1)
    assert not summary.froc and "1 of 4 cases have no confidences" in summary.notes[-1]
    assert summary.labels["lesion"].detected_lesions == 3
    assert run_command("lesions", directory, "-np", 1) == 0
    assert "1 of 2 cases have no confidences" in capsys.readouterr().out


@pytest.mark.parametrize("has_plans", [True, False], ids=["prediction", "ensemble"])
def test_lesions_lists_confidences(model, tmp_path, capsys, has_plans):
    masks = shutil.copytree(model / "fold_0/validation", tmp_path / "predicted")
    for name in ["dataset.json"] + ["plans.json"] * has_plans:
        shutil.copy(model / name, masks)
    assert run_command("lesions", masks, "-o", tmp_path / "out", "--labels", "lesion=2", "-np", 1) == 0
    actual = [float(row["confidence"]) for row in read_csv(tmp_path / "out/lesions.csv")]
    assert actual == pytest.approx([0.7, 0.9, 0.95, 0.7, 0.89, 0.95])
    for options in ([], ["--no-confidences"]):
        capsys.readouterr()
        assert run_command("lesions", masks / "b.nii.gz", *options) == 0
        assert ("confidence" in capsys.readouterr().out) != bool(options)


def test_froc_equals_a_count_at_every_confidence():
    rng = np.random.default_rng(0)
    statuses = rng.choice(["detected", "missed", "false_positive"], 300)
    confidences = np.where(statuses == "missed", np.nan, rng.integers(1, 40, 300) / 40)  # with ties
    blank = LesionScore._make([None] * len(LesionScore._fields))
    lesions = [
        blank._replace(status=status, confidence=None if status == "missed" else confidence)
        for status, confidence in zip(statuses, confidences, strict=True)
    ]
    points = [
        (
            confidence,
            np.sum((statuses == "false_positive") & (confidences >= confidence)) / 16,
            np.sum((statuses == "detected") & (confidences >= confidence)) / np.sum(statuses != "false_positive"),
        )
        for confidence in sorted(set(confidences[statuses != "missed"]), reverse=True)
    ]
    curve = compute_froc(lesions, 16)
    assert list(zip(curve.min_confidences, curve.false_positives_per_scan, curve.recalls, strict=True)) == points
    for limit, actual in curve.recall_at_rates.items():
        assert actual == max([0] + [recall for _, rate, recall in points if rate <= limit])
    assert compute_froc([blank._replace(status="missed")], 1).mean_recall == 0
    assert compute_froc([blank._replace(status="false_positive", confidence=0.5)], 1) is None


@pytest.mark.parametrize("name", ["summary_version_1.json", "summary_without_froc.json"])
def test_stored_summaries_open_whole(name):
    path = Path(__file__).with_name(name)
    summary = load_summary(path)
    assert not summary.froc and summary.labels["lesion"].cases == 2

    def assert_contains(actual, stored):
        if isinstance(stored, dict | list):
            for key in stored if isinstance(stored, dict) else range(len(stored)):
                assert_contains(actual[key], stored[key])
        else:
            assert actual == stored

    assert_contains(summary.model_dump(mode="json"), json.loads(path.read_bytes()))
