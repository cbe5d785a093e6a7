"""What an image file declares before its voxels, and the limits on it."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunetv2_mamba.io.geometry import Grid
from nnunetv2_mamba.utils.errors import InputError

MAX_VOXEL_COUNT = 2**31


@dataclass(frozen=True, eq=False)
class ImageHeader(Grid):
    """A file's grid, and how its values are stored."""

    num_channels: int = 1  # 3 for a colour PNG
    scale_factor: float = 1.0  # the difference between consecutive stored integers, after rescaling


def validate_size(size: tuple[int, ...], path: Path, num_components: int = 1) -> None:
    """Reject anything but one 2D or 3D scalar image of at most `MAX_VOXEL_COUNT` voxels.

    Args:
        size: The declared size, in (x, y, z, ...) order.
        path: The file or directory, for the error message.
        num_components: The declared number of values per voxel.
    """
    if len(size) > 3 or num_components > 1:
        raise InputError(
            f"{path}: contains several volumes (size {size}, {num_components} per voxel), such as time points or "
            "class probabilities; expected one 2D or 3D image per file"
        )
    if len(size) < 2 or min(size) < 1:
        raise InputError(f"{path}: the header declares the size {size}; expected a 2D or 3D image")
    if math.prod(size) > MAX_VOXEL_COUNT:
        raise InputError(f"{path}: size {size} exceeds the limit of {MAX_VOXEL_COUNT:,} voxels")


def is_invertible(affine: np.ndarray) -> bool:
    """Test whether an affine can describe a grid.

    Args:
        affine: A square matrix in homogeneous coordinates.

    Returns:
        True if it is finite, and its axes are non-zero and linearly independent.
    """
    axes = affine[:-1, :-1]
    return bool(np.isfinite(affine).all() and abs(np.linalg.det(axes)) > 1e-3 * np.linalg.norm(axes, axis=0).prod())
