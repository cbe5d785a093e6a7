"""Helpers for 2D and 3D grids.

Feature maps are (batch, channels, *grid) and tokens (batch, *grid, channels). Both are stored with the channels
last, so changing between them costs nothing.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunetv2_mamba.layers.forms import uses_gpu_form
from nnunetv2_mamba.utils.devices import get_compute_dtype

PerAxis = Sequence[int]


def to_tokens(features: Tensor) -> Tensor:
    return features.movedim(1, -1)


def to_features(tokens: Tensor) -> Tensor:
    return tokens.movedim(-1, 1)


def to_channels_last(features: Tensor) -> Tensor:
    """Sets the strides of a single channel too, which is what makes a convolution return this layout."""
    return to_features(to_tokens(features).clone(memory_format=torch.contiguous_format))


def pad_tokens(tokens: Tensor, multiple: PerAxis) -> Tensor:
    """Zeros at the end of each axis, up to a multiple."""
    padding = [-size % step for size, step in zip(tokens.shape[1:-1], multiple, strict=True)]
    return F.pad(tokens, [0, 0, *(side for count in padding[::-1] for side in (0, count))]) if any(padding) else tokens


def crop(features: Tensor, grid: PerAxis) -> Tensor:
    if tuple(features.shape[2:]) == tuple(grid):
        return features
    return features[tuple(slice(size) for size in (None, None, *grid))]


def to_windows(tokens: Tensor, window: PerAxis) -> Tensor:
    """(batch, *grid, channels) -> (batch, *windows, tokens per window, channels), padded to whole windows."""
    tokens, axes = pad_tokens(tokens, window), len(window)
    split = [part for size, step in zip(tokens.shape[1:-1], window, strict=True) for part in (size // step, step)]
    tokens = tokens.reshape(len(tokens), *split, -1)
    return tokens.permute(0, *range(1, 2 * axes, 2), *range(2, 2 * axes + 1, 2), -1).flatten(axes + 1, -2)


def from_windows(windows: Tensor, window: PerAxis, grid: PerAxis) -> Tensor:
    """The inverse of `to_windows`."""
    axes = len(window)
    padded = [count * step for count, step in zip(windows.shape[1:-2], window, strict=True)]
    order = [axis for first in range(1, axes + 1) for axis in (first, first + axes)]
    tokens = windows.unflatten(-2, tuple(window)).permute(0, *order, -1).reshape(len(windows), *padded, -1)
    return to_tokens(crop(to_features(tokens), grid))


def resize(features: Tensor, grid: PerAxis) -> Tensor:
    """Linear interpolation without aligned corners."""
    if tuple(features.shape[2:]) == tuple(grid):
        return features
    if not uses_gpu_form("resize", features):
        return F.interpolate(features, tuple(grid), mode="trilinear" if len(grid) == 3 else "bilinear")
    # One matrix product per axis. The backward pass of `interpolate` needs atomic additions.
    is_channels_last = features.stride(1) == 1
    values, first_axis = (to_tokens(features), 1) if is_channels_last else (features, 2)
    for axis, size in reversed(list(enumerate(grid, first_axis))):
        if values.shape[axis] != size:
            values = _resize_axis(values, axis, size)
    return to_features(values) if is_channels_last else values


def _resize_axis(values: Tensor, axis: int, size: int) -> Tensor:
    identity = torch.eye(values.shape[axis], dtype=values.dtype, device=values.device)
    weights = F.interpolate(identity[None], size, mode="linear")[0]  # (old size, new size)
    if axis == values.ndim - 1:
        return values @ weights
    matrices = values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)
    resized = torch.bmm(weights.T.to(get_compute_dtype(values)).expand(len(matrices), -1, -1), matrices)
    return resized.view(*values.shape[:axis], size, *values.shape[axis + 1 :])


def upsample(features: Tensor, stride: PerAxis, grid: PerAxis) -> Tensor:
    """Undoes a stride that rounded `grid` up: stretching straight to `grid` would shift the far side."""
    return crop(resize(features, [size * step for size, step in zip(features.shape[2:], stride, strict=True)]), grid)


def average_pool(features: Tensor, stride: PerAxis) -> Tensor:
    """Rounds the grid up, as the networks' strided layers do."""
    kernel = [min(step, size) for step, size in zip(stride, features.shape[2:], strict=True)]
    return (F.avg_pool3d if len(stride) == 3 else F.avg_pool2d)(features, kernel, ceil_mode=True)
