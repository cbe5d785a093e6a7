"""Voxel grids in LPS patient coordinates, in mm. SimpleITK orders axes (x, y, z); its arrays are (z, y, x).

A grid's axes need not be orthogonal: a CT with gantry tilt has a sheared affine. Positions and volumes must
therefore come from the affine, not from the spacing alone.
"""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.utils.errors import InputError

GRID_TOLERANCE_VOXELS = 0.1  # headers store float32, so equal grids seldom match to the last digit
_QFORM_KEY = "mamba_conflicting_qform"  # stores `Grid.conflicting_qform` in an image's metadata


@dataclass(frozen=True, eq=False)
class Grid:
    """The geometry of a 2D or 3D image, without its voxels."""

    size: tuple[int, ...]  # (x, y) or (x, y, z)
    affine: np.ndarray  # (dimension + 1, dimension + 1): from a voxel index to LPS mm
    # A NIfTI file's qform, if it differs from the sform in `affine`. ITK-based tools, nnU-Net among them, may have
    # used it, and then give the masks that they derive from the file this affine.
    conflicting_qform: np.ndarray | None = None

    @property
    def dimension(self) -> int:
        return len(self.size)

    @property
    def spacing(self) -> tuple[float, ...]:
        """The distance between neighbouring voxels along each axis."""
        return tuple(np.linalg.norm(self.affine[:-1, :-1], axis=0).tolist())

    @property
    def origin(self) -> tuple[float, ...]:
        return tuple(self.affine[:-1, -1].tolist())

    @property
    def direction(self) -> tuple[float, ...]:
        """The matrix whose columns are the axes' unit vectors, in row-major order as in SimpleITK."""
        return tuple((self.affine[:-1, :-1] / self.spacing).ravel().tolist())

    @property
    def is_sheared(self) -> bool:
        """Whether the axes are further from orthogonal than ITK's NIfTI reader accepts."""
        direction = np.reshape(self.direction, (self.dimension, self.dimension))
        return not np.allclose(direction.T @ direction, np.eye(self.dimension), rtol=0, atol=1e-4)

    @property
    def voxel_volume(self) -> float:
        """In mm³, or in mm² for a 2D grid."""
        return abs(float(np.linalg.det(self.affine[:-1, :-1])))


GridLike = Grid | sitk.Image


def get_grid(image: GridLike) -> Grid:
    """Get the geometry of an image.

    Args:
        image: An image, or a grid, which is returned unchanged.

    Returns:
        Its size and affine.
    """
    if isinstance(image, Grid):
        return image
    qform = np.array(json.loads(image.GetMetaData(_QFORM_KEY))) if image.HasMetaDataKey(_QFORM_KEY) else None
    return Grid(image.GetSize(), make_affine(image.GetSpacing(), image.GetOrigin(), image.GetDirection()), qform)


def make_affine(spacing: Iterable[float], origin: Iterable[float], direction: Iterable[float]) -> np.ndarray:
    """Combine SimpleITK's three geometry attributes.

    Args:
        spacing: The voxel size along each axis.
        origin: The position of the first voxel's centre.
        direction: The direction matrix in row-major order.

    Returns:
        The (dimension + 1, dimension + 1) matrix from a voxel index to patient coordinates.
    """
    scales = list(spacing)
    affine = np.eye(len(scales) + 1)
    affine[:-1, :-1] = np.reshape(list(direction), (len(scales), len(scales))) * scales
    affine[:-1, -1] = list(origin)
    return affine


def get_index_to_patient_affine(grid: GridLike) -> np.ndarray:
    """Get the matrix from a voxel index (x, y, z, 1) to LPS patient coordinates in mm, including any shear.

    Args:
        grid: An image or a `read_header` result.

    Returns:
        A (4, 4) matrix, or (3, 3) for a 2D image.
    """
    return get_grid(grid).affine.copy()


def set_geometry(image: sitk.Image, grid: GridLike) -> sitk.Image:
    """Overwrite the spacing, origin and direction of an image in place.

    Args:
        image: The image to change. Its voxels are not moved.
        grid: The geometry to copy.

    Returns:
        `image`.
    """
    grid = get_grid(grid)
    if image.GetSize() != grid.size:
        raise ValueError(f"An image of size {image.GetSize()} does not fit a grid of size {grid.size}")
    image.SetSpacing(grid.spacing)
    image.SetOrigin(grid.origin)
    image.SetDirection(grid.direction)
    if grid.conflicting_qform is None:
        image.EraseMetaData(_QFORM_KEY)
    else:
        image.SetMetaData(_QFORM_KEY, json.dumps(grid.conflicting_qform.tolist()))
    return image


def make_image_like(array: np.ndarray, grid: GridLike) -> sitk.Image:
    """Copy an array into an image with the geometry of `grid`.

    Args:
        array: Voxels of shape (z, y, x), or (y, x) for a 2D grid.
        grid: An image or a `read_header` result of the same size.

    Returns:
        A new image without metadata.
    """
    return set_geometry(sitk.GetImageFromArray(array, isVector=False), grid)


def is_same_grid(first: GridLike, second: GridLike, *, tolerance: float = GRID_TOLERANCE_VOXELS) -> bool:
    """Test whether equal voxel indices have equal patient coordinates.

    Args:
        first: An image or a `read_header` result.
        second: Another one.
        tolerance: The largest accepted displacement, in voxels.

    Returns:
        True if the sizes are equal and all corners coincide.
    """
    first, second = get_grid(first), get_grid(second)
    if first.size != second.size:
        return False
    corners = np.array(list(itertools.product(*[(0, size) for size in first.size], [1]))).T
    return bool(np.abs(compute_index_mapping(first, second) @ corners - corners).max() <= tolerance)


def is_derived_from_qform(image: GridLike, source: GridLike) -> bool:
    """Test whether `image` was made from `source` by a tool that preferred the qform, so that equal indices match.

    Args:
        image: An image or a `read_header` result, such as a predicted mask.
        source: Another one, such as the scan.

    Returns:
        True if `image` has one transform, and it is the conflicting qform of `source`.
    """
    image, source = get_grid(image), get_grid(source)
    if source.conflicting_qform is None or image.conflicting_qform is not None:
        return False
    return is_same_grid(image, Grid(source.size, source.conflicting_qform))


def compute_index_mapping(source: GridLike, target: GridLike) -> np.ndarray:
    """Relate the voxel indices of two grids of one dimension.

    Args:
        source: The grid whose indices are mapped.
        target: The grid that they are mapped to.

    Returns:
        The affine matrix from an index of `source` to the continuous index of `target` at the same position.
    """
    return np.linalg.solve(get_grid(target).affine, get_grid(source).affine)


def reorient_to_reference(image: sitk.Image, grid: GridLike, image_path: Path, grid_path: Path) -> sitk.Image:
    """Permute and flip the axes of an image to match a grid, without interpolation.

    Args:
        image: The image to reorient.
        grid: The reference: an image or a `read_header` result.
        image_path: The file of `image`, for the error message.
        grid_path: The file of `grid`, for the error message.

    Returns:
        The image on `grid`.

    Raises:
        InputError: If the grids differ by more than axis order and flips.
    """
    actual, expected = get_grid(image), get_grid(grid)
    if is_same_grid(actual, expected):
        return image
    if is_derived_from_qform(actual, expected) or is_derived_from_qform(expected, actual):
        return set_geometry(sitk.Image(image), expected)
    if actual.dimension == expected.dimension:
        mapping = compute_index_mapping(actual, expected)[:-1, :-1]
        order = np.abs(mapping).argmax(axis=1).tolist()  # the image's axis that runs along each of the grid's
        if len(set(order)) == len(order):
            flips = [bool(mapping[axis, source] < 0) for axis, source in enumerate(order)]
            reoriented = sitk.Flip(sitk.PermuteAxes(image, order), flips)
            if is_same_grid(reoriented, expected):
                return set_geometry(reoriented, expected)
    raise InputError(f"{image_path} is on a different grid from {grid_path}: {describe_difference(actual, expected)}")


def describe_difference(first: GridLike, second: GridLike) -> str:
    """Describe how two grids differ, for an error message.

    Args:
        first: An image or a `read_header` result.
        second: Another one.

    Returns:
        Both values of each attribute that differs, such as "spacing (1, 1, 3) against (1, 1, 5)".
    """
    values = {
        name: [_format_vector(getattr(get_grid(grid), name)) for grid in (first, second)]
        for name in ("size", "spacing", "origin", "direction")
    }
    return "; ".join(f"{name} {left} against {right}" for name, (left, right) in values.items() if left != right)


def _format_vector(values: Iterable[float]) -> str:
    return f"({', '.join(f'{round(value, 5) + 0:g}' for value in values)})"  # + 0 removes the sign of -0.0
