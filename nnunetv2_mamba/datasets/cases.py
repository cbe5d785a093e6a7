"""Converts one case: its channels and masks are put on one regular grid and written as NIfTI."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.datasets.layouts import Alignment, TrueSpacing, Values
from nnunetv2_mamba.datasets.masks import align_source_mask, read_source_mask
from nnunetv2_mamba.datasets.sources import SourceScan, read_source_scan
from nnunetv2_mamba.datasets.splits import compute_fingerprint
from nnunetv2_mamba.io.geometry import Grid, make_image_like, set_geometry
from nnunetv2_mamba.io.images import write_image
from nnunetv2_mamba.io.resampling import do_voxels_coincide

EXTENSION = ".nii.gz"


@dataclass(frozen=True)
class Case:
    """The source files of one case, and how to convert them."""

    name: str
    channels: Sequence[Path]  # image files, or directories of DICOM slices
    masks: Sequence[tuple[Path, Values]]  # later ones overwrite earlier ones; a case without any goes to imagesTs
    alignment: Alignment = "exact"
    true_spacing: TrueSpacing | None = None
    window: tuple[float, float] | None = None  # intensities are clipped to it
    patient: str | None = None
    fold: int | None = None  # the validation fold, if it is given


class CaseResult(NamedTuple):
    """What the conversion of a case found and changed."""

    fingerprint: str  # of the first channel
    is_ct: list[bool]  # per channel
    changes: list[str]  # to voxels or geometry, for the user


def convert_case(case: Case, output_directory: Path) -> CaseResult:
    """Write a case's images and labels.

    Args:
        case: The source files.
        output_directory: The dataset's directory.

    Returns:
        The facts that dataset.json, the folds and the user's notes depend on.
    """
    scan = read_source_scan(case.channels[0])
    result = CaseResult(compute_fingerprint(sitk.GetArrayViewFromImage(scan.image)), [], [])
    grid = output_grid = scan.regular_grid
    if not scan.is_regular:
        result.changes.append("tilted or unevenly spaced slices resampled")
    if case.true_spacing:
        output_grid = repair_placeholder_header(grid, case.true_spacing, result.changes)
    if case.masks:
        labels = make_image_like(_combine_masks(case, scan, result.changes), output_grid)
        (output_directory / "labelsTr").mkdir(exist_ok=True)
        write_image(labels, output_directory / "labelsTr" / f"{case.name}{EXTENSION}")
        del labels
    image_directory = output_directory / ("imagesTr" if case.masks else "imagesTs")
    image_directory.mkdir(exist_ok=True)
    for channel, path in enumerate(case.channels):
        if channel:
            scan = read_source_scan(path)
        result.is_ct.append(scan.is_ct)
        if channel and not (scan.is_regular and do_voxels_coincide(scan.image, grid)):
            result.changes.append(f"channel {channel} resampled")
        image = scan.prepare_channel(grid if channel else None, path, case.window)
        image = set_geometry(_narrow_voxel_type(image), output_grid)
        write_image(image, image_directory / f"{case.name}_{channel:04d}{EXTENSION}")
    return result


def _combine_masks(case: Case, scan: SourceScan, changes: list[str]) -> np.ndarray:
    combined = np.zeros(scan.regular_grid.size[::-1], np.uint8)
    for path, values in case.masks:
        aligned, change = align_source_mask(read_source_mask(path, values, scan), scan, path, case.alignment)
        for target, plane in zip(combined, sitk.GetArrayViewFromImage(aligned), strict=True):
            np.copyto(target, plane, where=plane != 0)
        if change and change not in changes:
            changes.append(change)
    return combined


def repair_placeholder_header(grid: Grid, true_spacing: TrueSpacing, changes: list[str]) -> Grid:
    """LiTS cases 28 to 47 declare the RAS identity, but their voxels are in LAS order like the cases around them."""
    slice_count, pixel_size, slice_spacing = true_spacing
    is_known_scan = grid.size[2] == slice_count
    if not np.allclose(grid.spacing, 1) or not (is_known_scan or np.allclose(grid.affine, np.diag([-1, -1, 1, 1]))):
        return grid
    if not is_known_scan:
        pixel_size = slice_spacing = 1.0
    changes.append(f"placeholder direction {'and spacing repaired' if is_known_scan else 'repaired, spacing unknown'}")
    affine = np.diag([pixel_size, -pixel_size, slice_spacing, 1])
    affine[:3, 3] = grid.origin
    return Grid(grid.size, affine)


def _narrow_voxel_type(image: sitk.Image) -> sitk.Image:
    """Cast to int16 if that is exact, otherwise to nnU-Net's float32: compression is the slow step."""
    if image.GetSizeOfPixelComponent() <= 2:
        return image
    planes = sitk.GetArrayViewFromImage(image)
    is_exact = all(np.array_equal(plane, plane.clip(-(2**15), 2**15 - 1).astype(np.int16)) for plane in planes)
    return sitk.Cast(image, sitk.sitkInt16 if is_exact else sitk.sitkFloat32)
