"""Rejects scans whose intensities cannot be those of the model's modality.

Normalisation hides such a mistake from the network, which then returns a plausible mask. The rules are loose on
purpose: unenhanced, clipped, cropped and noisy scans must pass.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnunetv2_mamba.planning.saved_plans import HOUNSFIELD_CHANNELS_KEY

CHECK_VARIABLE = "nnUNet_mamba_check_intensities"
MAX_SAMPLES = 2**21
AIR_TO_FAT_HU, SOFT_TISSUE_HU = (-1100, -20), (-200, 300)  # padding values, such as -2000, are in neither
OFFSET_SOFT_TISSUE = (900, 1200)  # stored values, before the usual intercept of -1024
MAX_OFFSET_TISSUE_FRACTION = 0.15  # more than the bone of any scan
MIN_TISSUE_FRACTION = 0.01
MIN_SATURATED_FRACTION = 0.001  # bone saturates every soft-tissue window
MIN_TRAINING_RANGE_FRACTION = 1e-4
MIN_RELATIVE_RANGE = 0.1
MAX_NEGATIVE_MRI_FRACTION = 0.1
_MRI_NAME_PATTERN = re.compile(r"(?<![a-z])(mri?|t1|t2|flair|dwi|adc|swi|pd(?![a-z]))", re.IGNORECASE)


@dataclass(frozen=True)
class ChannelExpectation:
    """What a model's saved plans say about one input channel."""

    name: str
    normalization: str
    foreground_range: tuple[float, float]  # percentiles 0.5 and 99.5 of the labelled training voxels
    is_hounsfield: bool | None  # None: unknown


def get_channel_expectations(
    plans: Mapping[str, Any], normalization_schemes: list[str], channel_names: list[str]
) -> list[ChannelExpectation]:
    """Describe the channels that a model reads from files.

    Args:
        plans: The model's saved plans.
        normalization_schemes: The configuration's scheme for each channel.
        channel_names: The channels' names. A cascade's further channels are ignored.

    Returns:
        One entry per scheme.
    """
    expectations = []
    for index, (scheme, name) in enumerate(zip(normalization_schemes, channel_names, strict=False)):
        foreground = plans["foreground_intensity_properties_per_channel"][str(index)]
        is_hounsfield: bool | None
        if HOUNSFIELD_CHANNELS_KEY in plans:
            is_hounsfield = index in plans[HOUNSFIELD_CHANNELS_KEY]
        else:  # Non-negative data with CT normalisation may be PET, or CT that was rescaled.
            is_hounsfield = True if scheme == "CTNormalization" and foreground["min"] <= AIR_TO_FAT_HU[1] else None
        foreground_range = (foreground["percentile_00_5"], foreground["percentile_99_5"])
        expectations.append(ChannelExpectation(name, scheme, foreground_range, is_hounsfield))
    return expectations


def has_hounsfield_histogram(voxels: np.ndarray) -> bool:
    """Test whether an image can be a CT in Hounsfield units, clipped or not.

    Args:
        voxels: The image, in any shape.

    Returns:
        True if it has soft tissue, and either air or fat, or the marks of clipping that removed them.
    """
    values = _sample_voxels(voxels)
    minimum, maximum = values.min(), values.max()
    if minimum == maximum or _get_fraction_within(values, *SOFT_TISSUE_HU) < MIN_TISSUE_FRACTION:
        return False
    if _get_fraction_within(values, *AIR_TO_FAT_HU) >= MIN_TISSUE_FRACTION:
        return True
    tissue = values[values > minimum]
    if maximum < 1000:  # clipped at both ends? 0 to 255 is a rescaled 8-bit image instead.
        return bool(np.mean(tissue == maximum) >= MIN_SATURATED_FRACTION and (minimum, maximum) != (0, 255))
    # Clipped at the lower end only: the air is at the minimum, and bone is a sparse tail above the soft tissue.
    median, upper_quartile = np.percentile(tissue, [50, 75])
    return bool(tissue.size < 0.8 * values.size and median < 100 and upper_quartile < SOFT_TISSUE_HU[1])


def find_intensity_problem(voxels: np.ndarray, channel: ChannelExpectation) -> str | None:
    """Compare one channel of a scan with the model's training data.

    Args:
        voxels: Finite intensities of shape (z, y, x).
        channel: What the model expects.

    Returns:
        The reason why the scan cannot be that modality, or None.
    """
    is_disabled = os.environ.get(CHECK_VARIABLE, "").lower() in ("false", "0", "f")
    if is_disabled or min(voxels.shape) == 1:  # a single slice may show nothing but air
        return None
    values, (low, high) = _sample_voxels(voxels), channel.foreground_range
    if channel.normalization == "CTNormalization":
        if _get_fraction_within(values, low, high) < MIN_TRAINING_RANGE_FRACTION:
            return "almost no voxel is in that range. Is the rescale intercept or slope missing?"
        if np.ptp(values) < MIN_RELATIVE_RANGE * (high - low):
            return "the scan's range is far narrower. Is it blank, a mask, or already normalised?"
        if channel.is_hounsfield and not has_hounsfield_histogram(values):
            return "the scan is not in Hounsfield units. Is it an MRI, rescaled, or missing its rescale intercept?"
        is_offset = _get_fraction_within(values, *OFFSET_SOFT_TISSUE) > MAX_OFFSET_TISSUE_FRACTION
        if channel.is_hounsfield is None and is_offset and high <= SOFT_TISSUE_HU[1]:
            return "much of the scan is near 1024. Is the rescale intercept missing?"
    is_magnitude_mri = _MRI_NAME_PATTERN.search(channel.name) and low >= 0
    if is_magnitude_mri and _get_fraction_within(values, *AIR_TO_FAT_HU) > MAX_NEGATIVE_MRI_FRACTION:
        return "much of the scan is negative, which a magnitude MRI is not. Is it a CT?"
    return None


def _sample_voxels(voxels: np.ndarray) -> np.ndarray:
    """A flat sample. It is random because a fixed stride could select a single image column."""
    if voxels.size <= MAX_SAMPLES:
        return voxels.ravel()
    return voxels.flat[np.sort(np.random.default_rng(0).integers(voxels.size, size=MAX_SAMPLES))]


def _get_fraction_within(values: np.ndarray, low: float, high: float) -> float:
    return float(np.mean((values >= low) & (values <= high)))
