"""Validates the files and voxels of one case against a model's channels."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnunetv2_mamba.io.discovery import split_extension
from nnunetv2_mamba.io.images import require_finite
from nnunetv2_mamba.planning.intensities import CHECK_VARIABLE, ChannelExpectation, find_intensity_problem
from nnunetv2_mamba.utils.errors import InputError

_CHANNEL_SUFFIX_PATTERN = re.compile(r"_([0-9]{4})$")
_OTHER_NIFTI_EXTENSION = {".nii": ".nii.gz", ".nii.gz": ".nii"}


def check_file_names(paths: Sequence[Path], channels: Sequence[ChannelExpectation]) -> None:
    """Reject wrong channel indices and ambiguous files. nnU-Net passes on whichever indices it finds.

    Args:
        paths: One case's files, in channel order. Names without a suffix such as `_0000` have no index to check.
        channels: The model's channels.
    """
    for index, path in enumerate(paths):
        stem, extension = split_extension(path)
        if (match := _CHANNEL_SUFFIX_PATTERN.search(stem)) and int(match[1]) != index:
            raise InputError(f"{path} would be read as channel {index}. {_describe_expected_files(paths, channels)}")
        if extension in _OTHER_NIFTI_EXTENSION:
            other = path.with_name(stem + _OTHER_NIFTI_EXTENSION[extension])
            if other.exists():
                raise InputError(f"{path} and {other} are the same channel of one case. Remove one of them.")


def check_voxels(voxels: np.ndarray, channel_paths: Sequence[Path], channels: Sequence[ChannelExpectation]) -> None:
    """Reject a wrong number of channels, non-finite voxels, and intensities of another modality.

    Args:
        voxels: Shape (channels, z, y, x).
        channel_paths: The file of each channel. A colour image occurs once per component.
        channels: The model's channels.
    """
    if len(voxels) != len(channels):
        names = ", ".join(map(str, dict.fromkeys(channel_paths)))
        raise InputError(
            f"{names}: found {len(voxels)} channel(s). {_describe_expected_files(channel_paths, channels)}"
        )
    for values, path, channel in zip(voxels, channel_paths, channels, strict=True):
        require_finite(values, path)
        if problem := find_intensity_problem(values, channel):
            low, high = channel.foreground_range
            raise InputError(
                f"{path} has the intensity range {values.min():g} to {values.max():g}. The model's channel "
                f"{channel.name!r} was trained on structures in the range {low:g} to {high:g}, and {problem} "
                f"If the scan is correct, set {CHECK_VARIABLE}=false."
            )


def _describe_expected_files(paths: Sequence[Path], channels: Sequence[ChannelExpectation]) -> str:
    stem, extension = split_extension(paths[0])
    case = _CHANNEL_SUFFIX_PATTERN.sub("", stem)
    names = (f"{case}_{index:04d}{extension} ({channel.name})" for index, channel in enumerate(channels))
    return f"The model expects {len(channels)} channel(s): {', '.join(names)}."
