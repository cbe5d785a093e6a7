"""File matching, labels and channels, through `convert patterns`."""

import gzip
import os
import subprocess
import sys
import unicodedata
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from nnunetv2.preprocessing.normalization.default_normalization_schemes import CTNormalization
from nnunetv2.preprocessing.normalization.map_channel_name_to_normalization import get_normalization_scheme
from numpy.testing import assert_allclose, assert_array_equal

from nnunetv2_mamba.datasets.checks import check_folder
from tests.datasets.files import (
    AFFINE,
    load_json,
    load_voxels,
    make_command,
    make_mask,
    make_scan,
    save_nifti,
    save_reoriented,
    transform_affine,
)


def test_mixed_formats_letter_cases_and_unrelated_files(source, raw, run):
    save_nifti(source / "a.NII.GZ", make_scan(), description="Private Name")
    save_nifti(source / "a_SEG.nii", make_mask(255).astype(np.float32), description="Private Name")
    save_nifti(source / unicodedata.normalize("NFD", "é 2.nii"), make_scan()[..., None])
    save_reoriented(source / "é 2_seg.nii.gz", make_mask(1))
    image = sitk.ReadImage(save_nifti(source / ".hidden" / "c.nii", make_scan()))
    image.SetMetaData("patient", "Private Name")
    sitk.WriteImage(image, source / "c.nrrd")
    save_nifti(
        source / "c_seg.nii.gz", make_mask(1)[1:5, 1:, :3], transform_affine([1, 1, 0])
    )  # cropped, as 3D Slicer can save it
    for name in (".DS_Store", "._a.nii.gz", "notes.txt"):
        (source / name).write_text("unrelated")
    (source / "loop").symlink_to(source)
    run(*make_command(source))
    dataset = raw / "Dataset001_Custom"
    assert load_json(dataset / "dataset.json")["numTraining"] == 3
    for case in ("a", "é 2", "c"):
        assert_array_equal(load_voxels(dataset / f"imagesTr/{case}_0000.nii.gz"), make_scan())
        assert_array_equal(load_voxels(dataset / f"labelsTr/{case}.nii.gz"), make_mask(1))
    assert not any(b"Private" in gzip.decompress(path.read_bytes()) for path in dataset.rglob("*.gz"))


def test_labels_are_renumbered_in_the_order_given(source, raw, run, pair):
    save_nifti(pair[1], make_mask(7, 3, 9, 4))
    run(*make_command(source), "--label", "organ=7", "lesion=3,4", "background=9")
    assert_array_equal(load_voxels(*raw.glob("*/labelsTr/*")), make_mask(1, 2, 0, 2))
    assert load_json(*raw.glob("*/dataset.json"))["labels"] == {"background": 0, "organ": 1, "lesion": 2}


def test_mask_on_another_grid_needs_a_choice(source, raw, run, run_expecting_failure, pair):
    save_nifti(pair[1], make_mask(1).repeat(2, 0).repeat(2, 1).repeat(2, 2), transform_affine([-0.25] * 3, 0.5))
    assert "--align position" in run_expecting_failure(*make_command(source))
    assert "its size is (24, 20, 12)" in run_expecting_failure(*make_command(source), "--align", "index")
    run(*make_command(source), "--align", "position")
    assert_array_equal(load_voxels(*raw.glob("*/labelsTr/*")), make_mask(1))


@pytest.mark.parametrize(
    ("name", "voxels", "affine", "message"),
    [
        ("a_seg.nii.gz", make_mask(1, 2), AFFINE, "contains the value 2"),
        ("a_seg.nii.gz", make_mask(1) * 0.4, AFFINE, "are integers"),
        ("a_seg.nii.gz", make_mask(1), transform_affine([-2, 0, 0]), "only 50.0% of this mask"),
        ("a_seg.nii.gz", make_mask(1), np.eye(4), "blank header"),
        ("a.nii.gz", np.where(make_mask(1), np.nan, make_scan()), AFFINE, "NaN"),
        ("a.nii.gz", make_scan()[:, :, 0], AFFINE, "2D"),
        ("a.nii.gz", make_scan(shape=(12, 10, 6, 2)), AFFINE, "several volumes"),
        ("a.nii", make_scan(), AFFINE, "both match case a"),
    ],
)
def test_bad_files_are_named(source, run_expecting_failure, pair, name, voxels, affine, message):
    save_nifti(source / name, voxels, affine)
    error = run_expecting_failure(*make_command(source))
    assert name in error and message in error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mask", "seg.nii.gz"], "needs {case}"),
        (["--mask", "{case}_{visit}.nii.gz"], "{visit}"),
        (["--mask", "{patient}/{case}.nii.gz"], "in all of the patterns"),
        (["--mask", "{case}.nii.gz"], "matches both"),
        (["--mask", "masks/{case}.nii.gz"], "No file in"),
        (["--image", "x{case}.nii"], "expected NAME=VALUE"),
        (["--mask", "{case}.png"], "2D files"),
        (["--label", "a=1", "a=2"], "distinct names"),
        (["--label", "a=1", "b=1"], "each mask value to one"),
        (["--label", "a=one"], "tumour=2,3"),
        (["--exclude", "b"], "cannot exclude b"),
        (["--exclude", "a"], "no case"),
        (["--name", "../up"], "cannot name a dataset"),
        (["-d", "1000"], "between 1 and 999"),
    ],
)
def test_bad_arguments(source, run_expecting_failure, pair, arguments, message):
    assert message in run_expecting_failure(*make_command(source), *arguments)


def test_unpaired_files(source, raw, run, run_expecting_failure, pair):
    save_nifti(source / "b.nii.gz", make_scan())
    assert "{case}_seg.nii.gz for b" in run_expecting_failure(*make_command(source))
    save_nifti(source / "c_seg.nii.gz", make_mask(1))
    assert "{case}.nii.gz for c" in run_expecting_failure(*make_command(source), "--allow-unlabelled")
    run(*make_command(source), "--allow-unlabelled", "--exclude", "c")
    assert [path.name for path in raw.glob("*/imagesTs/*")] == ["b_0000.nii.gz"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot store such a name")
def test_latin_1_file_name(source, run_expecting_failure, pair):
    save_nifti(source / "caf\udce9.nii.gz", make_scan())
    assert "not valid UTF-8" in run_expecting_failure(*make_command(source))


def test_channel_without_overlap_is_rejected(source, run_expecting_failure, pair):
    save_nifti(source / "a_pet.nii.gz", make_scan(), transform_affine([100, 0, 0]))
    assert "a_pet.nii.gz: does not overlap" in run_expecting_failure(
        *make_command(source), "--image", "PET={case}_pet.nii.gz"
    )


def test_number_with_old_results_is_not_reused(source, raw, run_expecting_failure, pair, monkeypatch):
    (raw.parent / "nnUNet_results" / "Dataset001_Old").mkdir()
    assert "Dataset001_Old" in run_expecting_failure(*make_command(source))
    monkeypatch.delenv("nnUNet_raw")
    assert "nnUNet_raw is not set" in run_expecting_failure(*make_command(source), "-d", 2)


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["CT", "CT"], ["CT", "CT"]), (["CT_arterial", "portal"], ["CT", "CT"]), (["PET", "zscore"], ["PET", "zscore"])],
)
def test_every_ct_phase_gets_ct_normalization(source, raw, run, pair, names, expected):
    with_air = np.where(make_scan(1) < 0, -1000, make_scan(1) // 10).astype(np.int16)
    save_nifti(source / "a_portal.nii.gz", with_air)
    channels = [f"{names[0]}={{case}}.nii", f"{names[1]}={{case}}_portal.nii"]
    run("convert", "patterns", source, "-d", 1, "--image", *channels, "--mask", "{case}_seg.nii")
    actual = list(load_json(*raw.glob("*/dataset.json"))["channel_names"].values())
    assert actual == expected
    assert [get_normalization_scheme(name) is CTNormalization for name in actual] == [n == "CT" for n in expected]
    assert_array_equal(load_voxels(*raw.glob("*/imagesTr/a_0001.nii.gz")), with_air)
    run("convert", "merge", f"1:{1 if names[0] == names[1] else names[1]}", "-d", 2)
    assert_array_equal(load_voxels(*raw.glob("*Composite/imagesTr/*")), with_air)


@pytest.mark.parametrize(
    ("names", "unrelated"), [(["p1", "p2", "p3"], "templates/atlas.nii"), (["al", "bo", "cy"], "")]
)
def test_patient_directory_with_misnamed_files(source, raw, run, run_expecting_failure, names, unrelated):
    for seed, name in enumerate(names):
        save_nifti(source / name / ("scan.nii" if seed == 2 else "ct.nii"), make_scan(seed))
        save_nifti(source / name / ("label.nii" if seed == 2 else "seg.nii"), make_mask(1))
    (source / "docs").mkdir()
    (source / "docs" / "README.txt").write_text("unrelated")
    if unrelated:
        save_nifti(source / unrelated, make_scan())
    command = make_command(source, "{case}/ct.nii", "{case}/seg.nii")
    assert f"No file in {source / names[2]} matches" in run_expecting_failure(*command)
    assert f"not used: {Path(names[2], 'label.nii')}" in run(*command, "--exclude", names[2])
    assert load_json(*raw.glob("*/dataset.json"))["numTraining"] == 2


def test_worker_processes(source, raw, run, run_expecting_failure):
    for case in range(4):
        save_nifti(source / f"{case}.nii.gz", make_scan(case))
        save_nifti(source / f"{case}_seg.nii.gz", make_mask(1, 2 if case == 2 else 0))
    assert "2_seg.nii.gz: contains the value 2" in run_expecting_failure(*make_command(source), "-np", 2)
    run(*make_command(source), "-np", 2, "--exclude", 2)
    run("add-prompts", 1, "-d", 2, "--oracle", "-np", 2)
    prompted = raw / "Dataset002_Custom_oracle"
    assert_array_equal(load_voxels(prompted / "imagesTr/3_0000.nii.gz"), make_scan(3))
    save_nifti(prompted / "labelsTr/3.nii.gz", make_mask(5))
    (finding,) = check_folder(prompted, workers=2)
    assert "3.nii.gz contains the values 5" in finding.problem


def test_real_nrrd_files_keep_their_voxels_and_position(real_data, raw, run):
    run(*make_command(real_data / "odd_files", "{case}_image.nrrd", "{case}_label.nrrd"))
    for case in ("brain2", "breast1"):
        original = sitk.ReadImage(real_data / "odd_files" / f"{case}_label.nrrd")
        converted = nibabel.load(*raw.glob(f"*/labelsTr/{case}.nii.gz"))
        assert_array_equal(converted.get_fdata().T, sitk.GetArrayViewFromImage(original))
        position = nibabel.affines.apply_affine(converted.affine, [5, 9, 3]) * [-1, -1, 1]
        assert_allclose(position, original.TransformIndexToPhysicalPoint([5, 9, 3]), atol=1e-3)


@pytest.mark.full
def test_stock_nnunet_verifies_and_plans_the_output(source, raw, run):
    for index, write in enumerate([save_nifti, save_reoriented, save_nifti]):
        write(source / f"é {index}.nii.gz", make_scan(index).repeat(3, 0).repeat(3, 1).repeat(3, 2))
        save_nifti(source / f"é {index}_seg.nii.gz", make_mask(1).repeat(3, 0).repeat(3, 1).repeat(3, 2))
    run(*make_command(source))
    run("add-prompts", 1, "-d", 2, "--oracle")
    assert check_folder(raw / "Dataset002_Custom_oracle") == []
    planner = Path(sys.executable).with_name("nnUNetv2_plan_and_preprocess")
    arguments = ["-d", "2", "--verify_dataset_integrity", "--no_pp", "-npfp", "1"]
    result = subprocess.run(
        [planner, *arguments], env=os.environ | {"nnUNet_n_proc_DA": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "mismatch" not in result.stdout, result.stdout + result.stderr
    planned = raw.parent / "nnUNet_preprocessed" / "Dataset002_Custom_oracle"
    assert load_json(planned / "splits_final.json") == load_json(raw / "Dataset001_Custom/splits_final.json")
    plans = load_json(planned / "nnUNetPlans.json")
    assert plans["image_reader_writer"] == "SimpleITKIOWithReorient"
    assert plans["configurations"]["2d"]["normalization_schemes"] == ["CTNormalization", "NoNormalization"]
