"""Surface distances: HD95 (Prompt-Mamba-AF, Eq. 2) and normalised surface Dice."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from nnunetv2_mamba.evaluation.volumes import Volume

QUANTILE = 0.95
CELL_SIZES = (16, 4, 2)  # in voxels
TOLERANCE_MARGIN = 1 + 1e-5  # headers store float32, so a distance of exactly the tolerance can exceed it slightly


class SurfaceScores(NamedTuple):
    """The surface metrics of a pair of masks."""

    hd95_mm: float
    nsd: float


def score_surfaces(
    reference: Volume, prediction: Volume, image_shape: Sequence[int], tolerance_mm: float
) -> SurfaceScores:
    """Compare the surfaces of two masks, by the distances between the centres of their surface voxels.

    Args:
        reference: A non-empty boolean volume.
        prediction: Another, cropped to the same box.
        image_shape: The shape before cropping. An axis of size 1 has no surface, so one slice gives its outline.
        tolerance_mm: The largest distance that normalised surface Dice accepts.

    Returns:
        The larger of the two directed 95th percentiles, and the fraction of both surfaces within the tolerance.
    """
    axes = [axis for axis, size in enumerate(image_shape) if size > 1] or [0]
    first, second = _find_surface(reference.array, axes), _find_surface(prediction.array, axes)
    tolerance = tolerance_mm * TOLERANCE_MARGIN
    distances = [_bound_distances(*pair, reference, tolerance) for pair in [(first, second), (second, first)]]
    return SurfaceScores(
        hd95_mm=max(float(np.quantile(directed, QUANTILE)) for directed in distances),
        nsd=float(np.mean(np.concatenate(distances) <= tolerance)),
    )


def _find_surface(mask: np.ndarray, axes: list[int]) -> np.ndarray:
    """The flat indices of the voxels with a face on the background or on the image border."""
    interior = mask.copy()
    for axis in axes:
        interior_view, mask_view = interior.swapaxes(0, axis), mask.swapaxes(0, axis)
        interior_view[1:] &= mask_view[:-1]
        interior_view[:-1] &= mask_view[1:]
        interior_view[0] = interior_view[-1] = False
    return np.flatnonzero(np.not_equal(mask, interior, out=interior))


def _bound_distances(sources: np.ndarray, targets: np.ndarray, grid: Volume, tolerance: float) -> np.ndarray:
    """Upper bounds on the distances from `sources` to `targets`, tight enough that both metrics are exact.

    By the triangle inequality, two points' distances to a surface differ by at most the distance between the points.
    One query per cell therefore bounds all points in the cell. A point whose bounds contain neither the percentile
    nor the tolerance needs no query of its own, because any value between them gives the same metrics.
    """
    is_shared = targets[np.searchsorted(targets, sources).clip(max=len(targets) - 1)] == sources
    lower, upper = np.zeros(len(sources)), np.where(is_shared, 0, np.inf)
    pending = np.flatnonzero(~is_shared)
    if not len(pending):
        return upper
    rank = QUANTILE * (len(sources) - 1)
    floor_rank, ceil_rank = math.floor(rank), math.ceil(rank)
    tree = KDTree(grid.unravel_indices(targets) @ grid.steps, leafsize=32, balanced_tree=False)
    indices = grid.unravel_indices(sources)
    points = indices @ grid.steps
    for cell_size in CELL_SIZES:
        cells = np.ravel_multi_index((indices[pending] // cell_size).T, grid.array.shape)
        _, first_in_cell, point_cells = np.unique(cells, return_index=True, return_inverse=True)
        probes = points[pending[first_in_cell]]
        probe_distances, nearest_targets = (result[point_cells] for result in tree.query(probes))
        offsets = np.linalg.norm(points[pending] - probes[point_cells], axis=1)
        lower[pending] = np.maximum(lower[pending], probe_distances - offsets)
        # The distance to the probe's nearest target is a tighter bound than probe_distances + offsets.
        upper[pending] = np.minimum(
            upper[pending], np.linalg.norm(points[pending] - tree.data[nearest_targets], axis=1)
        )
        lower[pending] = np.minimum(lower[pending], upper[pending])  # rounding must not invert the bounds
        percentile_low = np.partition(lower, floor_rank)[floor_rank]
        percentile_high = np.partition(upper, ceil_rank)[ceil_rank]
        affects_percentile = (upper[pending] >= percentile_low) & (lower[pending] <= percentile_high)
        affects_nsd = (upper[pending] > tolerance) & (lower[pending] <= tolerance)
        pending = pending[(offsets > 0) & (affects_percentile | affects_nsd)]
    upper[pending] = tree.query(points[pending])[0]
    return upper
