"""Puts a mask or an additional channel on a scan's grid."""

from pathlib import Path

import cc3d
import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine

from nnunetv2_mamba.datasets.layouts import Alignment
from nnunetv2_mamba.io.geometry import (
    GRID_TOLERANCE_VOXELS,
    Grid,
    GridLike,
    compute_index_mapping,
    describe_difference,
    get_grid,
    is_derived_from_qform,
    is_same_grid,
    make_image_like,
    set_geometry,
)
from nnunetv2_mamba.io.resampling import do_voxels_coincide, resample_image, resample_labels
from nnunetv2_mamba.utils.errors import InputError

_QUATERNION_ERROR = 2e-3  # radians: a float32 qform is this imprecise near 180 degrees, as in an LPS scan


def align_channel(image: sitk.Image, grid: GridLike, path: Path) -> sitk.Image:
    """Resample intensities by patient position. Voxels outside the image's field of view get its minimum.

    Args:
        image: The channel. If it is on `grid` already, its geometry is overwritten in place.
        grid: The case's grid.
        path: The channel's file, for error messages.

    Returns:
        The channel on `grid`.

    Raises:
        InputError: If the two do not overlap, or one has a blank header.
    """
    if is_same_grid(image, grid):
        return set_geometry(image, grid)
    _require_comparable_positions(get_grid(image), get_grid(grid), path)
    aligned = resample_image(image, grid)
    voxels = sitk.GetArrayViewFromImage(aligned)
    if voxels.min() == voxels.max():
        raise InputError(f"{path}: does not overlap the case's first channel; register it to that channel")
    return aligned


def align_mask(
    mask: sitk.Image, grid: GridLike, path: Path, alignment: Alignment, may_overhang: bool = False
) -> sitk.Image:
    """Put a mask on its scan's grid.

    Args:
        mask: The labels.
        grid: The scan, or its grid.
        path: The mask's file, for error messages.
        alignment: How to treat a header that differs from the scan's; see `layouts.Alignment`.
        may_overhang: Accept the loss of foreground that is outside the scan or smaller than its voxels.

    Returns:
        The labels on `grid`.

    Raises:
        InputError: If `alignment` does not permit the difference, or foreground would be lost.
    """
    source, target = get_grid(mask), get_grid(grid)
    if is_aligned_by_index(source, target, alignment):
        return make_image_like(sitk.GetArrayViewFromImage(mask), target)
    if alignment == "index":
        raise InputError(f"{path}: its size is {source.size}, but its image's is {target.size}")
    _require_comparable_positions(source, target, path)
    _require_unambiguous_transforms(source, target, path)
    is_exact = do_voxels_coincide(source, target)
    if not is_exact and alignment != "position":
        raise InputError(
            f"{path}: its voxels do not coincide with its image's ({describe_difference(source, target)}). Pass "
            "`--align position` to resample it, or `--align index` if only its header is wrong"
        )
    aligned = resample_labels(mask, target)
    source_count, aligned_count = count_foreground(mask), count_foreground(aligned)
    if may_overhang or is_exact:
        inside_count = source_count if may_overhang and aligned_count else aligned_count
    else:
        inside_count = _count_foreground_inside(mask, target)
    if inside_count < source_count:
        raise InputError(
            f"{path}: by their headers only {inside_count / source_count:.1%} of this mask ({inside_count} of "
            f"{source_count} voxels) lies inside its image; it may belong to another scan, or its header may be wrong"
        )
    return aligned if may_overhang or is_exact else _restore_lost_components(mask, aligned)


def is_aligned_by_index(mask: Grid, scan: Grid, alignment: Alignment) -> bool:
    """Decide whether a mask's voxels are paired with the scan's voxels of the same indices.

    Args:
        mask: The mask's grid.
        scan: The scan's grid.
        alignment: The requested alignment.

    Returns:
        True if the headers agree, or `alignment` overrides the mask's.
    """
    if mask.size != scan.size:
        return False
    if alignment == "index" or is_same_grid(mask, scan) or is_derived_from_qform(mask, scan):
        return True
    # A header that describes exactly the scan's voxels in another order is not wrong by accident.
    centre = (np.array(scan.size) - 1) / 2
    has_same_centre = np.allclose(apply_affine(compute_index_mapping(mask, scan), centre), centre, rtol=0, atol=0.25)
    return alignment == "auto" and not (has_same_centre and do_voxels_coincide(mask, scan))


def count_foreground(mask: sitk.Image) -> int:
    """Return the number of non-zero voxels in `mask`."""
    return int(np.count_nonzero(sitk.GetArrayViewFromImage(mask)))


def _require_comparable_positions(source: Grid, target: Grid, path: Path) -> None:
    if source.dimension != target.dimension:
        raise InputError(f"{path}: is {source.dimension}D, but its scan is {target.dimension}D")
    has_blank_header = any(set(grid.spacing) == {1} and not any(grid.origin) for grid in (source, target))
    if source.size == target.size and has_blank_header:
        raise InputError(
            f"{path}: has its scan's size but another position, and one of the two has a blank header "
            "(origin 0, spacing 1), as if saved from a bare array. Save both with the same header"
        )


def _require_unambiguous_transforms(mask: Grid, scan: Grid, path: Path) -> None:
    """The tool that made the mask may have used either transform. A sheared sform has no equal qform, so it wins."""
    for name, grid in [("mask", mask), ("image", scan)]:
        if grid.conflicting_qform is None or grid.is_sheared:
            continue
        qform_grid = Grid(grid.size, grid.conflicting_qform)
        if not is_same_grid(grid, qform_grid, tolerance=_QUATERNION_ERROR * max(grid.size)):
            raise InputError(
                f"{path}: is on another grid than its image, and the {name}'s sform and qform disagree "
                f"({describe_difference(grid, qform_grid)}). Set both to the correct "
                "transform, or pass `--align index` if the voxels match by index"
            )


def _count_foreground_inside(mask: sitk.Image, target: Grid) -> int:
    """The number of foreground voxels that overlap the target's field of view."""
    mapping = compute_index_mapping(mask, target)
    half_extent = np.array(target.size) / 2 + np.abs(mapping[:-1, :-1]).sum(axis=1) / 2
    half_extent -= GRID_TOLERANCE_VOXELS * np.abs(mapping[:-1, :-1]).max(axis=1)  # touching is not overlapping
    count = 0
    for z, plane in enumerate(sitk.GetArrayViewFromImage(mask)):  # plane by plane, to bound the index arrays
        y, x = np.nonzero(plane)
        indices = apply_affine(mapping, np.column_stack([x, y, np.full_like(x, z)]))
        count += int((np.abs(indices - (np.array(target.size) - 1) / 2) < half_extent).all(axis=1).sum())
    return count


def _restore_lost_components(mask: sitk.Image, aligned: sitk.Image) -> sitk.Image:
    """Give each component that fell between the target's voxel centres the voxels nearest to its own."""
    labels = sitk.GetArrayFromImage(mask)
    components, component_count = cc3d.connected_components(labels, out_dtype=np.uint32, return_N=True)
    sampled = sitk.GetArrayFromImage(resample_labels(make_image_like(components, mask), aligned))
    is_lost = np.ones(component_count + 1, bool)
    is_lost[0] = is_lost[sampled[sampled != 0]] = False
    source_indices = np.nonzero(is_lost[components])
    indices = apply_affine(compute_index_mapping(mask, aligned), np.column_stack(source_indices[::-1]))
    indices = np.rint(indices).astype(int).clip(0, np.array(aligned.GetSize()) - 1)
    restored = sitk.GetArrayFromImage(aligned)
    restored[tuple(indices.T[::-1])] = labels[source_indices]
    return make_image_like(restored, aligned)
