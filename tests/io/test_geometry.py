import itertools

import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_array_equal

from nnunetv2_mamba.io.geometry import reorient_to_reference
from nnunetv2_mamba.utils.errors import InputError
from tests.io.samples import LABELS, make_oblique_image


def test_every_orientation_is_restored(tmp_path):
    grid = make_oblique_image()
    for axes in itertools.permutations(["LR", "PA", "SI"]):
        for code in map("".join, itertools.product(*axes)):
            restored = reorient_to_reference(sitk.DICOMOrient(grid, code), grid, tmp_path, tmp_path)
            assert_array_equal(sitk.GetArrayFromImage(restored), LABELS, code)


@pytest.mark.parametrize(
    ("name", "value"),
    [("Origin", (-120, 55.1, 801.7)), ("Spacing", (0.71, 0.9, 3)), ("Direction", np.eye(3).ravel())],
)
def test_different_grid_is_rejected_with_the_difference(tmp_path, name, value):
    image = make_oblique_image()
    getattr(image, f"Set{name}")(value)
    with pytest.raises(InputError, match=f"mask is on a different grid from .*scan: {name.lower()}"):
        reorient_to_reference(image, make_oblique_image(), tmp_path / "mask", tmp_path / "scan")
