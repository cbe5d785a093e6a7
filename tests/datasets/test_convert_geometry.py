"""Masks and images whose headers differ or are unusual, through `convert patterns`."""

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from nnunetv2_mamba.datasets.checks import check_folder
from nnunetv2_mamba.io.images import read_header
from tests.datasets.files import AFFINE, load_voxels, make_command, make_mask, make_scan, save_nifti, transform_affine

MIRRORED = transform_affine([11, 0, 0], [-1, 1, 1])


def save_with_qform(path, voxels, sform, qform):
    image = nibabel.Nifti1Image(voxels, sform)
    image.set_qform(qform, "scanner")
    nibabel.save(image, path)


@pytest.mark.parametrize("mask_affine", [AFFINE, MIRRORED], ids=["sform", "qform"])
def test_mask_with_either_transform_of_its_image(source, raw, run, pair, mask_affine):
    save_with_qform(pair[0], make_scan(), AFFINE, MIRRORED)
    save_nifti(pair[1], make_mask(1), mask_affine)
    run(*make_command(source))
    for pattern, expected in [("*/imagesTr/*", make_scan()), ("*/labelsTr/*", make_mask(1))]:
        image = nibabel.load(*raw.glob(pattern))
        assert_array_equal(image.dataobj, expected)
        assert_allclose([image.get_sform(), image.get_qform()], [AFFINE, AFFINE], atol=1e-5)


def test_quaternion_rounding_is_not_a_conflict(source, raw, run, pair):
    affine = nibabel.affines.from_matvec(Rotation.from_euler("z", 1e-3).as_matrix()) @ AFFINE
    mask = make_mask(1, shape=(512, 4, 3))
    save_with_qform(pair[0], make_scan(shape=mask.shape), affine, affine)
    assert read_header(pair[0]).conflicting_qform is not None
    save_nifti(pair[1], mask[:8], affine)
    run(*make_command(source))
    assert_array_equal(load_voxels(*raw.glob("*/labelsTr/*")), mask)


def test_ambiguous_transforms_are_named(source, run_expecting_failure, pair):
    save_with_qform(pair[1], make_mask(1), MIRRORED, AFFINE)
    assert "mask's sform and qform disagree (origin (-13.5, -20, -8) against (-30" in run_expecting_failure(
        *make_command(source)
    )


@pytest.mark.parametrize(("shear", "size"), [(4e-4, (12, 10, 6)), (1, (12, 15, 6))])
def test_sheared_nifti_becomes_readable_by_nnunet(source, raw, run, pair, shear, size):
    affine = AFFINE @ nibabel.affines.from_matvec(np.array([[1, 0, 0], [0, 1, shear], [0, 0, 1]]))
    save_nifti(pair[0], make_scan(), affine)
    save_nifti(pair[1], make_mask(1, 1), affine)
    run(*make_command(source))
    assert check_folder(raw / "Dataset001_Custom") == []
    labels = nibabel.load(*raw.glob("*/labelsTr/*"))
    assert labels.shape == size
    actual = nibabel.affines.apply_affine(labels.affine, np.argwhere(labels.get_fdata()))
    assert_allclose(
        actual.mean(0), nibabel.affines.apply_affine(affine, np.argwhere(make_mask(1, 1))).mean(0), atol=0.01
    )
    assert sorted(load_voxels(*raw.glob("*/imagesTr/*"))[labels.get_fdata() > 0]) == sorted(
        make_scan()[make_mask(1, 1) > 0]
    )


def test_resampled_mask_may_not_extend_beyond_its_image(source, run_expecting_failure, pair):
    mask = np.ones((6, 4, 4), np.uint8)
    save_nifti(pair[1], mask, transform_affine([-1.25, 2, 2], 0.5))  # two of its six columns are outside
    assert "only 66.7% of this mask" in run_expecting_failure(*make_command(source), "--align", "position")


def test_one_voxel_outside_the_image_is_an_error(source, run_expecting_failure, pair):
    save_nifti(pair[0], make_scan(shape=(20, 20, 20)))
    mask = np.ones((21, 20, 20), np.uint8)
    mask[20].flat[1:] = 0
    save_nifti(pair[1], mask)
    assert "8000 of 8001 voxels" in run_expecting_failure(*make_command(source))


def test_resampling_keeps_a_lesion_that_is_smaller_than_a_voxel(source, raw, run, pair):
    mask = make_mask(1).repeat(3, 0).repeat(3, 1).repeat(3, 2)
    mask[27, 21, 12] = 1  # in a corner of the image's voxel (9, 7, 4)
    save_nifti(pair[1], mask, transform_affine([-1 / 3] * 3, 1 / 3))
    assert "resampled, volume +16%: a" in run(*make_command(source), "--align", "position")
    expected = make_mask(1)
    expected[9, 7, 4] = 1
    assert_array_equal(load_voxels(*raw.glob("*/labelsTr/*")), expected)
