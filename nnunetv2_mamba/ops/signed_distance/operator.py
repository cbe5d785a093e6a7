"""The separable Euclidean distance transform, truncated so that each axis is a short min-plus convolution."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nnunetv2_mamba.ops.signed_distance import torch_backend
from nnunetv2_mamba.utils.verification import passes_check, require_close

MAX_DISTANCE = 8  # in voxels of the finest axis
AxisTransform = Callable[[Tensor, float], Tensor]


def compute_signed_distances(inside: Tensor, outside: Tensor, spacing: Sequence[float]) -> Tensor:
    """Distances to a mask's boundary over MAX_DISTANCE, from -1 inside the mask to 1 outside it.

    Args:
        inside: Boolean, (maps, *patch).
        outside: Like `inside`. Ignored voxels are in neither mask, so their edge is no boundary.
        spacing: The voxel size along each axis of the patch.

    Returns:
        float16, (maps, *patch). An empty mask gives 1 and a full one -1.
    """
    steps = [size / (MAX_DISTANCE * min(spacing)) for size in spacing]
    if inside.is_cpu:
        from nnunetv2_mamba.ops.signed_distance import numba_backend  # slow to import

        return numba_backend.transform_masks(inside, outside, steps)
    return transform_masks(inside, outside, steps, _select_gpu_backend(inside.device))


def transform_masks(inside: Tensor, outside: Tensor, steps: Sequence[float], transform_axis: AxisTransform) -> Tensor:
    """`steps` is the distance between two voxels along each axis, where 1 is the truncation distance."""
    squared = torch.stack([inside, outside]).logical_not_().half().contiguous()  # (2, maps, *patch)
    shape = squared.shape
    for axis, step in enumerate(steps, 2):
        squared = transform_axis(squared.view(-1, shape[axis], math.prod(shape[axis + 1 :])), step)
    to_inside, to_outside = squared.view(shape).sqrt_()
    return torch.where(inside, to_outside.neg_(), to_inside)


@functools.cache
def _select_gpu_backend(device: torch.device) -> AxisTransform:
    def check_triton() -> None:
        from nnunetv2_mamba.ops.signed_distance import triton_backend

        squared = (torch.arange(2 * 40 * 48, device=device) % 29 > 0).half().view(2, 40, 48)
        actual, expected = (backend.transform_axis(squared, 0.125) for backend in (triton_backend, torch_backend))
        require_close("the squared distance", actual, expected, 1e-3)

    if device.type != "cuda" or not passes_check("Triton distance transform", device, check_triton):
        return torch_backend.transform_axis
    from nnunetv2_mamba.ops.signed_distance import triton_backend

    return triton_backend.transform_axis
