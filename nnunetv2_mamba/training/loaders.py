"""Builds the device data pipeline from a trainer's plans, split and settings."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.nnunet.seg_to_onehot import MoveSegAsOneHotToDataTransform
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.default_n_proc_DA import get_allowed_n_proc_DA
from torch import Tensor

from nnunetv2_mamba.data.cases import CaseStore
from nnunetv2_mamba.data.loader import Augmentation, Location, PatchLoader
from nnunetv2_mamba.data.spatial import SpatialAugmentation
from nnunetv2_mamba.planning.settings import Settings
from nnunetv2_mamba.training.host_transforms import MINIMAL_PROBABILITIES
from nnunetv2_mamba.training.nnunet_compat import sample_crop_start

GPU_CACHE_FRACTION = 0.1  # of the GPU's memory
CPU_CACHE_BYTES = 2e9


def build_loaders(
    trainer: nnUNetTrainer, settings: Settings, prompt_channel: int | None
) -> tuple[PatchLoader, PatchLoader]:
    """The training and the validation loader of an initialised trainer."""
    configuration, labels, device = trainer.configuration_manager, trainer.label_manager, trainer.device
    patch_size = configuration.patch_size
    angle_range, in_plane, crop_size, mirror_axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
    is_minimal = settings.augmentation == "minimal"
    spatial = SpatialAugmentation(
        angle_range,
        in_plane or len(patch_size) == 2,
        settings.elastic_probability,
        *(MINIMAL_PROBABILITIES if is_minimal else ()),
    )
    masked_channels = np.flatnonzero(configuration.use_mask_for_norm).tolist()
    augmentation = Augmentation(spatial, mirror_axes or (), is_minimal, masked_channels, prompt_channel)

    ignore_labels = [labels.ignore_label] if labels.has_ignore_label else []
    regions = (
        [np.ravel(each).tolist() for each in [*labels.foreground_regions, *ignore_labels]]
        if labels.has_regions
        else None
    )
    previous_stage_labels = [int(label) for label in labels.foreground_labels] if trainer.is_cascaded else []
    label_values = [int(label) for label in [*labels.all_labels, *ignore_labels]]
    # Without a GPU, threads would only compete with the network, and reorder the cascade's random draws.
    num_threads = 0 if device.type == "cpu" else get_allowed_n_proc_DA()
    cache_bytes = _get_cache_bytes(settings, device)

    def build_loader(dataset: Any, crop_size: Sequence[int], augmentation: Augmentation | None) -> PatchLoader:
        nonlocal cache_bytes
        transform = _CascadeAugmentation(previous_stage_labels) if augmentation and trainer.is_cascaded else None
        store = CaseStore(dataset.load_case, dataset.identifiers, device, cache_bytes, num_threads, transform)
        cache_bytes -= store.cached_bytes
        sampler = nnUNetDataLoader(
            dataset,
            trainer.batch_size,
            crop_size,
            patch_size,
            labels,
            trainer.oversample_foreground_percent,
            probabilistic_oversampling=trainer.probabilistic_oversampling,
        )
        locations = functools.partial(_sample_locations, sampler, store)
        return PatchLoader(store, locations, patch_size, label_values, regions, previous_stage_labels, augmentation)

    training_dataset, validation_dataset = trainer.get_tr_and_val_datasets()
    return build_loader(training_dataset, crop_size, augmentation), build_loader(validation_dataset, patch_size, None)


def _get_cache_bytes(settings: Settings, device: torch.device) -> float:
    if settings.case_cache_gb is not None:
        return settings.case_cache_gb * 1e9
    if device.type == "cuda":
        return GPU_CACHE_FRACTION * torch.cuda.get_device_properties(device).total_memory
    return CPU_CACHE_BYTES


def _sample_locations(sampler: nnUNetDataLoader, store: CaseStore) -> list[Location]:
    """nnU-Net positions a crop that is larger than the patch. Only its centre is used."""
    offset = np.array(sampler.patch_size) // 2 - np.array(sampler.final_patch_size) // 2
    locations: list[Location] = []
    for index, case in enumerate(map(str, sampler.get_indices())):
        start = sample_crop_start(sampler, case, store.shapes[case], sampler.get_do_oversample(index))
        locations.append((case, (offset + start).tolist()))
    return locations


class _CascadeAugmentation:
    """nnU-Net's morphology and component removal, on a crop of the previous stage's labels. They need the host."""

    def __init__(self, labels: list[int]) -> None:
        self.labels = labels

    def __call__(self, previous_stage: Tensor) -> Tensor:
        sample = {"image": torch.stack([previous_stage == label for label in self.labels]).float()}
        for step in self._build_steps():  # they shuffle their own attributes, so threads cannot share them
            sample = step(**sample)
        result = torch.zeros_like(previous_stage)
        for label, mask in zip(self.labels, sample["image"], strict=True):
            result.masked_fill_(mask > 0, label)
        return result

    def _build_steps(self) -> list[BasicTransform]:
        steps = nnUNetTrainer.get_training_transforms(
            (1, 1, 1), (0, 0), None, (), False, is_cascaded=True, foreground_labels=self.labels
        ).transforms
        return steps[[type(step) for step in steps].index(MoveSegAsOneHotToDataTransform) + 1 :]
