"""The channel names in dataset.json, from which nnU-Net selects each channel's normalisation."""

import re

import numpy as np

_NORMALIZATION_NAMES = "ct|nonorm|zscore|rescale_to_0_1|rgb_to_0_1"
_MIN_AIR_FRACTION = 0.01


def has_hounsfield_air(voxels: np.ndarray) -> bool:
    """Test for the histogram peak of air at -1000 HU, which no other modality has.

    Args:
        voxels: A (z, y, x) array.

    Returns:
        True if at least 1% of a sample lies within 50 of -1000, and much less within 50 of -500.
    """
    sample = voxels[:: len(voxels) // 16 + 1]
    air_count, other_count = (np.count_nonzero((sample >= low) & (sample < low + 100)) for low in (-1050, -550))
    return bool(air_count >= _MIN_AIR_FRACTION * sample.size and air_count > 3 * other_count)


def resolve_channel_name(name: str, is_ct: bool) -> str:
    """Choose the name under which nnU-Net normalises a channel correctly. It treats only "CT" as CT.

    Args:
        name: The user's name for the channel. One of nnU-Net's normalisation names is always kept.
        is_ct: Whether the DICOM headers or the intensities show that every scan of the channel is a CT.

    Returns:
        "CT" for a CT and for names such as "CT_arterial" or "portal CT", otherwise `name`.
    """
    if match := re.fullmatch(rf"({_NORMALIZATION_NAMES})(_\d+)?", name, re.IGNORECASE):  # a repeated name has an index
        return match[1]
    return "CT" if is_ct or re.search(r"^CT[\W_\d]|[\W_]CT$", name, re.IGNORECASE) else name
