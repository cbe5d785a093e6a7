"""Each intensity transform against batchgeneratorsv2's with equal parameters, and their distribution."""

import numpy as np
import pytest
import torch
from batchgeneratorsv2.transforms.intensity.contrast import ContrastTransform
from batchgeneratorsv2.transforms.intensity.gamma import GammaTransform
from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.random import RandomTransform
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from scipy import stats

from nnunetv2_mamba.data import intensity
from tests.tiny import DEVICE


@pytest.fixture(params=[(9, 14, 11), (17, 12)], ids=["3d", "2d"])
def channel(request):
    return torch.randn(request.param).exp() - 2


def assert_transforms_agree(channel, transform, arguments, reference):
    actual = channel.to(DEVICE, copy=True)
    transform(actual, *arguments)
    torch.testing.assert_close(actual.cpu(), reference(image=channel[None].clone())["image"][0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sigmas", [(0.5, 0.58, 0.59), (0.91, 0.92, 1.0)])  # either side of each kernel size's limit
def test_blur(channel, sigmas):
    reference = GaussianBlurTransform(lambda shape, dim: sigmas[dim - 1])
    assert_transforms_agree(channel, intensity.apply_blur, [sigmas[: channel.ndim]], reference)


@pytest.mark.parametrize("factor", [0.75, 1.25])
def test_contrast(channel, factor):
    assert_transforms_agree(channel, intensity.scale_contrast, [factor], ContrastTransform(factor, True, False))


@pytest.mark.parametrize("scale", [0.52, 0.83])
def test_low_resolution(channel, scale):
    reference = SimulateLowResolutionTransform(scale, False, True, ignore_axes=(0,))
    scales = [1] + [scale] * (channel.ndim - 1)
    assert_transforms_agree(channel, intensity.simulate_low_resolution, [scales], reference)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("gamma", [0.7, 1.5])
@pytest.mark.parametrize("contrast", [1, 0], ids=["image", "constant"])
def test_gamma(channel, gamma, invert, contrast):
    reference = GammaTransform(gamma, invert, False, 1, 1)
    assert_transforms_agree(contrast * channel + 1, intensity.apply_gamma, [gamma, invert], reference)


def test_noise():
    actual = torch.zeros(1, 200, 200)
    intensity.add_noise(actual[0], 0.07)
    expected = GaussianNoiseTransform(0.07, 1, True)(image=torch.zeros(1, 200, 200))["image"]
    assert stats.ks_2samp(actual.flatten(), expected.flatten()).pvalue > 1e-3


@pytest.mark.parametrize("in_plane", [False, True])
def test_the_composition_has_nnunets_distribution(in_plane):
    steps = nnUNetTrainer.get_training_transforms((6, 6, 6), (0, 0), None, (), in_plane).transforms
    reference = ComposeTransforms([step for step in steps if isinstance(step, RandomTransform)])
    image = torch.randn(2, 6, 6, 6).exp()
    actual = image.repeat(2000, 1, 1, 1, 1)
    for sample in actual:
        intensity.augment_intensity(sample.unbind(), in_plane)
    expected = torch.stack([reference(image=image.clone())["image"] for _ in actual])

    def compute_statistics(samples):
        changes = (samples - image).flatten(2).std(2)
        roughness = [samples.diff(dim=axis).flatten(1).std(1) for axis in (2, 4)]
        return [samples.flatten(1).mean(1), *roughness, changes[:, 0], changes.amin(1), samples.flatten(1).amin(1)]

    for pair in zip(compute_statistics(actual), compute_statistics(expected), strict=True):
        assert stats.ks_2samp(*(np.round(values.numpy(), 3) for values in pair)).pvalue > 1e-3
