import numpy as np
import pytest
import torch
from scipy.ndimage import distance_transform_edt, gaussian_filter

from nnunetv2_mamba.ops.signed_distance import compute_signed_distances
from nnunetv2_mamba.ops.signed_distance.operator import MAX_DISTANCE, transform_masks
from tests.tiny import DEVICE


@pytest.mark.parametrize("backend", ["default", "torch", "triton"])
@pytest.mark.parametrize("spacing", [(1, 1, 1), (5, 0.7, 0.9), (0.5, 2), (1, 30, 1)])
def test_distances_equal_scipys(spacing, backend):
    noise = gaussian_filter(np.random.normal(size=(9, 50, 27)[-len(spacing) :]), 3)
    masks = np.stack([noise > np.quantile(noise, 0.93), noise < np.quantile(noise, 0.93), noise == noise.max()])
    expected = [distance_transform_edt(~mask, spacing) - distance_transform_edt(mask, spacing) for mask in masks]
    inside = torch.from_numpy(masks).to(DEVICE)
    if backend == "default":
        actual = compute_signed_distances(inside, ~inside, spacing).cpu()
    else:
        module = pytest.importorskip(f"nnunetv2_mamba.ops.signed_distance.{backend}_backend")
        steps = [size / MAX_DISTANCE / min(spacing) for size in spacing]
        actual = transform_masks(inside, ~inside, steps, module.transform_axis).cpu()
    np.testing.assert_allclose(actual, np.clip(np.stack(expected) / MAX_DISTANCE / min(spacing), -1, 1), atol=2e-3)


def test_empty_full_and_partly_ignored_patches():
    empty = torch.zeros(1, 4, 6, dtype=torch.bool, device=DEVICE)
    half = torch.arange(24, device=DEVICE).view(1, 4, 6) < 12
    assert (compute_signed_distances(empty, ~empty, (1, 1)) == 1).all()
    assert (compute_signed_distances(~empty, empty, (1, 1)) == -1).all()
    assert (compute_signed_distances(half, empty, (1, 1))[half] == -1).all()
