"""Chooses spacing, patch and batch for one configuration of the plans."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props

from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.losses.segmentation import CenterMambaLoss
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.memory import PeakMemoryTracker, count_resident_bytes

Configuration = dict[str, Any]

# The limits that nnU-Net's planner applies.
MIN_BATCH_SIZE, MAX_DATASET_FRACTION, MIN_FEATURE_MAP_SIZE, MAX_NUM_POOLINGS = 2, 0.05, 4, 99
MIN_PATCH_VOXELS = 16**3


def set_spacing(configuration: Configuration, spacing: Sequence[float]) -> None:
    """Set the target spacing in place, and shrink the patch if it exceeds the resampled median image."""
    scale = np.divide(configuration["spacing"], spacing)
    configuration["median_image_size_in_voxels"] = (configuration["median_image_size_in_voxels"] * scale).tolist()
    configuration["spacing"] = list(spacing)
    set_patch_size(configuration, np.minimum(configuration["patch_size"], configuration["median_image_size_in_voxels"]))


def compute_coarser_spacing(configuration: Configuration, max_image_voxels: int) -> list[float]:
    """Increase the smallest spacings until the median image has at most `max_image_voxels`."""
    spacing = np.array(configuration["spacing"])
    extent = spacing * configuration["median_image_size_in_voxels"]
    while np.prod(extent / spacing) > max_image_voxels:
        spacing = np.maximum(spacing, spacing.min() * 1.01)
    return spacing.tolist()


def set_patch_size(configuration: Configuration, patch: Any) -> None:
    """Round `patch` up as nnU-Net's planner does, and adapt the U-Net to it so that stock trainers run too."""
    _, strides, kernels, patch, _ = _plan_topology(configuration, patch)
    network, num_stages = configuration["architecture"]["arch_kwargs"], len(strides)
    for key, values in network.items():
        if key.startswith(("features_per_stage", "n_conv_per_stage", "n_blocks_per_stage")):
            network[key] = (values + values[-1:] * num_stages)[: num_stages - key.endswith("decoder")]
    network.update(n_stages=num_stages, strides=strides, kernel_sizes=kernels)
    configuration["patch_size"] = [int(size) for size in patch]


def _plan_topology(configuration: Configuration, patch: Any) -> Any:
    return get_pool_and_conv_props(
        configuration["spacing"], np.ceil(patch).astype(int), MIN_FEATURE_MAP_SIZE, MAX_NUM_POOLINGS
    )


def fit_patch_size(configuration: Configuration, max_voxels: float) -> None:
    """Set the patch to the median image, with its longest sides in mm reduced until it has at most `max_voxels`."""
    patch_size = np.array(configuration["median_image_size_in_voxels"], float)
    while np.prod(_plan_topology(configuration, patch_size)[3]) > max_voxels:
        patch_size[np.argmax(patch_size * configuration["spacing"] * (patch_size > MIN_FEATURE_MAP_SIZE))] *= 0.98
    set_patch_size(configuration, patch_size)


def trace_peak_bytes(
    network: torch.nn.Module, num_channels: int, num_heads: int, batch_size: int, patch: Sequence[int]
) -> int:
    """Trace the peak memory of a float32 training step on the meta device. Mixed precision needs less."""
    with torch.device("meta"), PeakMemoryTracker() as memory:
        outputs = [
            output
            for output in network(torch.empty(batch_size, num_channels, *patch))
            if output.shape[2:] == tuple(patch)
        ]
        CenterMambaLoss(LabelScheme(num_heads))(
            outputs, [torch.empty(batch_size, 1, *patch, dtype=torch.int16)]
        ).backward()
    network.zero_grad()
    return memory.peak + count_resident_bytes(network)


def fit_memory(
    configuration: Configuration,
    trace: Callable[[int], int],
    budget_bytes: float,
    num_images: int,
    fixed_batch_size: int | None,
    is_patch_size_fixed: bool,
) -> int:
    """Choose the largest patch, and then the largest batch, that fits a memory budget.

    Args:
        configuration: The configuration to change in place.
        trace: Returns the peak bytes of a training step for a batch size, at the configuration's current patch size.
        budget_bytes: The available memory.
        num_images: The number of training images, which limits the batch size as in nnU-Net's planner.
        fixed_batch_size: The batch size that the user set, or None.
        is_patch_size_fixed: Whether the user set the patch size.

    Returns:
        The peak bytes of the result.
    """
    image_voxels = np.prod(configuration["median_image_size_in_voxels"])
    batch_size = fixed_batch_size or (
        configuration["batch_size"] if len(configuration["spacing"]) == 2 else MIN_BATCH_SIZE
    )
    required_bytes = trace(batch_size)
    if not is_patch_size_fixed:  # memory is sublinear in the voxel count, so scaling up stays below the budget
        fit_patch_size(
            configuration, max(np.prod(configuration["patch_size"]) * budget_bytes / required_bytes, MIN_PATCH_VOXELS)
        )
        required_bytes = trace(batch_size)
    if fixed_batch_size is None:
        max_batch_size = MAX_DATASET_FRACTION * num_images * image_voxels / np.prod(configuration["patch_size"])
        batch_size = max(int(min(batch_size * budget_bytes / required_bytes, max_batch_size)), MIN_BATCH_SIZE)
        required_bytes = trace(batch_size)
    while required_bytes > budget_bytes:
        voxels = 0.95 * np.prod(configuration["patch_size"]) * budget_bytes / required_bytes
        if fixed_batch_size is None and batch_size > MIN_BATCH_SIZE:
            batch_size = max(int(batch_size * budget_bytes / required_bytes), MIN_BATCH_SIZE)
        elif not is_patch_size_fixed and voxels > MIN_PATCH_VOXELS:
            fit_patch_size(configuration, voxels)
        else:
            raise InputError(
                f"batch_size={batch_size} with patch_size={configuration['patch_size']} requires "
                f"{required_bytes / 2**30:.1f} GiB, and the preset allows {budget_bytes / 2**30:.1f}. "
                "Set a smaller patch_size or batch_size."
            )
        required_bytes = trace(batch_size)
    configuration["batch_size"] = batch_size
    return required_bytes
