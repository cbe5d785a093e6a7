"""Which cases, series and channels `segment` finds, and what the network receives."""

import json
import os
import re
import shutil
import zipfile

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from nnunetv2_mamba import segment
from nnunetv2_mamba.cli.main import main
from nnunetv2_mamba.datasets.conversion import convert
from nnunetv2_mamba.datasets.layouts import LAYOUTS
from nnunetv2_mamba.io.geometry import is_same_grid
from tests.datasets.files import make_scan, read_all_files, save_nifti, save_reoriented, transform_affine
from tests.segmentation.scans import (
    SHAPE,
    assert_no_identifiers,
    make_model,
    make_numbers,
    make_voxels,
    read_array,
    save_series,
)

DERIVED = ["DERIVED", "SECONDARY"]


def assert_same_channels(images, paths):
    assert len(images) == len(paths)
    for image, expected in zip(images, map(sitk.ReadImage, paths), strict=True):
        assert is_same_grid(image, expected)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image), sitk.GetArrayFromImage(expected))


def list_series_numbers(cases):
    return [[int(number) for number in re.findall(r"number (\d+)", " ".join(case.notes))] for case in cases]


def write_export(directory):
    """Two patients, each with one usable series among others."""
    for patient in (1, 2):
        study = directory / "DICOM" / f"Private_4711-{patient}" / "20240102"
        save_series(study / "S1", 1, patient, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
        save_series(study / "S2", 2, patient)
        save_series(study / "S3", 3, patient, ImageType=DERIVED)
        save_series(study / "S4", 4, patient, positions=[(0, 0, 0)] * SHAPE[2], SeriesDescription="Monitoring")
        save_series(study / "S5", 5, patient, Modality="PT")
        report = pydicom.Dataset()
        report.SOPClassUID, report.SOPInstanceUID = pydicom.uid.BasicTextSRStorage, "2.25.9"
        report.save_as(study / "report.dcm", implicit_vr=True, enforce_file_format=True)
    shutil.copytree(study / "S2", study / "S2 - Copy")
    (study / "S2b").mkdir()
    for path in sorted((study / "S2").iterdir())[:3]:  # one series in two directories
        path.rename(study / "S2b" / path.name)
    (directory / "README.TXT").write_text("Private")
    (directory / "logo.png").write_text("not decoded")


@pytest.mark.parametrize("packing", ["directory", "zip", "directory of zips"])
def test_an_export_gives_one_case_per_study(packing, model, source, output, run, tmp_path):
    write_export(source / "export")
    path = source
    if packing != "directory":
        archive = shutil.make_archive(source / "Private 4711", "zip", source / "export")
        shutil.rmtree(source / "export")
        path = archive if packing == "zip" else source
    before = read_all_files(source)
    text = run(model, path, "-o", output)
    assert text.count("tumour: 2 found") == text.count("number 2, CT, 14 x 11 x 7, axial, abdomen") == 2
    assert len(list(output.glob("*/lesions.dcm"))) == 2 and read_all_files(source) == before
    assert_no_identifiers(text, output)
    listing = run(model, path, "--list")
    for mask in output.glob("*.nii.gz"):
        assert re.search(rf"{mask.name[:-7]}\t{re.escape(str(source))}.*/DICOM/Private_4711-./20240102/S2", listing)


def test_series_are_found_however_their_files_are_distributed(model, source):
    for patient in (1, 2, 3):
        for index, path in enumerate(list(save_series(source / "all", patient=patient).iterdir())):
            (source / str(index)).mkdir(exist_ok=True)
            path.rename(source / str(index) / path.name)
    cases = segment(model, source)
    assert len(cases) == 3 and all("14 x 11 x 7" in case.notes[0] for case in cases)


def test_ambiguous_series_are_listed_and_can_be_selected(model, source, output, run):
    save_series(source, 2, SeriesDescription="Müller arterial")
    save_series(source, 3, SeriesDescription="Müller  Portal")
    save_series(source, 7, patient=2)
    text = run(model, source, "-o", output, status=1)
    assert "2 series of this study match" in text and "Cases: 1 failed, 1 segmented" in text
    assert_no_identifiers(text, output)
    portal_id = re.search(r"(series-\w+): number 3, CT, 14 x 11 x 7, axial, Portal", text)[1]
    assert list_series_numbers(segment(model, source, series=portal_id)) == [[3], [7]]
    assert list_series_numbers(segment(model, source, series=[2, "007"])) == [[2], [7]]
    cases = segment(model, source, series="ct=müller PORTAL ")
    assert list_series_numbers(cases[:1]) == [[3]] and "no series of this study match" in cases[1].error
    assert list_series_numbers(segment(model, source / "Private.1.3.0")) == [[3]]
    assert "has no series-00000000" in run(model, source, "--list", "--series", "series-00000000", status=1)


def test_mr_series_are_matched_to_channels_by_sequence(network_inputs, source, tmp_path):
    descriptions = ["t2_tse_tra", "ep2d_diff_TRACEW", "ep2d_diff_ADC", "t2_tirm_dark-fluid", "Ax T1 FLAIR"]
    for number, description in enumerate(descriptions, 1):
        save_series(source, number, Modality="MR", SeriesDescription=description, ImageType=DERIVED)
    model = make_model(tmp_path / "stroke", ["DWI", "ADC", "FLAIR"])
    assert list_series_numbers(segment(model, source)) == [[2, 3, 4]]
    assert list_series_numbers(segment(model, source, series="flair=1")) == [[2, 3, 1]]
    assert "T1, T1ce would read the same" in segment(make_model(tmp_path / "t1", ["T1", "T1ce"]), source)[0].error
    for name in ("SWI", "CT"):
        assert "no series of this study match" in segment(make_model(tmp_path / name, [name]), source)[0].error


def test_a_faulty_case_is_reported_without_names_and_stops_no_other(model, source, output, run):
    directories = [save_series(source / f"Private {patient}", patient=patient) for patient in range(1, 6)]
    (directories[0] / "Private.1.2.3").unlink()
    path = directories[1] / "Private.2.2.4"
    path.write_bytes(path.read_bytes()[:-40])
    os.rename(directories[2], os.fsencode(source) + b"/M\xfcller")
    (source / "Private: 4711.dcm").write_text("damaged")
    (source / "Private.zip").write_text("damaged")
    (source / "Private link").symlink_to(source / "Private target")
    path = save_nifti(source / "Müller's scan.nii.gz", make_voxels())
    path.write_bytes(path.read_bytes()[:-20])
    text = run(model, source, "-o", output, status=1)
    assert "6 failed, 2 segmented" in text
    assert "<input>: <image 3> and <image 5> are 8 mm apart" in text and "<image 5>: cannot be read" in text
    assert "<path>: the name is not valid UTF-8" in text and "not a zip file" in text
    assert_no_identifiers(text, output)
    assert "Private.1.2.2 and Private.1.2.4" in run(model, source, "-o", output, "--keep-names", status=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "found neither DICOM images"),
        (["--image", "CT={case}.nii.gz"], "no file or directory matches"),
        (["--image", "MR={case}.nii.gz"], "no channel 'mr'; its channels are 0 (CT)"),
        (["--image", "a/{case}.nii", "b/{case}.nii"], "one CHANNEL=PATTERN for each"),
        (["--layout", "isles2022"], "has the channels DWI, ADC, FLAIR"),
        (["--masks", "masks"], "--masks is for models with a prompt channel"),
        (["--series", "CT="], "--series takes CHANNEL=SERIES"),
        (["-c", "2d"], "select one of its models"),
    ],
)
def test_an_unusable_option_writes_nothing(options, message, model, source, output, run):
    text = run(model, source, "-o", output, *options, status=1)
    assert message in text and not output.exists()
    assert_no_identifiers(text, output)


def test_an_archive_is_validated_and_removed(model, source, output, run, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    with zipfile.ZipFile(archive := source / "a.ZIP", "w") as file:
        for path in save_series(tmp_path / "series").iterdir():
            file.write(path, f"../../Private/{path.name}")
    assert "2 found" in run(model, archive, "-o", output) and not any(temporary.iterdir())
    archive.write_bytes(archive.read_bytes().replace(b"abdomen", b"abdomem", 1))
    text = run(model, archive, "-o", output, status=1)
    assert "member 1 of 7 cannot be extracted" in text and not any(temporary.iterdir())
    assert_no_identifiers(text + run(model, source / "Private" / "missing 4711.zip", "--list", status=1), output)


def test_image_files_of_any_name_are_cases(model, source, output, run):
    save_nifti(source / "Müller 2024_4711.NII", make_voxels(1))
    sitk.WriteImage(sitk.ReadImage(save_nifti(source / "Private_0017.nii.gz", make_voxels(2))), source / "=1+1.nrrd")
    (source / "._Private.nii.gz").write_text("resource fork")
    text = run(model, source, "-o", output)
    assert text.count("2 found") == 3
    assert_no_identifiers(text, output)
    cases = segment(model, source, source / "results", keep_names=True)
    assert [case.name for case in cases] == ["=1+1", "Müller 2024_4711", "Private_0017"]
    assert "\n'=1+1,tumour,1," in (source / "results" / "lesions.csv").read_text()
    assert len(segment(model, source, images="**/{case}.nii.gz")) == 3  # the results are no input
    assert segment(model, source / "Private_0017.nii.gz", output)[0].status == "skipped"


def test_channel_suffixes_must_fit_the_model(network_inputs, source, output, tmp_path):
    for name in ("a_0000", "a_0001", "b_0000", "c_0000", "c_0002"):
        save_nifti(source / f"{name}.nii.gz", make_voxels())
    cases = segment(make_model(tmp_path / "model", ["T1", "T2"]), source, output, keep_names=True)
    assert cases[0].status == "segmented" and len(network_inputs[0]) == 2
    assert "found 1 channel(s), but the model reads 0 (T1), 1 (T2)" in cases[1].error and "[0, 2]" in cases[2].error


def test_channels_are_those_that_convert_wrote(network_inputs, source, output, tmp_path):
    prefix = "sub-strokecase0009_ses-0001"
    save_nifti(source / "raw" / f"{prefix}_dwi.nii.gz", make_voxels())
    save_reoriented(source / "raw" / f"{prefix}_adc.nii.gz", make_scan(1, SHAPE))
    save_nifti(source / "raw" / f"{prefix}_flair.nii.gz", make_scan(2, (9, 9, 5)), transform_affine((0.3, 1, 0), 1.4))
    save_nifti(source / "derivatives" / f"{prefix}_msk.nii.gz", make_numbers())
    convert(LAYOUTS["isles2022"], source, dataset := tmp_path / "dataset", workers=1)
    keys = json.loads((dataset / "dataset.json").read_text())
    del keys["labels"]
    model = make_model(tmp_path / "model", **keys)
    names = ["flair", "dwi", "adc"]
    for index, options in enumerate(
        [
            {"layout": "isles2022"},
            {"images": [f"{name}=**/{{case}}_{name}.nii.gz" for name in names]},
            {"images": [f"{name}=raw/{prefix}_{name}.nii.gz" for name in names]},
        ]
    ):
        (case,) = segment(model, source, output / str(index), **options)
        assert_same_channels(network_inputs[index], sorted(dataset.glob("imagesTr/*")))
        np.testing.assert_array_equal(read_array(case.mask) == 2, make_numbers() > 0)


def test_a_placeholder_header_is_repaired_as_in_convert(model, network_inputs, source, output, tmp_path):
    save_nifti(source / "volume-28.nii", make_voxels(), np.eye(4))
    save_nifti(source / "segmentation-28.nii", make_numbers(), np.eye(4))
    convert(LAYOUTS["lits"], source, tmp_path / "dataset", workers=1)
    (case,) = segment(model, source, output, layout="lits")
    assert_same_channels(network_inputs[0], list(tmp_path.glob("dataset/imagesTr/*")))
    assert is_same_grid(sitk.ReadImage(case.mask), sitk.ReadImage(source / "volume-28.nii"))


def test_patterns_match_dicom_directories_and_report_incomplete_cases(model, source, output):
    save_series(source / "Private1" / "ct")
    save_series(source / "Private2" / "ct", 2, patient=2)
    save_series(source / "Private2" / "ct", 3, patient=2)
    save_series(source / "Private3" / "CT scan", patient=3)
    cases = segment(model, source, output, images="{case}/ct")
    assert cases[0].report.with_name("lesions.dcm").is_file()
    assert "2 series" in cases[1].error and "although files in sibling directories do" in cases[2].error
    assert_no_identifiers(repr(cases), output)


def test_the_ct_window_of_a_merged_dataset_clips_only_ct(network_inputs, source, output, tmp_path):
    save_nifti(source / "ct.nii.gz", make_voxels())
    save_nifti(source / "mr.nii.gz", make_voxels().clip(min=0))
    segment(make_model(tmp_path / "model", ["zscore"], ct_window=[0, 120], case_sources={"a": "A"}), source, output)
    ranges = [(voxels.min(), voxels.max()) for (image,) in network_inputs for voxels in [sitk.GetArrayFromImage(image)]]
    assert ranges == [(0, 120), (0, 360)]


def test_a_colour_image_is_three_channels(network_inputs, source, output, tmp_path):
    pixels = np.zeros((20, 30, 3), np.uint8)
    pixels[3:6, 20:24, 0] = 255
    sitk.WriteImage(sitk.GetImageFromArray(pixels, isVector=True), source / "photo.png")
    (case,) = segment(make_model(tmp_path / "model", "RGB"), source, output)
    assert case.error is None and len(network_inputs[0]) == 3 and case.lesions[0][5:7] == (21.5, 4)
    np.testing.assert_array_equal(read_array(case.report.with_name("lesions.seg.nrrd"))[..., 0], pixels[..., 0].T > 0)


class TestPrompts:
    @pytest.fixture
    def model(self, network_inputs, tmp_path):
        return make_model(tmp_path / "model", ["CT", "noNorm"], prompt_channel=1)

    @pytest.fixture
    def masks(self, source, tmp_path):
        save_nifti(source / "Private_0000.nii.gz", make_voxels())
        organ = np.zeros(SHAPE, np.uint8)
        organ[1:4, 1:4, 1:3] = 1
        save_reoriented(tmp_path / "masks" / "Private" / "liver.nii.gz", organ)
        save_nifti(tmp_path / "masks" / "Private" / "spleen.nii.gz", 1 - organ)
        return tmp_path / "masks"

    def test_the_prompt_is_that_of_add_prompts(self, model, masks, network_inputs, source, output, tmp_path):
        prompted = tmp_path / "prompted"
        assert main(["add-prompts", str(source), "-o", str(prompted), "--masks", str(masks), "--organ", "liver"]) == 0
        segment(model, source, output / "0", masks=masks, organs="liver")
        segment(model, source, output / "1", masks=masks / "Private", organs="liver")
        segment(model, source, output / "2", masks=masks / "Private" / "liver.nii.gz")
        segment(model, prompted, output / "3")
        assert len(network_inputs) == 4
        for images in network_inputs:
            assert_same_channels(images, sorted(prompted.glob("*.nii.gz")))
        assert segment(model, source, output / "0", masks=masks, organs="spleen")[0].status == "segmented"

    def test_another_models_results_prompt_a_dicom_series(self, model, network_inputs, source, output, tmp_path):
        segment(make_model(tmp_path / "organ model"), save_series(source), tmp_path / "organs")
        (case,) = segment(model, source, output, masks=tmp_path / "organs")
        assert case.status == "segmented" and sitk.GetArrayFromImage(network_inputs[1][1]).any()

    def test_missing_masks_fail_the_case(self, model, masks, source, output, run):
        save_nifti(source / "Müller_0000.nii.gz", make_voxels(1))
        text = run(model, source, "-o", output, status=1)
        assert text.count("give the organ's mask with --masks") == 2
        text += run(model, source, "-o", output, "--masks", masks, "--organ", "liver", status=1)
        assert "1 failed, 1 segmented" in text and "--masks has no file or directory for this case" in text
        assert_no_identifiers(text, output)

    def test_a_models_predictions_for_its_training_cases_are_rejected(
        self, model, masks, source, output, run, tmp_path, monkeypatch
    ):
        monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
        shutil.copytree(source, tmp_path / "raw" / "Dataset001_Tiny" / "imagesTr")
        shutil.copy(model / "plans.json", masks)
        text = run(model, source, "-o", output, "--masks", masks, "--organ", "liver", status=1)
        assert "which was trained on these cases (case-" in text
        assert_no_identifiers(text, output)

    def test_ground_truth_needs_oracle(self, model, masks, network_inputs, source, output, run, tmp_path):
        shutil.copy(save_nifti(tmp_path / "labelsTs" / "Private.nii.gz", make_numbers()), path := masks / "copy.nii.gz")
        text = run(model, source, "-o", output, "--masks", path, status=1)
        assert "is the ground truth" in text and not network_inputs
        assert_no_identifiers(text, output)
        assert "ORACLE" in run(model, source, "-o", output, "--masks", path, "--oracle")
        assert json.loads((output / "dataset.json").read_text())["prompt_is_oracle"]
        assert "ORACLE" in next(output.glob("*/report.html")).read_text()
