"""Resizing of whole volumes by one banded matrix per axis, on any device.

Nearest-neighbour, linear and spline interpolation are all linear and separable. As matrix products, they run at the
speed of BLAS.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

BLOCK_SIZE = 32  # outputs per matrix product
CPU_SLAB_ELEMENTS = 2**22  # slabs this small stay in cache and reuse their buffers
MAX_SLAB_ELEMENTS = 2**26
MIN_SOURCE_PLANES = 4
MIN_WEIGHT = 1e-9  # a cubic spline's weights decay by 0.27 per voxel and never reach zero


def resize_in_slabs(
    volume: Tensor, weights: Sequence[np.ndarray], device: torch.device
) -> Iterator[tuple[slice, Tensor]]:
    """Apply one matrix to each spatial axis, without holding the whole result.

    Args:
        volume: (channels, depth, height, width), of any floating-point dtype and on any device.
        weights: For each spatial axis, a matrix of shape (new size, old size).
        device: Where to compute.

    Yields:
        Slabs of the result along its depth: each one's planes, and its float32 values on `device`.
    """
    plane_elements = len(volume) * max(weights[1].shape) * max(weights[2].shape)
    slab_depth = max(MAX_SLAB_ELEMENTS // plane_elements, 1)
    if device.type == "cpu":  # neighbouring slabs repeat the work on a source plane, so each should span several
        min_depth = math.ceil(MIN_SOURCE_PLANES * len(weights[0]) / volume.shape[1])
        slab_depth = min(slab_depth, max(CPU_SLAB_ELEMENTS // plane_elements, min_depth))
    height_blocks, width_blocks = (_split_into_blocks(matrix, BLOCK_SIZE, device) for matrix in weights[1:])
    is_depth_enlarged = len(weights[0]) > volume.shape[1]
    for index, (source, depth_matrix) in enumerate(_split_into_blocks(weights[0], slab_depth, device)):
        slab = volume[:, source].to(device).float()
        if not is_depth_enlarged:
            slab = _resize_depth(slab, depth_matrix)
        if not _is_identity(weights[2]):
            slab = torch.cat([slab[..., columns] @ matrix.T for columns, matrix in width_blocks], -1)
        if not _is_identity(weights[1]):
            slab = torch.cat([matrix @ slab[..., rows, :] for rows, matrix in height_blocks], -2)
        planes = slice(index * slab_depth, (index + 1) * slab_depth)
        yield planes, _resize_depth(slab, depth_matrix) if is_depth_enlarged else slab


def _resize_depth(slab: Tensor, matrix: Tensor) -> Tensor:
    return (matrix @ slab.flatten(2)).unflatten(2, slab.shape[2:])


def _is_identity(matrix: np.ndarray) -> bool:
    return matrix.shape[0] == matrix.shape[1] and bool((matrix == np.eye(len(matrix))).all())


def _split_into_blocks(weights: np.ndarray, block_size: int, device: torch.device) -> list[tuple[slice, Tensor]]:
    """For each `block_size` rows, the range of columns that they read, and their weights within that range."""
    weights = np.where(np.abs(weights) < MIN_WEIGHT, 0, weights).astype(np.float32)
    blocks = []
    for start in range(0, len(weights), block_size):
        rows = weights[start : start + block_size]
        used_columns = np.flatnonzero(rows.any(axis=0))
        columns = slice(int(used_columns[0]), int(used_columns[-1]) + 1)
        blocks.append((columns, torch.from_numpy(rows[:, columns].copy()).to(device)))
    return blocks
