"""Linear resampling, with nnU-Net's interpolation of labels."""

from collections.abc import Sequence

from torch import Tensor

from nnunetv2_mamba.ops.resample import torch_backend


def resample_patch(image: Tensor, labels: Tensor, grid: Tensor, label_values: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Sample an image linearly. A voxel takes the label whose interpolated indicator is largest, as in nnU-Net.

    Args:
        image: float32, (channels, depth, height, width). It is 0 outside.
        labels: int16, (label channels, depth, height, width). They are OUTSIDE_LABEL outside.
        grid: As in `grid_sample` without aligned corners: (*patch, 3), or (*patch, 2) to sample each slice alike.
        label_values: Every value in `labels` but OUTSIDE_LABEL.

    Returns:
        The image and the labels: (channels, *patch), or with a 2D grid (channels, depth, *patch).
    """
    if not image.is_cpu:
        return torch_backend.resample_patch(image, labels, grid, label_values)
    from nnunetv2_mamba.ops.resample import numba_backend  # slow to import

    return numba_backend.resample_patch(image, labels, grid)
