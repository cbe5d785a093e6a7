import gzip
import json
import re
import shutil

import nibabel
import numpy as np
import pytest
from nnunetv2.imageio.natural_image_reader_writer import NaturalImage2DIO
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from nnunetv2_mamba.datasets.checks import check_folder
from nnunetv2_mamba.datasets.phantoms import write_phantoms
from nnunetv2_mamba.io.model_directory import FoldRecord, write_fold_record
from tests.datasets.files import (
    load_json,
    load_voxels,
    make_scan,
    read_all_files,
    save_dataset,
    save_nifti,
    save_reoriented,
)
from tests.workspace import STORED_DIRECTORY, requires_nnunet_2_9, run_command

# Voxels of 8 mm are the prompt's own cells, so the prompt of a box is that box.
AFFINE = nibabel.affines.from_matvec(np.diag([-8.0, 8, 8]), [40, -30, 16])
SHAPE = (15, 13, 11)
ORGAN = np.zeros(SHAPE, np.uint8)
ORGAN[1:8, 2:9, 3:10] = 1
LABELS = ORGAN.copy()
LABELS[3:5, 2:5, 5:7] = 2  # reaches the surface
PREDICTED = np.roll(ORGAN, 1, axis=0)
OTHER_PREDICTED = np.roll(ORGAN, 1, axis=1)
SPLITS = [{"train": ["b"], "val": ["a"]}, {"train": ["a"], "val": ["b"]}]


@pytest.fixture(autouse=True)
def single_process(monkeypatch):
    """An error terminates the worker pool, and restarting it would take longer than the tests."""
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")


@pytest.fixture
def dataset(raw):
    directory = save_dataset(raw / "Dataset001_Liver", {"a": LABELS, "b": LABELS}, affine=AFFINE, licence="CC0")
    (directory / "splits_final.json").write_text(json.dumps(SPLITS))
    return directory


@pytest.fixture
def masks(source):
    for case in "ab":
        save_nifti(source / f"{case}.nii.gz", PREDICTED, AFFINE)
    return source


@pytest.fixture
def model(raw, dataset):
    directory = raw.parent / "nnUNet_results" / dataset.name / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    for fold, cases, voxels in [(0, "a", PREDICTED), (1, "b", 2 * OTHER_PREDICTED), ("all", "ab", 0 * ORGAN)]:
        for case in cases:
            save_nifti(directory / f"fold_{fold}" / "validation" / f"{case}.nii.gz", voxels, AFFINE)
    shutil.copy(dataset / "dataset.json", directory)
    (directory / "plans.json").write_text(json.dumps({"dataset_name": dataset.name}))
    return directory


def load_prompt(raw, case):
    return load_voxels(*raw.glob(f"Dataset002_*/imagesTr/{case}_0001.nii.gz"))


def test_a_prompted_dataset(raw, run, dataset, masks):
    before = read_all_files(dataset)
    run("add-prompts", 1, "-d", 2, "--masks", masks, "-np", 2)
    prompted = raw / "Dataset002_Liver_prompted"
    assert read_all_files(dataset) == before
    assert load_json(prompted / "dataset.json") == load_json(dataset / "dataset.json") | {
        "channel_names": {"0": "CT", "1": "noNorm"},
        "prompt_channel": 1,
    }
    assert load_json(prompted / "splits_final.json") == SPLITS
    assert_array_equal(load_prompt(raw, "a"), PREDICTED)
    for path in dataset.glob("*Tr/*"):
        copy = prompted / path.relative_to(dataset)
        assert_array_equal(load_voxels(copy), load_voxels(path))
        assert b"Private" not in gzip.decompress(copy.read_bytes())
    assert check_folder(prompted) == []


def test_masks_are_aligned_by_position(raw, run, dataset, source):
    save_reoriented(source / "a_0000.NII", PREDICTED, AFFINE)
    finer = np.pad(PREDICTED.repeat(3, 2), [(0, 0), (0, 0), (6, 9)])
    save_nifti(
        source / "b.nii.gz",
        finer,
        AFFINE @ nibabel.affines.from_matvec(np.diag([1, 1, 1 / 3]), [0, 0, -7 / 3]),
    )
    run("add-prompts", dataset, "-d", 2, "--masks", source)
    for case in "ab":
        assert_array_equal(load_prompt(raw, case), PREDICTED)


def test_totalsegmentator_directories(raw, run, run_expecting_failure, dataset, source):
    for directory in ("a", "b/segmentations"):
        save_nifti(source / directory / "liver.nii.gz", PREDICTED, AFFINE)
        save_nifti(source / directory / "spleen.nii.gz", 1 - PREDICTED, AFFINE)
    assert "--organ: liver, spleen" in run_expecting_failure("add-prompts", 1, "-d", 2, "--masks", source)
    run("add-prompts", 1, "-d", 2, "--masks", source, "--organ", "liver")
    for case in "ab":
        assert_array_equal(load_prompt(raw, case), PREDICTED)


def test_one_file_with_many_organs(raw, run, run_expecting_failure, dataset, source):
    atlas = 5 * PREDICTED
    atlas[-1, 0, :4] = [1, 2, 3, 90]
    for case in "ab":
        save_nifti(source / f"{case}.nii.gz", atlas, AFFINE)
    command = ["add-prompts", 1, "-d", 2, "--masks", source]
    assert "contains 5 labels" in run_expecting_failure(*command)
    assert "value in this file" in run_expecting_failure(*command, "--organ", "liver")
    assert "every prompt would be empty" in run_expecting_failure(*command, "--organ", 6)
    run(*command, "--organ", 5)
    assert_array_equal(load_prompt(raw, "a"), PREDICTED)


@pytest.mark.parametrize("organ", [[], ["--organ", "liver"]])
def test_an_oracle_is_marked_and_shows_no_tumour(raw, run, dataset, organ):
    assert "ORACLE" in run("add-prompts", 1, "-d", 2, "--oracle", *organ)
    assert load_json(raw / "Dataset002_Liver_oracle/dataset.json")["prompt_is_oracle"] is True
    assert_array_equal(load_prompt(raw, "a"), ORGAN)


@pytest.mark.parametrize("voxels", [LABELS, ORGAN, (LABELS == 1).astype(np.uint8)])
def test_labels_cannot_pass_as_masks(run_expecting_failure, dataset, masks, voxels, tmp_path):
    save_reoriented(masks / "b.nii.gz", voxels, AFFINE)
    assert "b.nii.gz is the ground truth" in run_expecting_failure("add-prompts", 1, "-d", 2, "--masks", masks)
    assert "ground truth" in run_expecting_failure(
        "add-prompts", dataset / "imagesTr", "-o", tmp_path / "out", "--masks", masks
    )


def test_out_of_fold(raw, run, model):
    run("add-prompts", 1, "-d", 2, "--out-of-fold", model)
    assert_array_equal(load_prompt(raw, "a"), PREDICTED)
    assert_array_equal(load_prompt(raw, "b"), OTHER_PREDICTED)


@pytest.mark.parametrize("names", [("a", "b"), ("renamed", "other")])
def test_ground_truth_is_recognised_wherever_scans_and_masks_are(run, run_expecting_failure, dataset, tmp_path, names):
    scans, masks = tmp_path / "copies/scans", tmp_path / "elsewhere/masks"
    for name, voxels in zip(names, [PREDICTED, ORGAN], strict=True):
        save_nifti(scans / f"{name}_0000.nii.gz", make_scan(shape=SHAPE), AFFINE)
        save_reoriented(masks / f"{name}.nii.gz", voxels, AFFINE)
    command = ["add-prompts", scans, "-o", tmp_path / "out"]
    assert f"{names[1]}.nii.gz is the ground truth {dataset / 'labelsTr'}" in run_expecting_failure(
        *command, "--masks", masks
    )
    preprocessed = tmp_path / "nnUNet_preprocessed" / dataset.name
    preprocessed.mkdir()
    (dataset / "labelsTr").rename(preprocessed / "gt_segmentations")
    assert f"is the ground truth {preprocessed}" in run_expecting_failure(*command, "--masks", masks)
    assert "ORACLE" in run(*command, "--oracle", masks)


def test_ground_truth_outside_nnunet_raw_is_recognised_on_a_cropped_scan(run_expecting_failure, tmp_path):
    labels = save_dataset(tmp_path / "download", {"a": LABELS}, affine=AFFINE) / "labelsTr"
    save_nifti(tmp_path / "copies/scans/a_0000.nii.gz", make_scan(shape=(12, 12, 11)), AFFINE)
    command = ["add-prompts", tmp_path / "copies/scans", "-o", tmp_path / "out", "--masks", labels]
    assert "is the ground truth" in run_expecting_failure(*command)


def test_upsampled_ground_truth_is_recognised(run_expecting_failure, dataset, masks):
    affine = AFFINE @ nibabel.affines.from_matvec(np.diag([1, 1, 1 / 3]), [0, 0, -1 / 3])
    save_nifti(masks / "b.nii.gz", ORGAN.repeat(3, 2), affine)
    assert "b.nii.gz is the ground truth" in run_expecting_failure("add-prompts", 1, "-d", 2, "--masks", masks)


def test_a_mask_with_the_ground_truths_volume_is_accepted(raw, run, dataset, masks):
    almost_equal = ORGAN.copy()
    almost_equal[7, 8, 9], almost_equal[8, 5, 5] = 0, 1
    save_nifti(masks / "b.nii.gz", almost_equal, AFFINE)
    (raw / "Dataset009_Damaged/labelsTr").mkdir(parents=True)
    (raw / "Dataset009_Damaged/labelsTr/a.nii.gz").write_bytes(b"not an image")
    run("add-prompts", 1, "-d", 2, "--masks", masks)
    assert load_prompt(raw, "b")[almost_equal == 1].all()


@pytest.mark.parametrize("files", [["plans.json", "dataset.json"], ["dataset.json"]], ids=["predict", "ensemble"])
def test_in_sample_predictions_are_rejected(raw, run, run_expecting_failure, dataset, model, masks, tmp_path, files):
    for name in files:
        shutil.copy(model / name, masks)
    assert "trained on these cases (a, b)" in run_expecting_failure("add-prompts", 1, "-d", 2, "--masks", masks)
    shutil.copytree(dataset, raw / "Dataset003_Copy")
    assert "trained on these cases (a, b)" in run_expecting_failure("add-prompts", 3, "-d", 2, "--masks", masks)
    scans = tmp_path / "scans"
    save_nifti(scans / "a_0000.nii.gz", make_scan(99, SHAPE), AFFINE)  # another patient with a training case's name
    save_nifti(scans / "b_0000.nii.gz", load_voxels(dataset / "imagesTr/a_0000.nii.gz").astype(np.float32), AFFINE)
    command = ["add-prompts", scans, "-o", tmp_path / "out", "--masks", masks]
    assert "trained on these cases (b)" in run_expecting_failure(*command)
    (scans / "b_0000.nii.gz").unlink()
    assert "Prompted cases: 1" in run(*command)


@pytest.mark.full
@pytest.mark.parametrize(
    "command", ["nnUNetv2_predict", pytest.param("nnUNetv2_predict_streaming", marks=requires_nnunet_2_9)]
)
def test_in_sample_output_of_nnunets_commands_is_rejected(raw, run_expecting_failure, tmp_path, command):
    stored = STORED_DIRECTORY / "format_1/PromptMambaTrainer"
    plans = load_json(stored / "plans.json")
    dataset = raw / plans["dataset_name"]
    write_phantoms(dataset, 2, 1, (8, 32, 32))
    shutil.copytree(stored, tmp_path / "nnUNet_results" / dataset.name / "PromptMambaTrainer__stored__3d_fullres")
    options = ["-d", dataset.name, "-tr", "PromptMambaTrainer", "-p", "stored", "-c", "3d_fullres", "-f", 0]
    options += ["-device", "cpu", "-npp", 1, "-nps", 1, "--disable_tta", "-chk", "checkpoint_final.pth"]
    run_command(command, "-i", dataset / "imagesTr", "-o", tmp_path / "masks", *options)
    assert "trained on these cases" in run_expecting_failure(
        "add-prompts", dataset, "-d", 900, "--masks", tmp_path / "masks"
    )


def test_cross_validation_results_are_out_of_fold(raw, run, model):
    results = model / "crossval_results_folds_0_1"
    results.mkdir()
    for path in [*model.glob("*.json"), *model.glob("fold_[01]/validation/*")]:
        shutil.copy(path, results)
    run("add-prompts", 1, "-d", 2, "--masks", results)
    assert_array_equal(load_prompt(raw, "a"), PREDICTED)


def test_folds_that_are_not_held_out_are_rejected(run_expecting_failure, dataset, model):
    command = ["add-prompts", 1, "-d", 2]
    assert "fold_all has no held-out cases" in run_expecting_failure(*command, "--out-of-fold", model / "fold_all")
    assert "fold_all was trained on" in run_expecting_failure(*command, "--masks", model / "fold_all" / "validation")
    (model / "dataset.json").write_text(json.dumps(load_json(dataset / "dataset.json") | {"prompt_is_oracle": True}))
    assert "only --oracle" in run_expecting_failure(*command, "--out-of-fold", model)
    shutil.rmtree(model / "fold_1")
    assert "no fold has validated b" in run_expecting_failure(*command, "--out-of-fold", model)
    write_fold_record(FoldRecord(training_cases=["a", "b"], validation_cases=["a"], plans={}), model / "fold_0")
    assert "not out of fold" in run_expecting_failure(*command, "--out-of-fold", model)


def test_nan_voxels_are_rejected(run_expecting_failure, dataset, masks):
    voxels = make_scan(shape=SHAPE).astype(np.float32)
    voxels[2, 3, 4] = np.nan
    save_nifti(dataset / "imagesTr/b_0000.nii.gz", voxels, AFFINE)
    assert re.search(r"b_0000\.nii\.gz: .*NaN", run_expecting_failure("add-prompts", 1, "-d", 2, "--masks", masks))


def test_sheared_geometry_is_kept(run, masks, tmp_path):
    affine = AFFINE @ nibabel.affines.from_matvec(np.array([[1, 0, 0], [0, 1, 0], [0, 0.3, 1]]))
    save_nifti(tmp_path / "scans/a_0000.nii.gz", make_scan(shape=SHAPE), affine)
    save_reoriented(masks / "a.nii.gz", PREDICTED, affine)
    run("add-prompts", tmp_path / "scans", "-o", tmp_path / "out", "--masks", masks)
    assert_array_equal(load_voxels(tmp_path / "out/a_0001.nii.gz"), PREDICTED)
    for channel in range(2):
        assert_allclose(nibabel.load(tmp_path / f"out/a_000{channel}.nii.gz").affine, affine, atol=1e-5)


@pytest.mark.parametrize("extension", [".png", ".tif"])
@pytest.mark.parametrize("channel_names", [["grey"], ["R", "G", "B"]])
def test_2d_dataset_is_readable_by_nnunet(raw, run, run_expecting_failure, tmp_path, extension, channel_names):
    dataset, num_channels = raw / "Dataset001_Photos", len(channel_names)
    pixels = np.random.default_rng(0).integers(0, 256, (40, 56, num_channels), np.uint8)
    mask = np.pad(np.ones((16, 24), np.uint8), [(8, 16), (16, 16)])  # aligned with the 8-pixel cells
    files = {dataset / "imagesTr/a_0000": pixels.squeeze(), dataset / "labelsTr/a": np.roll(mask, 1, 0)}
    for stem, array in (files | {tmp_path / "masks/a": mask, tmp_path / "small/a": mask[::2, ::2]}).items():
        stem.parent.mkdir(parents=True)
        Image.fromarray(array).save(stem.with_suffix(extension))
    content = {"labels": {"background": 0, "lesion": 1}, "numTraining": 1, "file_ending": extension}
    (dataset / "dataset.json").write_text(json.dumps(content | {"channel_names": dict(enumerate(channel_names))}))
    assert "size" in run_expecting_failure("add-prompts", 1, "-d", 2, "--masks", tmp_path / "small")
    run("add-prompts", 1, "-d", 2, "--masks", tmp_path / "masks")
    prompted = raw / "Dataset002_Photos_prompted"
    channels, _ = NaturalImage2DIO().read_images(sorted(prompted.glob("imagesTr/*")))
    assert_array_equal(np.moveaxis(channels[:, 0], 0, -1), np.dstack([pixels, mask]))
    assert load_json(prompted / "dataset.json")["prompt_channel"] == num_channels


def test_new_scans(run, run_expecting_failure, masks, tmp_path):
    scans, output = tmp_path / "new scans", tmp_path / "prompted"
    save_nifti(scans / "a.NII.GZ", make_scan(shape=SHAPE), AFFINE)
    save_nifti(scans / "b_0000.nii.gz", make_scan(shape=SHAPE), AFFINE)
    save_nifti(masks / "b.nii.gz", 0 * ORGAN, AFFINE)
    assert "empty prompt for b" in run("add-prompts", scans, "-o", output, "--masks", masks)
    assert load_json(output / "prompts.json") == {"prompt_channel": 1}
    assert_array_equal(load_voxels(output / "a_0000.nii.gz"), make_scan(shape=SHAPE))
    assert_array_equal(load_voxels(output / "a_0001.nii.gz"), PREDICTED)
    assert check_folder(output) == []
    run("add-prompts", scans, "-o", tmp_path / "oracle", "--oracle", masks)
    assert load_json(tmp_path / "oracle/prompts.json") == {"prompt_channel": 1, "prompt_is_oracle": True}
    assert "not empty" in run_expecting_failure("add-prompts", scans, "-o", scans, "--masks", masks)
    assert "already has prompts" in run_expecting_failure(
        "add-prompts", output, "-o", tmp_path / "again", "--masks", masks
    )
    assert "no folds or labels" in run_expecting_failure("add-prompts", scans, "-o", tmp_path / "again", "--oracle")
    assert "-o DIR" in run_expecting_failure("add-prompts", scans, "-d", 2, "--masks", masks)


def test_masks_that_cannot_be_aligned(run_expecting_failure, dataset, masks):
    command = ["add-prompts", 1, "-d", 2, "--masks", masks]
    save_nifti(masks / "b.nii.gz", PREDICTED, AFFINE @ nibabel.affines.from_matvec(np.eye(3), [50, 0, 0]))
    assert "b.nii.gz: by their headers only 0.0%" in run_expecting_failure(*command)
    save_nifti(masks / "b.nii.gz", PREDICTED, np.eye(4))
    assert "blank header" in run_expecting_failure(*command)
    (masks / "b.nii.gz").unlink()
    assert "no mask for b" in run_expecting_failure(*command)
