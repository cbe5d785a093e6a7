"""The axis permutation and flips that bring a scan into a model's orientation, without copying voxels."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.geometry import Grid, make_image_like
from nnunetv2_mamba.planning.orientation import get_orientation


@dataclass(frozen=True)
class Reorientation:
    """Axis i of the result, in (x, y, z) order, is the scan's axis `order[i]`, reversed if `flips[i]`."""

    order: tuple[int, ...] = (0, 1, 2)
    flips: tuple[bool, ...] = (False, False, False)

    def apply_to_array(self, array: np.ndarray) -> np.ndarray:
        """Return a reoriented view of an array of shape (channels, z, y, x)."""
        permuted = array.transpose(0, *(3 - axis for axis in self.order[::-1]))
        return np.flip(permuted, tuple(3 - axis for axis, is_flipped in enumerate(self.flips) if is_flipped))

    def apply_to_grid(self, grid: Grid) -> Grid:
        """Return the grid of the reoriented array."""
        if self == Reorientation():
            return grid
        size, affine = tuple(grid.size[axis] for axis in self.order), grid.affine[:, [*self.order, 3]]
        for axis in np.flatnonzero(self.flips):
            affine[:, 3] += affine[:, axis] * (size[axis] - 1)
            affine[:, axis] *= -1
        return Grid(size, affine)


def find_reorientation(grid: Grid, orientation: str | None) -> Reorientation:
    """Find what `SimpleITK.DICOMOrient` does to an image on `grid`.

    Args:
        grid: The scan's grid. A 2D grid is never reoriented.
        orientation: A code such as "RAS", or None to keep the stored axis order.
    """
    if orientation is None or get_orientation(grid.direction) in (None, orientation):
        return Reorientation()
    orient_filter = sitk.DICOMOrientImageFilter()
    orient_filter.SetDesiredCoordinateOrientation(orientation)
    orient_filter.Execute(make_image_like(np.zeros((1, 1, 1), np.uint8), Grid((1, 1, 1), grid.affine)))
    return Reorientation(tuple(orient_filter.GetPermuteOrder()), tuple(orient_filter.GetFlipAxes()))
