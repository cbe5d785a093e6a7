"""DICOM series, and the masks drawn on them, through `convert patterns`."""

import gzip
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from scipy.spatial.transform import Rotation

from nnunetv2_mamba.datasets.checks import check_folder
from tests.datasets.files import (
    AFFINE,
    load_json,
    load_voxels,
    make_command,
    make_mask,
    make_scan,
    save_dicom,
    save_nifti,
    save_reoriented,
)

NAMES = [f"{index}.dcm" for index in range(6)]
PALETTE = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)
LPS_TO_RAS = np.array([-1, -1, 1])


def load_converted(raw):
    return [nibabel.load(*raw.glob(f"*/{name}/*")) for name in ("imagesTr", "labelsTr")]


def compute_positions(image, indices):
    """LPS coordinates of a converted image's voxels."""
    return nibabel.affines.apply_affine(image.affine, indices) * LPS_TO_RAS


def test_unrelated_files_copies_and_localizers_are_skipped(source, raw, run):
    save_dicom(source / "a", make_scan())
    for name in (".DS_Store", "Thumbs.db", "notes.txt", "DICOMDIR"):
        (source / "a" / name).write_text("unrelated")
    shutil.copyfile(source / "a/image_7", source / "a/image_7 (copy)")
    save_dicom(source / "a", make_scan(1), ["scout"], SeriesInstanceUID="2.25.2", ImageType=["ORIGINAL", "LOCALIZER"])
    report = pydicom.Dataset()
    report.update({"SOPClassUID": pydicom.uid.BasicTextSRStorage, "SOPInstanceUID": "2.25.3"})
    report.save_as(source / "a/report.dcm", implicit_vr=True, enforce_file_format=True)
    save_reoriented(source / "a_seg.nii.gz", make_mask(1))
    run(*make_command(source, "{case}"))
    image, labels = load_converted(raw)
    assert_array_equal(image.dataobj, make_scan())
    assert_allclose(image.affine, AFFINE)
    assert_array_equal(labels.dataobj, make_mask(1))
    assert b"Private" not in gzip.decompress(next(raw.glob("*/imagesTr/*")).read_bytes())


@pytest.mark.parametrize("sop_class", [pydicom.uid.CTImageStorage, pydicom.uid.MRImageStorage])
def test_each_slice_has_its_own_rescale(source, raw, run, sop_class):
    slopes = np.array([1, 1, 0.5, 100, 1, 2.25])
    tags = {"RescaleSlope": lambda index: slopes[index], "RescaleIntercept": -1024, "SOPClassUID": sop_class}
    save_dicom(source / "a", make_scan(), SeriesInstanceUID=lambda index: f"2.25.{index}", **tags)
    save_nifti(source / "a_seg.nii.gz", make_mask(1))
    run(*make_command(source, "{case}"))
    image, _ = load_converted(raw)
    assert_array_equal(image.dataobj, make_scan() * slopes - 1024)
    assert_allclose(image.affine, AFFINE)


@pytest.mark.parametrize("tags", [{"SeriesInstanceUID": "2.25.2"}, {"SeriesInstanceUID": "2.25.2", "PatientID": "2"}])
def test_two_series_are_listed_and_never_joined(source, run_expecting_failure, tags):
    save_dicom(source / "a", make_scan(), NAMES[:3])
    save_dicom(source / "a", make_scan(1), NAMES[3:], [(-30, -20, z) for z in (4, 8, 12)], **tags)
    save_nifti(source / "a_seg.nii.gz", make_mask(1))
    message = run_expecting_failure(*make_command(source, "{case}"))
    assert "2.25.1 (CT, 3 files" in message and "2.25.2 (CT, 3 files" in message and "Private" not in message


@pytest.mark.parametrize(
    ("positions", "numbers", "message"),
    [
        ([(0, 0, z) for z in (0, 4, 8, 16, 20, 24)], None, "2.dcm and 3.dcm are 8 mm apart"),
        ([(0, 0, z) for z in (0, 4, 8, 16, 20, 24)], range(6), "2.dcm and 3.dcm are 8 mm apart"),
        ([(0, 0, z) for z in (0, 4, 12, 20, 24, 28)], [1, 2, 4, 6, 7, 8], "1.dcm and 2.dcm are 8 mm apart"),
        ([(0, 0, z) for z in (0, 4, 8, 99, 103, 107)], range(6), "slices are missing"),
        ([(0, 0, z) for z in (0, 0, 4, 4, 8, 8)], None, "same position"),
        ([(9 * (z > 8), 0, z) for z in range(0, 24, 4)], None, "two acquisitions"),
    ],
)
def test_slices_that_are_not_one_volume(source, run_expecting_failure, positions, numbers, message):
    save_dicom(source / "a", make_scan(), NAMES, positions, numbers)
    save_nifti(source / "a_seg.nii.gz", make_mask(1))
    assert message in run_expecting_failure(*make_command(source, "{case}"))


@pytest.mark.parametrize("byte_count", [0, 200, 400, 600, -100, -2])
def test_truncated_slice_is_named(source, run_expecting_failure, byte_count):
    save_dicom(source / "a", make_scan(), NAMES)
    (source / "a/5.dcm").write_bytes((source / "a/5.dcm").read_bytes()[:byte_count])
    save_nifti(source / "a_seg.nii.gz", make_mask(1))
    assert "5.dcm: cannot be read" in run_expecting_failure(*make_command(source, "{case}"))


@pytest.mark.parametrize("mask_format", ["dicom", "png", "itk"])
@pytest.mark.parametrize(
    ("tilt", "table_positions"),
    [
        (20, np.arange(0, 60, 3)),
        (0, [*range(0, 24, 2), *range(24, 60, 4)]),
        (-15, [*range(58, 30, -2), *range(30, -1, -5)]),
    ],
    ids=["tilted", "uneven", "both"],
)
def test_tilted_and_uneven_series_keep_positions_and_volumes(source, raw, run, tilt, table_positions, mask_format):
    """The intensity is a linear function of position, and the mask is a ball, so both are known everywhere."""
    axes = Rotation.from_euler("x", tilt, degrees=True).as_matrix().T[:2]
    origins = np.array([(-30, -40, z) for z in table_positions])
    column, row = np.meshgrid(np.arange(40) * 1.5, np.arange(40) * 2.0, indexing="ij")
    points = (column[..., None] * axes[0] + row[..., None] * axes[1])[:, :, None] + origins  # (x, y, z, 3)
    gradient, centre, radius = np.array([3, -5, -7]), np.array([4, -3, 28 + 0.6 * tilt]), 15
    ball = (np.linalg.norm(points - centre, axis=-1) < radius).astype(np.uint8)
    names = [f"{index}.dcm" for index in range(len(origins))]
    tags = {"ImageOrientationPatient": axes.ravel().round(6).tolist()}
    save_dicom(source / "a", np.rint(points @ gradient).astype(np.int16), names, origins, **tags)
    if mask_format == "dicom":
        save_dicom(source / "a_seg", ball, names, origins, **tags)
    elif mask_format == "png":
        (source / "a_seg").mkdir()
        for index in range(len(names)):
            Image.fromarray(ball[:, :, index].T).save(source / "a_seg" / f"{index}.png")
    else:  # as an ITK-based viewer saves it: on the slices, stacked evenly along their normal
        order = np.argsort(table_positions)
        mask = sitk.GetImageFromArray(ball[:, :, order].T)
        mask.CopyInformation(sitk.ReadImage([str(source / "a" / names[index]) for index in order]))
        sitk.WriteImage(mask, source / "a_seg.nrrd")
    assert "resampled: a" in run(*make_command(source, "{case}", "{case}_seg" + ".nrrd" * (mask_format == "itk")))

    image, labels = load_converted(raw)
    indices = np.argwhere(labels.get_fdata())
    assert_allclose(compute_positions(labels, indices).mean(axis=0), centre, atol=0.8)
    assert len(indices) * np.prod(labels.header.get_zooms()) == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.05)
    assert_allclose(image.get_fdata()[tuple(indices.T)], compute_positions(image, indices) @ gradient, atol=0.6)
    assert check_folder(raw / "Dataset001_Custom") == []  # so SimpleITK reads the same geometry


def test_unused_series_of_a_converted_case_is_reported_but_no_error(source, run):
    for name, voxels in {"anna_ct": make_scan(), "anna_mr": make_scan(1), "anna_seg": make_mask(1)}.items():
        save_dicom(source / name, voxels)
    assert "not used: anna_mr." in run(*make_command(source, "{case}_ct", "{case}_seg"))


def test_rescaled_dicom_mask(source, raw, run):
    save_dicom(source / "a", make_scan())
    save_dicom(
        source / "a_seg", make_mask(1).astype(np.int16) * 32767, RescaleSlope="3.0518509e-05", RescaleIntercept=0
    )
    run(*make_command(source, "{case}", "{case}_seg"))
    assert_array_equal(load_voxels(*raw.glob("*/labelsTr/*")), make_mask(1))


def test_scan_is_not_accepted_as_a_mask(source, run_expecting_failure):
    save_dicom(source / "a", make_scan())
    save_dicom(source / "a_seg", make_mask(1).astype(np.int16) - 1024)
    assert "a_seg: values range from -1024" in run_expecting_failure(*make_command(source, "{case}", "{case}_seg"))


def save_png_masks(directory, indices, mode="P", get_palette=lambda index: PALETTE):
    directory.mkdir()
    for index in range(indices.shape[2]):
        image = Image.fromarray(indices[:, :, index].T)
        image.putpalette(get_palette(index).tobytes())
        image.convert(mode).save(directory / f"{index}.png")


@pytest.mark.parametrize(
    ("arguments", "names"), [([], ["label_1", "label_2"]), (["--label", "a=1", "b=2"], ["a", "b"])]
)
def test_palette_indices_are_labels(source, raw, run, arguments, names):
    save_dicom(source / "a", make_scan(), NAMES)
    save_png_masks(source / "a_seg", make_mask(1, 2))
    run(*make_command(source, "{case}", "{case}_seg"), *arguments)
    assert_array_equal(load_voxels(*raw.glob("*/labelsTr/*")), make_mask(1, 2))
    assert load_json(*raw.glob("*/dataset.json"))["labels"] == {"background": 0, names[0]: 1, names[1]: 2}


def test_palette_that_differs_between_slices_is_rejected(source, run_expecting_failure):
    save_dicom(source / "a", make_scan(), NAMES)
    save_png_masks(source / "a_seg", make_mask(1, 1), get_palette=lambda index: PALETTE[[0, 1 + index % 2]])
    assert "2.png: palette index 1 has another colour" in run_expecting_failure(
        *make_command(source, "{case}", "{case}_seg")
    )


def test_colours_must_be_named(source, raw, run, run_expecting_failure):
    save_dicom(source / "a", make_scan(), NAMES)
    expected = make_mask(1, 2)
    expected[:, :, 1][expected[:, :, 1] == 2] = 0  # no slice has both colours
    save_png_masks(source / "a_seg", expected, "RGB")
    command = make_command(source, "{case}", "{case}_seg")
    assert "#008000, #800000" in run_expecting_failure(*command)
    run(*command, "--label", "a=#800000", "b=#008000")
    assert_array_equal(load_voxels(*raw.glob("*/labelsTr/*")), expected)
