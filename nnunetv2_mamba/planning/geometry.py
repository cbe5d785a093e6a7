"""From the U-Net that nnU-Net planned to the shape of our networks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnunetv2_mamba.layers.sam_encoders import SIZE_MULTIPLE
from nnunetv2_mamba.networks.base import NUM_STAGES
from nnunetv2_mamba.networks.centermamba_sam import DEEPEST_LEVEL
from nnunetv2_mamba.networks.prompt_mamba_af import NUM_LEVELS

WINDOW_TOKENS = 64
MAX_ISOTROPIC_RATIO = 1.25  # of the largest spacing over the smallest
MAX_ENCODED_FRACTION = 0.6  # the encoder's input pixels, with padding, per voxel of the patch, without recomputation


def compute_prompt_mamba_geometry(
    patch: Sequence[int],
    spacing: Sequence[float],
    strides: Sequence[Sequence[int]],
    kernels: Sequence[Sequence[int]],
) -> dict[str, Any]:
    """The plans' first six levels. Shallower plans go on halving every axis that has more than two voxels."""
    # In 2D there are four times the tokens per voxel, and a shallow U-Net is lighter still.
    recomputed = 0 if len(patch) == 3 else 1 if len(strides) >= NUM_LEVELS else NUM_STAGES
    strides, kernels = list(strides[:NUM_LEVELS]), list(kernels[:NUM_LEVELS])
    while len(strides) < NUM_LEVELS:
        strides.append([2 if size > 2 else 1 for size in np.divide(patch, np.prod(strides, 0))])
        kernels.append([3] * len(patch))
    return {
        "strides": strides,
        "kernel_sizes": kernels,
        "recomputed_stages": recomputed,
        "windows": [_choose_window(np.multiply(spacing, stride)) for stride in np.cumprod(strides, 0)[2:]],
    }


def _choose_window(spacing: np.ndarray) -> list[int]:
    """As near to a cube in millimetres as powers of two allow."""
    window = np.ones(len(spacing), int)
    while window.prod() < WINDOW_TOKENS:
        window[np.argmin(window * spacing)] *= 2
    return window.tolist()


def compute_centermamba_geometry(
    patch: Sequence[int],
    spacing: Sequence[float],
    kernels: Sequence[Sequence[int]],
    slice_upscaling: int = 1,
    slice_stride: int | None = None,
) -> dict[str, Any]:
    """Slices lie across the coarsest axis, and convolutions span slices from the level where the U-Net's do.

    By default, every second slice is encoded if the voxels are isotropic and the slices are not upscaled.
    """
    axis = int(np.argmax(spacing)) if len(spacing) == 3 else None
    if axis is None:
        slice_stride = 1
    elif slice_stride is None:
        slice_stride = 2 if slice_upscaling == 1 and max(spacing) < MAX_ISOTROPIC_RATIO * min(spacing) else 1
    sides = [side for index, side in enumerate(patch) if index != axis]
    padding = np.prod([1 + -side % SIZE_MULTIPLE / side for side in sides])
    # To stay within the U-Net's memory. The first two stages hold half of the encoder's, for a quarter of its work.
    memory_ratio = padding * slice_upscaling**2 / slice_stride / MAX_ENCODED_FRACTION
    return {
        "slice_axis": axis,
        "first_3d_level": DEEPEST_LEVEL
        if axis is None
        else sum(kernel[axis] == 1 for kernel in kernels[:DEEPEST_LEVEL]),
        "slice_upscaling": slice_upscaling,
        "slice_stride": slice_stride,
        "recomputed_stages": 0 if memory_ratio < 1 else 2 if memory_ratio < 2 else NUM_STAGES,
    }
