"""nnU-Net's intensity augmentations. Parameters are drawn on the host, so nothing here waits for the device.

Each transform changes one channel, (*patch), in place.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nnunetv2_mamba.layers.grids import resize

EPSILON = 1e-7


def add_noise(channel: Tensor, deviation: float) -> None:
    channel.add_(torch.randn_like(channel), alpha=deviation)


def apply_blur(channel: Tensor, sigmas: Sequence[float]) -> None:
    """A Gaussian with one sigma per axis, truncated near three sigmas, with reflected borders."""
    for axis, sigma in enumerate(sigmas):
        radius = math.floor(3 * sigma + 0.25)
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        padding = [radius * (index == axis) for index in reversed(range(channel.ndim)) for _ in range(2)]
        padded = F.pad(channel[None], padding, mode="reflect")[0]
        channel.zero_()
        for offset, weight in enumerate((weights / weights.sum()).tolist()):
            channel.add_(padded.narrow(axis, offset, channel.shape[axis]), alpha=weight)


def scale_contrast(channel: Tensor, factor: float) -> None:
    """About the mean, within the channel's range."""
    mean, (minimum, maximum) = channel.mean(), channel.aminmax()
    channel.mul_(factor).add_(mean * (1 - factor)).clamp_(minimum, maximum)


def simulate_low_resolution(channel: Tensor, scales: Sequence[float]) -> None:
    shape = [max(round(size * scale), 1) for size, scale in zip(channel.shape, scales, strict=True)]
    channel.copy_(resize(F.interpolate(channel[None, None], shape, mode="nearest-exact"), channel.shape)[0, 0])


def apply_gamma(channel: Tensor, gamma: float, invert: bool) -> None:
    """Keeps the mean and the standard deviation. With `invert`, the curve applies to the negated channel."""
    mean, deviation = _center(channel)
    minimum, maximum = channel.aminmax()
    sign, origin = (-1, maximum) if invert else (1, minimum)
    channel.sub_(origin).div_(sign * (maximum - minimum).clamp_min(EPSILON))
    channel.log_().mul_(gamma).exp_()  # twice as fast as pow_ on a CPU
    channel.mul_(sign * deviation / _center(channel)[1].clamp_min(EPSILON)).add_(mean)


def _center(channel: Tensor) -> tuple[Tensor, Tensor]:
    """Subtract the mean. Returns it and the standard deviation, several times faster than `std_mean` on a CPU."""
    mean = channel.mean()
    return mean, channel.sub_(mean).square().mean().sqrt()


def augment_intensity(channels: Sequence[Tensor], keep_first_axis: bool = False, noise_only: bool = False) -> None:
    """Apply the transforms of `nnUNetTrainer.get_training_transforms`, in its order and with its distributions.

    Args:
        channels: The image channels of one patch, changed in place.
        keep_first_axis: Keep the resolution along the first axis, as for anisotropic patches.
        noise_only: Apply no transform but the noise.
    """

    def select_channels(probability: float, channel_probability: float = 1.0) -> list[Tensor]:
        if np.random.uniform() >= probability:
            return []
        return [channel for channel in channels if np.random.uniform() < channel_probability]

    deviation = np.random.uniform(0, 0.1)
    for channel in select_channels(0.1):
        add_noise(channel, deviation)
    if noise_only:
        return
    for channel in select_channels(0.2, 0.5):
        apply_blur(channel, np.random.uniform(0.5, 1, channel.ndim).tolist())
    for channel in select_channels(0.15):
        channel.mul_(_sample_factor(0.75, 1.25))
    for channel in select_channels(0.15):
        scale_contrast(channel, _sample_factor(0.75, 1.25))
    for channel in select_channels(0.25, 0.5):
        scale = np.random.uniform(0.5, 1)
        simulate_low_resolution(channel, [1 if keep_first_axis else scale] + [scale] * (channel.ndim - 1))
    for probability, invert in ((0.1, True), (0.3, False)):
        for channel in select_channels(probability):
            apply_gamma(channel, _sample_factor(0.7, 1.5), invert)


def _sample_factor(minimum: float, maximum: float) -> float:
    """Below 1 as often as above."""
    return np.random.uniform(minimum, 1) if np.random.uniform() < 0.5 else np.random.uniform(1, maximum)
