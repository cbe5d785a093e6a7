"""Batches in nnU-Net's format, sampled and augmented on the training device."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from nnunetv2_mamba.data.cases import CaseStore, Crop
from nnunetv2_mamba.data.intensity import augment_intensity
from nnunetv2_mamba.data.prompts import degrade_prompt
from nnunetv2_mamba.data.spatial import PatchTransform, SpatialAugmentation

Location = tuple[str, Sequence[int]]  # a case, and the index of a patch's first voxel along its three axes


@dataclass(frozen=True)
class Augmentation:
    """What training applies to a patch.

    Args:
        spatial: Rotation, scaling and elastic deformation.
        mirror_axes: Each is flipped with a probability of 0.5.
        noise_only: Apply no intensity transform but the noise.
        masked_channels: Image channels that are reset to 0 outside the normalisation mask.
        prompt_channel: A binary mask that is sometimes degraded, and gets no intensity transform.
    """

    spatial: SpatialAugmentation
    mirror_axes: Sequence[int] = ()
    noise_only: bool = False
    masked_channels: Sequence[int] = ()
    prompt_channel: int | None = None


class PatchLoader:
    """An endless iterator of batches.

    A batch is {"data": (batch, channels, *patch), "target": (batch, 1 or regions, *patch), "keys": its cases}.
    Random parameters come from NumPy's global generator on the host, and no call waits for the device.

    Args:
        store: The cases.
        sample_locations: Draws the locations of one batch.
        patch_size: Two or three sizes.
        label_values: Every label in the dataset, with the background and the ignore label.
        regions: The labels in each channel of a boolean target. If None, the target is the label map.
        previous_stage_labels: Labels of the cascade's previous stage that become one-hot image channels.
        augmentation: None for validation batches.
    """

    def __init__(
        self,
        store: CaseStore,
        sample_locations: Callable[[], list[Location]],
        patch_size: Sequence[int],
        label_values: Sequence[int],
        regions: Sequence[Sequence[int]] | None = None,
        previous_stage_labels: Sequence[int] = (),
        augmentation: Augmentation | None = None,
    ) -> None:
        self.store, self.sample_locations, self.augmentation = store, sample_locations, augmentation
        self.is_2d, self.patch_size = len(patch_size) == 2, (1, *patch_size)[-3:]
        self.label_values, self.regions, self.previous_stage_labels = label_values, regions, previous_stage_labels
        self._pending_batches: deque[list[tuple[str, PatchTransform, Callable[[], Crop]]]] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        # Besides this batch, keep two crops per reader thread in flight.
        pending = self._pending_batches
        while not pending or (len(pending) - 1) * len(pending[0]) < 2 * self.store.num_threads:
            pending.append([self._request_patch(*location) for location in self.sample_locations()])
        requests = pending.popleft()
        patches = [self._make_patch(transform, *collect_crop()) for _, transform, collect_crop in requests]
        image, labels = (torch.stack(tensors) for tensors in zip(*patches, strict=True))
        target = labels[:, :1].clamp_min(0)
        if self.previous_stage_labels:
            image = torch.cat([image, *((labels[:, 1:] == label).float() for label in self.previous_stage_labels)], 1)
        if self.regions is not None:
            masks = (functools.reduce(torch.logical_or, [target == label for label in each]) for each in self.regions)
            target = torch.cat(list(masks), 1)
        return {"data": image, "target": target, "keys": [case for case, *_ in requests]}

    def _request_patch(self, case: str, start: Sequence[int]) -> tuple[str, PatchTransform, Callable[[], Crop]]:
        points = self.augmentation.spatial.sample_control_points(self.patch_size) if self.augmentation else None
        transform = PatchTransform(start, self.patch_size, self.store.shapes[case], points)
        return case, transform, self.store.request_crop(case, transform.box)

    def _make_patch(self, transform: PatchTransform, image: Tensor, labels: Tensor) -> Crop:
        image, labels = transform.apply(image, labels, self.label_values)
        if self.is_2d:
            image, labels = image[:, 0], labels[:, 0]
        if (augmentation := self.augmentation) is None:
            return image, labels
        channels = list(image.unbind())
        if augmentation.prompt_channel is not None:
            degrade_prompt(channels.pop(augmentation.prompt_channel).gt_(0.5))
        augment_intensity(channels, augmentation.spatial.in_plane and not self.is_2d, augmentation.noise_only)
        for channel in augmentation.masked_channels:
            image[channel].masked_fill_(labels[0] < 0, 0)
        flipped_dimensions = [1 + axis for axis in augmentation.mirror_axes if np.random.uniform() < 0.5]
        return (
            (image.flip(flipped_dimensions), labels.flip(flipped_dimensions)) if flipped_dimensions else (image, labels)
        )
