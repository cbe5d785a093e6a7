"""Compares the data pipeline on a GPU with the same pipeline on the CPU."""

import numpy as np
import torch
from torch import Tensor

from nnunetv2_mamba.data import intensity
from nnunetv2_mamba.data.cases import CaseStore
from nnunetv2_mamba.data.spatial import PatchTransform, compute_control_points
from nnunetv2_mamba.utils.verification import require_close

CASE_SHAPE, PATCH_SIZE = (12, 28, 24), (8, 24, 24)


def check_pipeline(device: torch.device) -> None:
    """Raise unless reading, resampling and the intensity transforms give the same patch on `device` as on the CPU."""
    for num_axes in (2, 3):
        actual, expected = (_make_patch(each, num_axes) for each in (device, torch.device("cpu")))
        require_close("the image", actual[0].cpu(), expected[0], 0.02)
        require_close("the label map", actual[1].cpu(), expected[1], 0.1)  # rounding may decide a few votes


def _make_patch(device: torch.device, num_axes: int) -> tuple[Tensor, Tensor]:
    array = np.random.default_rng(0).normal(size=(1, *CASE_SHAPE))
    store = CaseStore(lambda _: (array, (array > 0).astype(np.int8), None), ["case"], device)
    points = compute_control_points(PATCH_SIZE[-num_axes:], (0.3, -0.2, 0.1), 1.2)
    transform = PatchTransform((-1, 2, 3), PATCH_SIZE, CASE_SHAPE, points)
    image, labels = transform.apply(*store.request_crop("case", transform.box)(), [0, 1])
    intensity.apply_blur(image[0], (0.5, 0.7, 1.0))
    intensity.scale_contrast(image[0], 1.2)
    intensity.simulate_low_resolution(image[0], (1, 0.7, 0.7))
    intensity.apply_gamma(image[0], 1.4, invert=True)
    return image, labels
