"""Our additions to nnU-Net's own augmentation pipeline, for trainers that do not use the device pipeline."""

from typing import Any

import numpy as np
import torch
from batchgeneratorsv2.transforms.base.basic_transform import BasicTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.nnunet_masking import MaskImageTransform
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from batchgeneratorsv2.transforms.utils.remove_label import RemoveLabelTransform

from nnunetv2_mamba.data.prompts import degrade_prompt
from nnunetv2_mamba.data.spatial import interpolate_grid, sample_displacements
from nnunetv2_mamba.planning.settings import Settings

Sample = dict[str, Any]  # "image" and "segmentation", each (channels, *patch)
MINIMAL_PROBABILITIES = (0.5, 0.0)  # of rotation and of scaling, under augmentation="minimal"


def adapt_transforms(steps: list[BasicTransform], settings: Settings, prompt_channel: int | None) -> None:
    """Change the steps of `nnUNetTrainer.get_training_transforms` in place."""
    spatial_index = _find_index(steps, SpatialTransform)
    if settings.augmentation == "minimal":
        steps[spatial_index].p_rotation, steps[spatial_index].p_scaling = MINIMAL_PROBABILITIES
        end = _find_augmentation_end(steps)
        steps[:end] = [
            step
            for step in steps[:end]
            if not isinstance(step, RandomTransform) or isinstance(step.transform, GaussianNoiseTransform)
        ]
    steps[spatial_index] = ElasticTransform(steps[spatial_index], settings.elastic_probability)
    if prompt_channel is not None:
        steps.insert(_find_augmentation_end(steps), RestorePromptTransform(prompt_channel))
        steps.insert(0, MovePromptToLabelsTransform(prompt_channel))


def _find_index(steps: list[BasicTransform], *classes: type) -> int:
    return next(index for index, step in enumerate(steps) if isinstance(step, classes))


def _find_augmentation_end(steps: list[BasicTransform]) -> int:
    """From this index on, nnU-Net's steps mask the image and prepare the cascade's channels and the labels."""
    return _find_index(steps, MaskImageTransform, RemoveLabelTransform)


class ElasticTransform(BasicTransform):
    """Deforms the sampling grid of nnU-Net's spatial transform whenever that resamples anyway.

    Its own elastic option smooths full-size noise by FFT, which costs several times the rest of the pipeline.
    """

    def __init__(self, spatial: SpatialTransform, probability: float) -> None:
        super().__init__()
        self.spatial, self.probability = spatial, probability

    def __call__(self, **sample: Any) -> Sample:
        parameters = self.spatial.get_parameters(**sample)
        grid = parameters["grid"]  # (*patch, axes): positions in -1..1, last axis first
        if grid is not None and np.random.uniform() < self.probability:
            displacements = interpolate_grid(sample_displacements(grid.shape[:-1]), grid.shape[:-1], grid.device)
            grid += displacements * (2 / torch.tensor(sample["image"].shape[:0:-1]))
        return self.spatial.apply(sample, **parameters)


class MovePromptToLabelsTransform(BasicTransform):
    """Appends the prompt to the labels, which get spatial augmentation only."""

    def __init__(self, channel: int) -> None:
        super().__init__()
        self.channel = channel

    def __call__(self, **sample: Any) -> Sample:
        image, labels = sample["image"], sample["segmentation"]
        sample["segmentation"] = torch.cat([labels, (image[self.channel, None] > 0.5).to(labels.dtype)])
        sample["image"] = torch.cat([image[: self.channel], image[self.channel + 1 :]])
        return sample


class RestorePromptTransform(MovePromptToLabelsTransform):
    """Moves the prompt back to its image channel, and degrades it."""

    def __call__(self, **sample: Any) -> Sample:
        image, labels = sample["image"], sample["segmentation"]
        prompt = (labels[-1:] > 0).to(image.dtype)  # padding is -1
        degrade_prompt(prompt[0])
        sample["image"] = torch.cat([image[: self.channel], prompt, image[self.channel :]])
        sample["segmentation"] = labels[:-1]
        return sample
