"""Resampling by patient position, and orthogonal grids for sheared scans."""

import itertools

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.geometry import GRID_TOLERANCE_VOXELS, Grid, GridLike, compute_index_mapping, get_grid


def make_orthogonal_grid(image: GridLike) -> Grid:
    """Find a grid with orthogonal axes that covers a possibly sheared one.

    The two finest axes keep their plane and the third becomes its normal. For gantry tilt, every acquired slice
    therefore stays one slice, and is only translated within its plane.

    Args:
        image: An image or a grid.

    Returns:
        The grid. It has the size of `image` if no voxel moves by half a voxel or more.
    """
    grid = get_grid(image)
    order = np.argsort(np.round(grid.spacing, 4), kind="stable")
    rotation, triangular = np.linalg.qr(grid.affine[:-1, order])
    affine = grid.affine.copy()
    affine[:-1, order] = rotation * np.diag(triangular)
    corners = np.array(list(itertools.product(*[(0, size - 1) for size in grid.size], [1]))).T
    indices = np.rint(np.linalg.solve(affine, grid.affine @ corners)[:-1])
    low, high = indices.min(axis=1), indices.max(axis=1)
    affine[:-1, -1] += affine[:-1, :-1] @ low
    return Grid(tuple((high - low + 1).astype(int).tolist()), affine)


def do_voxels_coincide(image: GridLike, grid: GridLike) -> bool:
    """Test whether two grids differ only by flips, axis order and cropping.

    Args:
        image: An image or a grid.
        grid: Another one of the same dimension.

    Returns:
        True if resampling `image` onto `grid` needs no interpolation.
    """
    mapping = compute_index_mapping(image, grid)[:-1]
    rounded = np.rint(mapping)
    max_errors = np.abs(mapping - rounded) @ [*get_grid(image).size, 1]
    return bool(max_errors.max() <= GRID_TOLERANCE_VOXELS and (np.abs(rounded[:, :-1]).sum(axis=0) == 1).all())


def resample_image(image: sitk.Image, grid: GridLike) -> sitk.Image:
    """Resample intensities linearly, or without interpolation if the voxels coincide.

    Args:
        image: The source.
        grid: The target. Voxels outside the source get its minimum.

    Returns:
        A float32 image on `grid`.
    """
    interpolator = sitk.sitkNearestNeighbor if do_voxels_coincide(image, grid) else sitk.sitkLinear
    minimum = float(sitk.GetArrayViewFromImage(image).min())
    return _resample(image, get_grid(grid), interpolator, minimum, sitk.sitkFloat32)


def resample_labels(labels: sitk.Image, grid: GridLike) -> sitk.Image:
    """Resample labels by nearest neighbour.

    Args:
        labels: The source.
        grid: The target. Voxels outside the source are background.

    Returns:
        An image of the source's type on `grid`.
    """
    return _resample(labels, get_grid(grid), sitk.sitkNearestNeighbor, 0, labels.GetPixelID())


def _resample(image: sitk.Image, grid: Grid, interpolator: int, fill_value: float, pixel_type: int) -> sitk.Image:
    geometry = (grid.origin, grid.spacing, grid.direction)
    return sitk.Resample(image, grid.size, sitk.Transform(), interpolator, *geometry, fill_value, pixel_type)
