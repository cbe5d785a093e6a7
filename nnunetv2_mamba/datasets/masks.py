"""Reads a source mask, maps its values to labels, and puts it on its scan's regular grid."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.datasets.alignment import align_mask, count_foreground, is_aligned_by_index
from nnunetv2_mamba.datasets.layouts import MAX_LABEL_COUNT, Alignment, Values
from nnunetv2_mamba.datasets.sources import SourceScan, read_source_scan
from nnunetv2_mamba.io.dicom import resample_slices
from nnunetv2_mamba.io.geometry import Grid, get_grid, is_derived_from_qform, is_same_grid, make_image_like
from nnunetv2_mamba.io.images import read_labels
from nnunetv2_mamba.io.labels import (
    COLOUR_FLAG,
    format_mask_value,
    replace_single_colour,
    round_labels,
)
from nnunetv2_mamba.io.png_slices import list_png_slices, read_png_slices
from nnunetv2_mamba.io.resampling import do_voxels_coincide
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list

_UNKNOWN_LABEL = MAX_LABEL_COUNT + 1


def read_source_mask(path: Path, values: Values, scan: SourceScan) -> sitk.Image:
    """Read a mask and renumber its values.

    Args:
        path: An image file, a directory with one DICOM series, or a directory with one PNG per DICOM slice.
        values: The label of each value.
        scan: The case's first channel, which gives PNG masks their position.

    Returns:
        uint8 labels on the mask's own grid.

    Raises:
        InputError: If the mask contains a non-zero value that `values` lacks.
    """
    if not path.is_dir():
        mask = read_labels(path)
        return make_image_like(_map_values(sitk.GetArrayViewFromImage(mask), values, path), mask)
    if png_paths := list_png_slices(path):
        if scan.stack is None:
            raise InputError(f"{path}: PNG masks have no position, so their image must be a DICOM series")
        voxels = read_png_slices(png_paths, scan.stack)
        if isinstance(values, Mapping) and max(values) < COLOUR_FLAG:
            voxels = replace_single_colour(voxels, path)
        return make_image_like(_map_values(voxels, values, path), scan.image)
    series = read_source_scan(path)
    assert series.stack is not None
    slope = max(abs(header.rescale_slope) for header in series.stack.slices)
    voxels = round_labels(sitk.GetArrayViewFromImage(series.image), path, slope)
    mask = make_image_like(_map_values(voxels, values, path), series.image)
    is_one_per_slice = mask.GetSize() == scan.image.GetSize()  # then it is resampled along with the scan
    return mask if is_one_per_slice else resample_slices(mask, series.stack, is_mask=True)


def align_source_mask(mask: sitk.Image, scan: SourceScan, path: Path, alignment: Alignment) -> tuple[sitk.Image, str]:
    """Put a mask on `scan.regular_grid`.

    Args:
        mask: A `read_source_mask` result.
        scan: The case's first channel.
        path: The mask's file or directory, for error messages.
        alignment: How to treat a header that differs from the scan's.

    Returns:
        The labels, and a description of any change beyond reordering or padding, which is otherwise empty.
    """
    grid, stored = get_grid(mask), get_grid(scan.image)
    if not scan.is_regular and _ignores_slice_positions(grid, stored):
        return scan.regularize_mask(mask), ""
    is_by_index = is_aligned_by_index(grid, stored, alignment)
    is_exact = do_voxels_coincide(grid, stored)
    if is_by_index or is_exact or scan.is_regular:
        aligned = scan.regularize_mask(align_mask(mask, stored, path, alignment))
    else:
        aligned = align_mask(mask, scan.regular_grid, path, alignment)
    if is_by_index:
        is_header_valid = is_same_grid(grid, stored) or is_derived_from_qform(grid, stored)
        return aligned, "" if is_header_valid else "mask header ignored"
    if is_exact or not (volume := count_foreground(mask) * grid.voxel_volume):
        return aligned, ""
    change = count_foreground(aligned) * scan.regular_grid.voxel_volume / volume - 1
    return aligned, f"mask resampled, volume {change:+.0%}"


def _ignores_slice_positions(mask: Grid, scan: Grid) -> bool:
    """Whether the mask was drawn on the scan's slices in a viewer that stacks them evenly along their normal."""
    first_slice = (*scan.size[:2], 1)
    affine = mask.affine.copy()
    affine[:, 2] = scan.affine[:, 2]
    is_same_order = mask.affine[:, 2] @ scan.affine[:, 2] > 0
    return (
        mask.size == scan.size
        and is_same_order
        and is_same_grid(Grid(first_slice, affine), Grid(first_slice, scan.affine))
    )


def _map_values(voxels: np.ndarray, values: Values, path: Path) -> np.ndarray:
    if isinstance(values, int):
        return (voxels != 0) * np.uint8(values)
    table = np.full(max(int(voxels.max()), *values) + 1, _UNKNOWN_LABEL, np.uint8)
    table[list(values)] = list(values.values())
    labels = np.zeros(voxels.shape, np.uint8)
    for target, plane in zip(labels, voxels, strict=True):
        is_foreground = plane != 0
        target[is_foreground] = table[plane[is_foreground]]
        if target.max() == _UNKNOWN_LABEL:
            known = format_truncated_list(map(format_mask_value, [0, *values]), 12)
            raise InputError(
                f"{path}: contains the value {format_mask_value(int(plane[target == _UNKNOWN_LABEL][0]))}, which "
                f"belongs to no label (known: {known}). With `convert patterns`, name it in --label"
            )
    return labels
