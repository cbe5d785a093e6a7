"""Checks of one case's image and label files."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.datasets.findings import Finding
from nnunetv2_mamba.datasets.splits import compute_fingerprint
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.io.discovery import VOLUME_EXTENSIONS, split_extension
from nnunetv2_mamba.io.geometry import Grid, describe_difference, is_same_grid, make_affine
from nnunetv2_mamba.io.header import ImageHeader
from nnunetv2_mamba.io.images import read_channels, read_header
from nnunetv2_mamba.io.labels import round_labels
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list

_REPAIR = "Repair or replace the file."
_CONVERT = "Rewrite the case with `nnUNetv2_mamba convert patterns`."


@dataclass
class CaseReport:
    """The findings in one case, and the facts that checks across cases need."""

    findings: list[Finding] = field(default_factory=list)
    itk_findings: list[Finding] = field(default_factory=list)  # apply only if nnU-Net reads with SimpleITK
    num_channels: int = 0  # a colour image counts as several
    header: ImageHeader | None = None  # of the first readable channel
    fingerprint: str | None = None  # of the same channel


def check_case(
    channels: Mapping[int, Path], label_path: Path | None, dataset_json: DatasetJson | None, prompt_channel: int | None
) -> CaseReport:
    """Read every file of a case.

    Args:
        channels: The image files by channel index.
        label_path: The label file, if the case is a training case.
        dataset_json: The channel names and labels to check against, if they are known.
        prompt_channel: The index of the channel that must be binary.

    Returns:
        The report. An unreadable file is a finding, not an exception.
    """
    report, first_path = CaseReport(), None
    channel_names = dataset_json.channel_names if dataset_json else {}
    for channel, path in [*sorted(channels.items()), *([(None, label_path)] if label_path else [])]:
        try:
            header, images = read_header(path), read_channels(path)
        except InputError as error:
            report.findings.append(Finding(str(error), _REPAIR))
            report.num_channels += channel is not None
            continue
        arrays = [sitk.GetArrayViewFromImage(image) for image in images]
        if report.header and first_path:
            report.findings += _check_grid(path, header, first_path, report.header)
        elif channel is not None:
            report.header, first_path = header, path
            report.fingerprint = compute_fingerprint(arrays[0]) if label_path else None
        if label_path:
            report.itk_findings += _check_itk_geometry(path, header)
        if channel is not None:
            report.num_channels += len(arrays)
            is_ct = channel_names.get(channel, "").upper() == "CT"
            report.findings += _check_intensities(path, arrays, is_ct, is_prompt=channel == prompt_channel)
        elif dataset_json:
            report.findings += _check_labels(path, arrays, header, dataset_json)
        del images, arrays  # before the next file is read
    return report


def _check_grid(path: Path, header: Grid, first_path: Path, first_header: Grid) -> Iterator[Finding]:
    # nnU-Net compares spacings with np.allclose, which is stricter than is_same_grid.
    if not (is_same_grid(header, first_header) and np.allclose(header.spacing, first_header.spacing)):
        yield Finding(
            f"{path} is on another grid than {first_path.name}: {describe_difference(header, first_header)}",
            "Resample it onto the case's first channel, as `nnUNetv2_mamba convert patterns` does. nnU-Net pairs "
            "voxels by index, whatever their positions.",
        )


def _check_itk_geometry(path: Path, header: Grid) -> Iterator[Finding]:
    if split_extension(path)[1] not in VOLUME_EXTENSIONS:
        return
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(path))
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        yield Finding(f"nnU-Net cannot read {path}: SimpleITK rejects NIfTI-2 and non-orthogonal axes", _CONVERT)
        return
    finally:
        sitk.ProcessObject.SetGlobalWarningDisplay(True)
    grid = Grid(reader.GetSize(), make_affine(reader.GetSpacing(), reader.GetOrigin(), reader.GetDirection()))
    if not is_same_grid(grid, header):
        yield Finding(
            f"nnU-Net misreads the geometry of {path}, because of shear, length units, or an sform and qform that "
            f"disagree: {describe_difference(grid, header)}",
            _CONVERT,
        )


def _check_labels(
    path: Path, arrays: list[np.ndarray], header: ImageHeader, dataset_json: DatasetJson
) -> Iterator[Finding]:
    if len(arrays) > 1:
        yield Finding(
            f"{path} is a colour or palette image, which nnU-Net rejects as a label file",
            "Save it as a greyscale image whose values are the labels.",
        )
        return
    values = np.unique(arrays[0][arrays[0] != 0])
    try:
        labels = round_labels(np.append(values, 0)[None], path, header.scale_factor)[0, :-1]
    except InputError as error:
        yield Finding(str(error), _REPAIR)
        return
    if (inexact := values[values.astype(np.float32) != labels]).size:  # nnU-Net reads labels as float32
        yield Finding(f"{path} stores a label as {inexact[0]:.8g}, which nnU-Net does not round", _CONVERT)
    if unknown := sorted(set(labels.tolist()) - dataset_json.label_values):
        yield Finding(
            f"{path} contains the values {format_truncated_list(unknown)}, which are not labels",
            'Add them to "labels" in dataset.json, or relabel the file.',
        )


def _check_intensities(path: Path, arrays: list[np.ndarray], is_ct: bool, is_prompt: bool) -> Iterator[Finding]:
    voxels = arrays[0]
    low, high = min(array.min() for array in arrays), max(array.max() for array in arrays)
    if is_prompt:
        if np.count_nonzero(voxels) != np.count_nonzero(voxels == 1):
            yield Finding(f"{path} is a prompt with values other than 0 and 1", "Create it with add-prompts.")
    elif low == high:
        yield Finding(f"{path} contains the single value {low:g}", _REPAIR)
    # Every CT contains air, lung or fat. Stored values with padding at -2000 have low voxels, but none in this range.
    elif is_ct and not any(((plane > -1100) & (plane < -80)).any() for plane in voxels):
        yield Finding(
            f"{path} is a CT with values from {low:g} to {high:g}, but no air or fat (-1100 to -80 HU)",
            "Export it in Hounsfield units, with the rescale intercept applied and no window. If every scan is "
            "clipped or scaled on purpose, treat new scans in the same way.",
        )
