"""Reads a case's channels as `convert` would write them, and adds the prompt as `add-prompts` would."""

from dataclasses import dataclass
from pathlib import Path

import SimpleITK as sitk

from nnunetv2_mamba.datasets.cases import repair_placeholder_header
from nnunetv2_mamba.datasets.sources import SourceScan, read_source_scan
from nnunetv2_mamba.inference.segmentation.inputs import InputCase, Source
from nnunetv2_mamba.inference.segmentation.model import Model, format_channels
from nnunetv2_mamba.inference.segmentation.prompts import CasePrompt
from nnunetv2_mamba.inference.segmentation.series_selection import describe_series
from nnunetv2_mamba.io.discovery import require_utf8
from nnunetv2_mamba.io.geometry import Grid, make_image_like, set_geometry
from nnunetv2_mamba.io.images import read_channels, read_header
from nnunetv2_mamba.utils.errors import InputError


@dataclass
class LoadedCase:
    """A case in memory.

    Attributes:
        scan: The first channel as it is stored.
        measurement_grid: `scan.even_grid`, unless the file has LiTS's placeholder header, which this replaces.
        images: The network's input channels, on one regular grid.
        paths: The file or directory of each, for error messages.
        notes: For the user.
    """

    scan: SourceScan
    measurement_grid: Grid
    images: list[sitk.Image]
    paths: list[Path]
    notes: list[str]


def load_case(case: InputCase, model: Model, prompt: CasePrompt | None) -> LoadedCase:
    """Read and align a case.

    Args:
        case: Its files. They may include the prompt channel, as `add-prompts` writes it.
        model: Gives the channels and the CT window.
        prompt: The organ masks, if the user gave any.

    Raises:
        InputError: If a file cannot be read, or the channels are not those of the model.
    """
    has_stored_prompt = _check_channel_count(case, model, prompt is not None)
    channel_indices = sorted(model.dataset.channel_names) if has_stored_prompt else [c.index for c in model.channels]
    channels = {channel.index: channel for channel in model.channels}
    loaded, notes = None, list(case.notes)
    scans = ((source, scan) for source in case.sources for scan in _read_scans(source))
    for index, (source, scan) in zip(channel_indices, scans, strict=True):
        loaded = loaded or LoadedCase(scan, scan.even_grid, [], [], notes)
        path, window = source if isinstance(source, Path) else source[0].path.parent, model.ct_window
        if window and not (index in channels and (channels[index].is_ct or scan.is_ct)):
            window = None
        loaded.images.append(scan.prepare_channel(loaded.scan.regular_grid if loaded.images else None, path, window))
        loaded.paths.append(path)
        if not isinstance(source, Path):
            notes.append(f"{channels[index].name} is {describe_series(source)}.")
    assert loaded is not None
    if loaded.scan.stack and not loaded.scan.stack.is_evenly_spaced:
        notes.append("The slices are unevenly spaced, so the mask and the .seg.nrrd are on an evenly spaced grid.")
    if prompt and model.dataset.prompt_channel is not None:
        voxels = prompt.make_channel(loaded.images[0])
        notes += [] if voxels.any() else ["The organ mask is empty, so the prompt is too."]
        loaded.images.insert(model.dataset.prompt_channel, make_image_like(voxels, loaded.images[0]))
        loaded.paths.insert(model.dataset.prompt_channel, prompt.masks[0].path)
    changes: list[str] = []
    if case.true_spacing:
        grid = repair_placeholder_header(loaded.scan.regular_grid, case.true_spacing, changes)
        if changes:
            loaded.measurement_grid, loaded.images = grid, [set_geometry(image, grid) for image in loaded.images]
            notes.append(f"For prediction and measurement: {changes[0]}. The masks keep the file's header.")
    return loaded


def _read_scans(source: Source) -> list[SourceScan]:
    """One scan per channel: a colour image has several."""
    if isinstance(source, Path):
        return [SourceScan(image) for image in read_channels(source)]
    for header in source:
        require_utf8(header.path)
    return [read_source_scan(source)]


def _check_channel_count(case: InputCase, model: Model, has_masks: bool) -> bool:
    """Returns whether the files include the prompt channel."""
    count = sum(read_header(source).num_channels if isinstance(source, Path) else 1 for source in case.sources)
    needs_prompt = model.dataset.prompt_channel is not None and not has_masks
    if needs_prompt and count == len(model.channels):
        raise InputError("the model was trained with organ prompts; give the organ's mask with --masks")
    if count != len(model.channels) + needs_prompt:
        raise InputError(
            f"{case.location}: found {count} channel(s), but the model reads {format_channels(model.channels)}. Give "
            "a directory of files that end in _0000, _0001, ..., or name the files with --image CHANNEL=PATTERN"
        )
    return needs_prompt
