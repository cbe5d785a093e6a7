"""Each named dataset, rebuilt in miniature with its publisher's names and quirks."""

import shutil

import nibabel
import numpy as np
import pytest
from nibabel.processing import resample_from_to
from nnunetv2.dataset_conversion.Dataset137_BraTS21 import convert_labels_back_to_BraTS
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from nnunetv2_mamba.datasets.checks import check_folder
from tests.datasets.files import (
    AFFINE,
    load_json,
    load_voxels,
    make_mask,
    make_scan,
    read_all_files,
    save_dicom,
    save_nifti,
    save_reoriented,
    transform_affine,
)


def test_lits(source, raw, run):
    for number, batch in [(0, 1), (48, 2), (130, 2)]:
        directory = source / f"Training Batch {batch}"
        save_nifti(directory / f"volume-{number}.nii", make_scan(number).astype(np.float32))
        save_nifti(directory / f"segmentation-{number}.nii", make_mask(1, 2), np.eye(4) if number == 48 else AFFINE)
    save_nifti(source / "test" / "test-volume-0.nii", make_scan())
    before = read_all_files(source)
    output = run("convert", "lits", source, "-d", 3)
    dataset = raw / "Dataset003_LiTS"
    assert read_all_files(source) == before
    assert "3D-IRCADb" in output and "131 cases" in output
    assert load_json(dataset / "dataset.json") == {
        "channel_names": {"0": "CT"},
        "labels": {"background": 0, "liver": 1, "tumour": 2},
        "numTraining": 3,
        "file_ending": ".nii.gz",
        "overwrite_image_reader_writer": "SimpleITKIOWithReorient",
    }
    assert_array_equal(load_voxels(dataset / "imagesTr/lits_48_0000.nii.gz"), make_scan(48))
    assert_array_equal(load_voxels(dataset / "labelsTr/lits_48.nii.gz"), make_mask(1, 2))
    assert_allclose(nibabel.load(dataset / "labelsTr/lits_48.nii.gz").affine, AFFINE)
    assert check_folder(dataset) == []


def test_lits_placeholder_spacing_is_replaced_only_in_the_scan_it_is_known_for(source, raw, run):
    for number, slices in [(45, 74), (46, 74), (47, 74)]:  # 3D-IRCADb's patient 18 has 74 slices, 19 has 124
        save_nifti(source / f"volume-{number}.nii", make_scan(shape=(12, 10, slices)), np.eye(4))
        save_nifti(source / f"segmentation-{number}.nii", make_mask(1, shape=(12, 10, slices)), np.eye(4))
    run("convert", "lits", source, "-d", 3, "--exclude", "lits_47")
    spacings = {path.name: nibabel.load(path).header.get_zooms() for path in raw.glob("*/*Tr/*")}
    assert len(spacings) == 4
    for name, spacing in spacings.items():
        assert_allclose(spacing, (0.74, 0.74, 2.5) if name.startswith("lits_45") else (1, 1, 1))


def test_lits_placeholder_direction_is_repaired(source, raw, run):
    """The liver is at low x indices in these files, and must end up on the patient's right."""
    shape = (12, 10, 119)  # 3D-IRCADb's patient 17
    save_nifti(source / "volume-44.nii", make_scan(shape=shape), np.eye(4))
    save_nifti(source / "segmentation-44.nii", make_mask(1, shape=shape), np.eye(4))
    assert "direction and spacing repaired: lits_44" in run("convert", "lits", source, "-d", 3)
    for pattern, expected in [("*/imagesTr/*", make_scan(shape=shape)), ("*/labelsTr/*", make_mask(1, shape=shape))]:
        image = nibabel.load(*raw.glob(pattern))
        assert nibabel.aff2axcodes(image.affine) == ("L", "A", "S")
        assert_array_equal(image.dataobj, expected)


def test_lits_mask_header_is_used_only_if_it_is_valid(source, raw, run):
    for number in (1, 2, 3):
        save_nifti(source / f"volume-{number}.nii", make_scan(number))
    save_nifti(source / "segmentation-1.nii", make_mask(1, 2)[::-1], transform_affine([11, 0, 0], [-1, 1, 1]))
    save_nifti(source / "segmentation-2.nii", make_mask(1, 2), transform_affine([0, 0, 0], [-1, 1, 1]))
    save_reoriented(source / "segmentation-3.nii", make_mask(1, 2))
    assert "Mask header ignored: lits_2." in run("convert", "lits", source, "-d", 3)
    for number in (1, 2, 3):
        assert_array_equal(load_voxels(*raw.glob(f"*/labelsTr/lits_{number}.nii.gz")), make_mask(1, 2))


def test_ircadb(source, raw, run):
    structures = {
        1: {"liver": make_mask(255, 255), "livertumor01": make_mask(0, 1), "livertumor02": make_mask(0, 0, 255)},
        5: {"liver": make_mask(1, 1), "leftsurretumor": make_mask(0, 0, 1), "liverkyst": make_mask(0, 1)},
    }
    for patient, masks in structures.items():
        directory = source / "3Dircadb1" / f"3Dircadb1.{patient}"
        # Windows unpacks PATIENT_DICOM.zip into a further directory of that name.
        save_dicom(directory / "PATIENT_DICOM" / ("PATIENT_DICOM" if patient == 5 else ""), make_scan(patient))
        for name, voxels in masks.items():
            save_dicom(directory / "MASKS_DICOM" / name, voxels)
    assert "LiTS" in run("convert", "ircadb", source, "-d", 4)
    dataset = raw / "Dataset004_IRCADb"
    assert_array_equal(load_voxels(dataset / "imagesTr/ircadb_5_0000.nii.gz"), make_scan(5))
    assert_allclose(nibabel.load(dataset / "imagesTr/ircadb_5_0000.nii.gz").affine, AFFINE)
    assert_array_equal(load_voxels(dataset / "labelsTr/ircadb_1.nii.gz"), make_mask(1, 2, 2))
    assert_array_equal(load_voxels(dataset / "labelsTr/ircadb_5.nii.gz"), make_mask(1, 1))


@pytest.mark.parametrize(
    ("layout", "directory", "series", "pixels", "labels"),
    [
        ("chaos-ct", "CT/2", [""], make_mask(1, 1) > 0, make_mask(1, 1)),
        ("chaos-t1", "MR/2/T1DUAL", ["InPhase", "OutPhase"], make_mask(63, 126, 189, 252), make_mask(1, 2, 3, 4)),
        ("chaos-t2", "MR/2/T2SPIR", [""], make_mask(63, 126, 189, 252), make_mask(1, 2, 3, 4)),
    ],
)
def test_chaos_pairs_png_masks_with_slices_by_name(source, raw, run, layout, directory, series, pixels, labels):
    ranks = range(5, -1, -1)  # the names run from head to feet, against the positions
    train, test = source / "Train_Sets" / directory, source / "Test_Sets" / directory.replace("/2", "/3")
    for seed, name in enumerate(series):
        for patient in (train, test):
            save_dicom(patient / "DICOM_anon" / name, make_scan(seed), [f"i{rank:04d},0000b.dcm" for rank in ranks])
    (train / "Ground").mkdir()
    for index, rank in enumerate(ranks):
        Image.fromarray(pixels[:, :, index].T).save(train / "Ground" / f"liver_GT_{rank:03d}.png")
    assert "imagesTs" in run("convert", layout, source, "-d", 5)
    assert_array_equal(load_voxels(*raw.glob("*/labelsTr/*_2.nii.gz")), labels)
    for seed in range(len(series)):
        assert_array_equal(load_voxels(*raw.glob(f"*/imagesTr/*_2_000{seed}.nii.gz")), make_scan(seed))
        assert_array_equal(load_voxels(*raw.glob(f"*/imagesTs/*_3_000{seed}.nii.gz")), make_scan(seed))


def test_brats_matches_nnunets_own_converter(source, raw, run, run_expecting_failure):
    stem = source / "BraTS2021_00007" / "BraTS2021_00007"
    for seed, name in enumerate(["t1", "t1ce", "t2", "flair"]):
        save_nifti(stem.with_name(f"{stem.name}_{name}.nii.gz"), make_scan(seed))
    label = save_nifti(stem.with_name(f"{stem.name}_seg.nii.gz"), make_mask(1, 2, 4))
    run("convert", "brats2021", source, "-d", 6)
    dataset = raw / "Dataset006_BraTS2021"
    assert_array_equal(
        convert_labels_back_to_BraTS(load_voxels(dataset / "labelsTr/BraTS2021_00007.nii.gz")), load_voxels(label)
    )
    for seed in range(4):
        assert_array_equal(load_voxels(dataset / f"imagesTr/BraTS2021_00007_000{seed}.nii.gz"), make_scan(seed))
    dataset_json = load_json(dataset / "dataset.json")
    assert list(dataset_json["labels"].values()) == [0, [1, 2, 3], [2, 3], [3]]
    assert dataset_json["regions_class_order"] == [1, 2, 3]
    save_nifti(label, make_mask(1, 2, 3))
    assert "_seg.nii.gz: contains the value 3" in run_expecting_failure("convert", "brats2021", source, "-d", 7)


def test_isles_resamples_flair_onto_dwi(source, raw, run):
    stem, session = "sub-strokecase0001_ses-0001", "sub-strokecase0001/ses-0001"
    dwi = save_nifti(source / session / "dwi" / f"{stem}_dwi.nii.gz", make_scan(0))
    save_nifti(source / session / "dwi" / f"{stem}_adc.nii.gz", make_scan(1) / 7)
    finer = nibabel.affines.from_matvec(np.diag([0.7, 0.9, 5]), [10, -2, -12])
    flair = save_nifti(source / session / "anat" / f"{stem}_FLAIR.nii.gz", make_scan(2, (32, 28, 7)) / 1, finer)
    save_nifti(source / "derivatives" / session / f"{stem}_msk.nii.gz", make_mask(1).astype(float))
    run("convert", "isles2022", source, "-d", 8)
    images = raw / "Dataset008_ISLES2022" / "imagesTr"
    expected = resample_from_to(nibabel.load(flair), nibabel.load(dwi), order=1).get_fdata()
    assert_allclose(load_voxels(images / "isles2022_0001_0002.nii.gz"), expected, atol=0.01)
    assert_allclose(load_voxels(images / "isles2022_0001_0001.nii.gz"), make_scan(1) / 7, rtol=1e-6)


def test_isles_on_a_real_oblique_case(source, raw, run, real_data):
    source.mkdir()
    stem = "sub-strokecase0009_ses-0001"
    for name, original in {"dwi": "dwi", "adc": "dwi", "flair": "flair", "msk": "msk"}.items():
        shutil.copyfile(real_data / "odd_files" / f"{stem}_{original}.nii.gz", source / f"{stem}_{name}.nii.gz")
    run("convert", "isles2022", source, "-d", 8)
    dwi, flair = (nibabel.load(source / f"{stem}_{name}.nii.gz") for name in ("dwi", "flair"))
    expected = resample_from_to(flair, dwi, order=1, cval=np.nan).get_fdata()
    inside = np.isfinite(expected)
    converted = load_voxels(*raw.glob("*/imagesTr/*_0002.nii.gz"))
    assert_allclose(converted[inside], expected[inside], atol=1e-3 * expected[inside].max())
    assert_array_equal(load_voxels(*raw.glob("*/labelsTr/*")), load_voxels(source / f"{stem}_msk.nii.gz"))


def test_fcd_takes_the_flair_of_the_mask_and_does_not_train_on_controls(source, raw, run):
    for subject in ("sub-00001", "sub-00002"):
        save_nifti(source / subject / "anat" / f"{subject}_acq-iso08_T1w.nii.gz", make_scan(0))
        save_nifti(source / subject / "anat" / f"{subject}_acq-tse3dvfl_FLAIR.nii.gz", make_scan(1))
    save_nifti(source / "sub-00001/anat/sub-00001_acq-cor4mm_FLAIR.nii.gz", make_scan(2))
    save_nifti(source / "sub-00001/anat/sub-00001_acq-tse3dvfl_FLAIR_roi.nii.gz", make_mask(1))
    assert "fcd2023_00002" in run("convert", "fcd2023", source, "-d", 9)
    dataset = raw / "Dataset009_FCD2023"
    assert_array_equal(load_voxels(dataset / "imagesTr/fcd2023_00001_0000.nii.gz"), make_scan(1))
    assert_array_equal(load_voxels(dataset / "imagesTs/fcd2023_00002_0001.nii.gz"), make_scan(0))
    assert load_json(dataset / "dataset.json")["numTraining"] == 1


@pytest.mark.parametrize(
    ("layout", "image", "label", "value"),
    [
        ("ich2020", "ct_scans/049.nii", "masks/049.nii", 255),
        ("instance2022", "train_2/data/049.nii.gz", "train_2/label/049.nii.gz", 1),
    ],
)
def test_haemorrhage_datasets(source, raw, run, layout, image, label, value):
    save_nifti(source / image, make_scan())
    save_nifti(source / label, make_mask(value).astype(float))
    run("convert", layout, source, "-d", 10)
    assert_array_equal(load_voxels(*raw.glob(f"*/imagesTr/{layout}_049_0000.nii.gz")), make_scan())
    assert_array_equal(load_voxels(*raw.glob(f"*/labelsTr/{layout}_049.nii.gz")), make_mask(1))
