import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from pytest import approx
from scipy.spatial.distance import pdist
from skimage.measure import find_contours

from nnunetv2_mamba.evaluation.burden import list_lesions
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import (
    SPACING,
    make_blob_mask,
    make_box_mask,
    make_image,
    read_csv,
    run_command,
    save_images,
    save_json,
)

AFFINE = np.diag([-0.8, -0.8, 2.5, 1])
MASK = make_box_mask(np.s_[5:15, 4:10, 1:3], shape=(32, 24, 6))  # (x, y, z): 120 voxels, 0.192 cm3


def measure_nifti(directory, image):
    nibabel.save(image, directory / "a.nii.gz")
    assert run_command("lesions", directory, "-o", directory / "out") == 0
    rows = read_csv(directory / "out/lesions.csv")
    return [{name: float(value) for name, value in row.items() if name != "case"} for row in rows]


def test_gantry_tilt(tmp_path):
    tilt = np.radians(18.5)
    axes = [[2, 0, 0], [0, 2 * np.cos(tilt), 0], [0, 2 * np.sin(tilt), 2.5]]
    mask = make_box_mask(np.s_[10:15, 10:15, 44:47], shape=(32, 32, 54))
    image = nibabel.Nifti1Image(mask, nibabel.affines.from_matvec(np.array(axes), [-30, -30, 10]))
    image.set_qform(image.affine, 1)  # a quaternion cannot store the shear
    [lesion] = measure_nifti(tmp_path, image)
    centre = [lesion[f"centre_{axis}_mm"] for axis in ("left", "posterior", "superior")]
    assert centre == approx([6.0, 7.24, 130.12], abs=0.005)
    assert lesion["volume_cm3"] == approx(0.711, abs=0.0005)
    assert lesion["axial_diameter_mm"] == approx(np.hypot(10, 8))


def test_nearly_orthogonal_axes(tmp_path):
    affine = AFFINE.copy()
    affine[0, 1] = 0.8 * np.sin(np.radians(0.02))
    assert [row["volume_cm3"] for row in measure_nifti(tmp_path, nibabel.Nifti1Image(MASK, affine))] == approx([0.192])


def test_nifti_2(tmp_path):
    assert [row["volume_cm3"] for row in measure_nifti(tmp_path, nibabel.Nifti2Image(MASK, AFFINE))] == approx([0.192])


def test_labels_stored_with_a_scale_factor(tmp_path):
    labels = MASK.astype(np.float64)
    labels[5:8, 4:6, 1] = 2
    lesions = measure_nifti(tmp_path, nibabel.Nifti1Image(labels, AFFINE, dtype=np.uint8))
    assert np.unique(nibabel.load(tmp_path / "a.nii.gz").get_fdata())[1] == approx(0.996, abs=0.001)
    assert {row["label"]: row["volume_cm3"] / 0.0016 for row in lesions} == approx({1: 114, 2: 6})


@pytest.mark.parametrize("axis_order", [(0, 1, 2), (2, 0, 1)])
def test_shear_within_the_slice(tmp_path, axis_order):
    affine = nibabel.affines.from_matvec(np.array([[0.8, 0.5, 0.2], [0, 0.8, -0.4], [0, 0, 2.5]]), [3, 4, 5])
    [lesion] = measure_nifti(tmp_path, nibabel.Nifti1Image(MASK.transpose(axis_order), affine[:, [*axis_order, 3]]))
    contour = np.vstack(find_contours(MASK[..., 1], 0.5)) @ affine[:2, :2].T
    centre = nibabel.affines.apply_affine(affine, np.argwhere(MASK).mean(0)) * [-1, -1, 1]
    assert list(lesion.values())[2:] == approx([0.192, pdist(contour).max(), *centre], abs=1e-4)


@pytest.mark.parametrize("extension", [".png", ".tif"])
def test_2d_masks(tmp_path, extension):
    Image.fromarray(MASK[..., 1]).save(tmp_path / f"a{extension}")
    [lesion], _ = list_lesions(tmp_path)
    assert lesion[3:] == approx((0.06, np.hypot(10, 5), 6.5, 9.5, 0))


def test_label_value_that_the_dataset_lacks_is_rejected(tmp_path):
    masks = save_images(tmp_path / "labelsTs", {"a": make_box_mask((1, 1, 1), value=255)})
    assert list_lesions(masks, labels={"tumour": 3})[1][0].lesions == 0  # without dataset.json, 3 may be valid
    save_json(tmp_path / "dataset.json", {"labels": {"background": 0, "liver": 1, "tumour": 2}})
    for values in (3, [2, 3]):
        with pytest.raises(InputError, match=r"'tumour' the value 3.*liver=1, tumour=2"):
            list_lesions(masks, tmp_path / "out", labels={"tumour": values})
    assert not (tmp_path / "out").exists()
    assert [burden.lesions for burden in list_lesions(masks, labels={"tumour": 2, "other": 255})[1]] == [0, 1]


def test_rods_by_hand_and_an_empty_mask(tmp_path):
    masks = save_images(
        tmp_path / "masks", {"rods": make_box_mask(np.s_[1, 1, 2:14], np.s_[3:12, 8, 8]), "empty": make_box_mask()}
    )
    save_json(masks / "dataset.json", {"labels": {"background": 0, "tumour": 1}})
    assert run_command("lesions", masks, "-o", tmp_path / "out", "--workers", 1) == 0
    assert [list(row.values()) for row in read_csv(tmp_path / "out/lesions.csv")] == [
        ["rods", "tumour", "1", "0.018", "6", "13.75", "-19", "33"],
        ["rods", "tumour", "2", "0.0135", "1", "14", "-12", "51"],  # 27 mm long, but along the superior axis
    ]
    assert [list(row.values()) for row in read_csv(tmp_path / "out/burden.csv")] == [
        ["empty", "tumour", "0", "0", "0", "0"],
        ["rods", "tumour", "2", "0.0315", "0.018", "6"],
    ]


@pytest.mark.parametrize("orientation", ["LPS", "RAS", "PIR", "SLA"])
def test_equals_itk_and_marching_squares_in_any_axis_order(tmp_path, orientation):
    image = make_image(make_blob_mask(3, (10, 70, 50), 0.25, 2.5), oblique=True)
    components = sitk.ConnectedComponent(image, True)
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(components)
    expected = []
    for label in shapes.GetLabels():
        planes = [np.pad(plane, 1) for plane in sitk.GetArrayFromImage(components) == label if plane.any()]
        diameter = max(pdist(np.vstack(find_contours(plane, 0.5)) * SPACING[1:]).max() for plane in planes)
        expected.append((*shapes.GetCentroid(label), shapes.GetPhysicalSize(label) / 1000, diameter))

    lesions, _ = list_lesions(save_images(tmp_path, {"a": sitk.DICOMOrient(image, orientation)}) / "a.nii.gz")
    actual = [(*lesion[-3:], lesion.volume_cm3, lesion.axial_diameter_mm) for lesion in lesions]
    assert np.array(sorted(actual)) == approx(np.array(sorted(expected)), abs=1e-4)


def test_only_empty_masks_still_get_their_rows(tmp_path, capsys):
    assert run_command("lesions", save_images(tmp_path, {"empty": make_box_mask()})) == 0
    assert capsys.readouterr().out.splitlines()[-1].split() == ["empty", "1", "0", "0", "0", "0"]
