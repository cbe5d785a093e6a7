"""The lesions of a mask: its 26-connected components. No operation passes over the voxels once per lesion."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import cc3d
import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.utils.errors import InputError

MAX_LESION_COUNT = 250_000
MIN_POINTS_FOR_HULL = 200  # below this, all pairwise distances cost less than a convex hull


class Lesions:
    """The components of a boolean volume, indexed from 0 in descending order of size."""

    def __init__(self, mask: Volume) -> None:
        self.mask = mask
        self.run_starts, self.run_lengths, _ = mask.encode_runs()
        components, self.count = cc3d.connected_components(mask.array, connectivity=26, return_N=True)
        if self.count > MAX_LESION_COUNT:
            raise InputError(f"{mask.name}: one label has {self.count:,} lesions; the limit is {MAX_LESION_COUNT:,}")
        run_components = components.flat[self.run_starts].astype(np.intp) - 1
        voxel_counts = np.bincount(run_components, self.run_lengths).astype(np.int64)
        order = np.argsort(-voxel_counts, kind="stable")
        self.run_lesions = np.argsort(order)[run_components]  # the lesion index of each run
        self.voxel_counts = voxel_counts[order]

    @property
    def volumes_cm3(self) -> np.ndarray:
        """Shape (lesions,)."""
        return self.voxel_counts * self.mask.voxel_cm3

    @cached_property
    def centres_mm(self) -> np.ndarray:
        """The centres of mass in LPS mm, of shape (lesions, 3)."""
        midpoints = self.mask.unravel_indices(self.run_starts) + np.outer((self.run_lengths - 1) / 2, [0, 0, 1])
        sums = np.column_stack([np.bincount(self.run_lesions, axis * self.run_lengths) for axis in midpoints.T])
        return self.mask.to_patient(sums / self.voxel_counts[:, None])

    def find_interior_points(self) -> np.ndarray:
        """Find a central voxel of each lesion. The centre of mass of a curved or hollow one lies outside it.

        Returns:
            Of the runs' middle voxels, the one nearest to the centre of mass: LPS mm of shape (lesions, 3).
        """
        points = self.mask.to_patient(self.mask.unravel_indices(self.run_starts + self.run_lengths // 2))
        distances = np.linalg.norm(points - self.centres_mm[self.run_lesions], axis=1)
        min_distances = np.full(self.count, np.inf)
        np.minimum.at(min_distances, self.run_lesions, distances)
        nearest_runs = np.flatnonzero(distances == min_distances[self.run_lesions])
        return points[nearest_runs[np.unique(self.run_lesions[nearest_runs], return_index=True)[1]]]

    def compute_diameters_mm(self) -> np.ndarray:
        """Compute each lesion's longest chord within one slice, between the midpoints of its voxels' outer edges.

        Returns:
            Shape (lesions,).
        """
        first = self.mask.unravel_indices(self.run_starts)
        last = self.mask.unravel_indices(self.run_starts + self.run_lengths - 1)
        dy, dx = np.array([0, 0.5, 0]), np.array([0, 0, 0.5])
        outline = np.stack([first - dx, first - dy, first + dy, last + dx, last - dy, last + dy], 1)
        # R of a QR factorisation preserves the lengths of in-slice vectors, also under shear: (runs, 6, 2) in mm.
        outline = outline[..., 1:] @ np.linalg.qr(self.mask.steps[1:].T)[1].T
        sections = self.run_lesions * len(self.mask.array) + first[:, 0]  # one key per lesion and slice
        order = np.argsort(sections, kind="stable")
        diameters = np.zeros(self.count)
        for runs in np.split(order, np.unique(sections[order], return_index=True)[1])[1:]:
            points = outline[runs].reshape(-1, 2)
            if len(points) > MIN_POINTS_FOR_HULL:
                points = points[ConvexHull(points).vertices]
            lesion = self.run_lesions[runs[0]]
            diameters[lesion] = max(diameters[lesion], pdist(points).max())
        return diameters

    def compute_means(self, array: np.ndarray) -> np.ndarray:
        """Average an array of the mask's shape over each lesion. The result has shape (lesions,)."""
        voxel_lesions = np.repeat(self.run_lesions, self.run_lengths)
        return np.bincount(voxel_lesions, array[self.mask.array], self.count) / self.voxel_counts

    def compute_confidences(self, channels: Iterable[np.ndarray]) -> np.ndarray:
        """Compute each lesion's mean probability, given the channels whose sum is the probability of its region."""
        return np.sum([self.compute_means(channel) for channel in channels], axis=0).clip(max=1)

    def select(self, is_selected: np.ndarray) -> np.ndarray:
        """Build the mask of some lesions, given one boolean per lesion."""
        mask = np.zeros_like(self.mask.array)
        mask[self.mask.array] = np.repeat(is_selected[self.run_lesions], self.run_lengths)
        return mask

    def get_lesion_indices(self, flat_indices: np.ndarray) -> np.ndarray:
        """Get the lesion index at each of some flat voxel indices, which must lie in the mask."""
        return self.run_lesions[np.searchsorted(self.run_starts, flat_indices, side="right") - 1]


class Overlaps(NamedTuple):
    """Every pair of a reference and a predicted lesion that intersect, in descending order of IoU."""

    reference_indices: np.ndarray
    predicted_indices: np.ndarray
    voxel_counts: np.ndarray
    ious: np.ndarray


def find_overlaps(reference: Lesions, predicted: Lesions) -> Overlaps:
    """Intersect two sets of lesions.

    Args:
        reference: The reference lesions.
        predicted: The predicted lesions, on the same grid.

    Returns:
        The intersecting pairs.
    """
    mask = reference.mask
    starts, lengths, _ = Volume(mask.array & predicted.mask.array, mask.steps, mask.origin, mask.name).encode_runs()
    keys = reference.get_lesion_indices(starts) * predicted.count + predicted.get_lesion_indices(starts)
    pairs, run_pairs = np.unique(keys, return_inverse=True)
    reference_indices, predicted_indices = np.divmod(pairs, predicted.count)
    counts = np.bincount(run_pairs, lengths)
    ious = counts / (reference.voxel_counts[reference_indices] + predicted.voxel_counts[predicted_indices] - counts)
    order = np.argsort(-ious, kind="stable")
    return Overlaps(reference_indices[order], predicted_indices[order], counts[order], ious[order])


def match_lesions(overlaps: Overlaps) -> Overlaps:
    """Match lesions one to one, greedily from the highest IoU.

    A pair is only ever displaced by one with a higher IoU, so the matching at any threshold is the part of this one
    that exceeds the threshold.

    Args:
        overlaps: All intersecting pairs.

    Returns:
        The matched pairs.
    """
    rows: list[int] = []
    matched_references: set[int] = set()
    matched_predictions: set[int] = set()
    pairs = zip(overlaps.reference_indices.tolist(), overlaps.predicted_indices.tolist(), strict=True)
    for row, (reference, predicted) in enumerate(pairs):
        if reference not in matched_references and predicted not in matched_predictions:
            rows.append(row)
            matched_references.add(reference)
            matched_predictions.add(predicted)
    return Overlaps(*(column[rows] for column in overlaps))
