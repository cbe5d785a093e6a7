"""The scores of one label in one case."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nnunetv2_mamba.evaluation.components import Lesions, Overlaps, find_overlaps, match_lesions
from nnunetv2_mamba.evaluation.settings import SURFACE_TOLERANCE_MM, LesionRules
from nnunetv2_mamba.evaluation.surface import SurfaceScores, score_surfaces
from nnunetv2_mamba.evaluation.volumes import Volume, compute_bounding_box

# Detection is always reported at these IoU thresholds, beside the user's. The values are `CaseScore` fields.
DETECTION_FIELDS = {0.0: "detected_any_overlap", 0.1: "detected_iou_0_1", 0.5: "detected_iou_0_5"}

EMPTY_MASK_RULE = (
    "If only one of the two masks is empty, the case gets the worst scores: 0, and the image's diagonal as an HD95 "
    "penalty. If both are empty there is nothing to score, and the case counts only towards false positives per "
    "scan. Recall is blank whenever the reference is empty."
)


@dataclass(frozen=True)
class SizeCount:
    """The reference lesions of one size class in one case."""

    lesions: int
    detected: int
    dice_sum: float
    detected_by_threshold: tuple[int, ...] = ()  # in the order of `DETECTION_FIELDS`


@dataclass(frozen=True)
class CaseScore:
    """A row of cases.csv. None is a score that `EMPTY_MASK_RULE` leaves blank, or that a stored summary lacks."""

    case: str
    label: str
    dice: float | None
    iou: float | None
    precision: float | None
    recall: float | None
    hd95_mm: float | None
    lesion_precision: float | None
    lesion_recall: float | None
    lesion_f1: float | None
    reference_lesions: int
    detected_lesions: int
    false_positives: int
    reference_voxels: int
    reference_cm3: float
    predicted_cm3: float
    by_size: list[SizeCount]
    fold: int | None = None
    source: str | None = None
    nsd: float | None = None
    detected_any_overlap: int | None = None
    detected_iou_0_1: int | None = None
    detected_iou_0_5: int | None = None
    is_organ: bool | None = None

    @property
    def hd95_is_penalty(self) -> bool:
        """Whether exactly one mask is empty, so that `hd95_mm` is the image's diagonal and not a measurement."""
        return (self.reference_voxels == 0) != (self.predicted_cm3 == 0)


class LesionScore(NamedTuple):
    """A row of lesions.csv: a reference lesion, or a predicted one without a match."""

    case: str
    label: str
    lesion: int
    status: str  # detected, missed or false_positive
    size: str
    volume_cm3: float
    dice: float
    iou: float
    covered: float
    centre_left_mm: float
    centre_posterior_mm: float
    centre_superior_mm: float
    interior_point_mm: tuple[float, ...]  # where its overlay is centred; not a CSV column
    confidence: float | None = None  # of the predicted lesion; None for a missed one, or without probabilities


def score_label(
    reference: Volume,
    prediction: Volume,
    values: Collection[int],
    rules: LesionRules,
    *,
    surface_tolerance_mm: float = SURFACE_TOLERANCE_MM,
    ignore_label: int | None = None,
    probabilities: Sequence[np.ndarray] = (),
    case: str = "",
    label: str = "",
) -> tuple[CaseScore, list[LesionScore]]:
    """Score one region of a prediction.

    Args:
        reference: The reference label map.
        prediction: The predicted label map, on the same grid.
        values: The labels that form the region.
        rules: The detection threshold and size classes.
        surface_tolerance_mm: The tolerance of normalised surface Dice.
        ignore_label: The reference value of voxels that are removed from both masks.
        probabilities: The channels whose sum is the region's probability, on the same grid. They give confidences.
        case: The case's name, which is copied to the results.
        label: The region's name, likewise.

    Returns:
        The case's score, and a score for each reference lesion and then each false positive.
    """
    box = compute_bounding_box(values, reference, prediction)
    reference_mask, predicted_mask = reference.extract_mask(values, box), prediction.extract_mask(values, box)
    if ignore_label in reference.extents:
        predicted_mask.array[reference.array[box] == ignore_label] = False
    true, predicted = Lesions(reference_mask), Lesions(predicted_mask)
    overlaps = find_overlaps(true, predicted)
    matches = match_lesions(overlaps)
    detections = Overlaps(*(column[matches.ious > rules.iou_threshold] for column in matches))
    confidences = predicted.compute_confidences([channel[box] for channel in probabilities]) if probabilities else None
    lesions = _score_lesions(true, predicted, overlaps, detections, confidences, rules, case, label)
    matched_ious = np.zeros(true.count)
    matched_ious[matches.reference_indices] = matches.ious

    if true.count and predicted.count:
        surface = score_surfaces(reference_mask, predicted_mask, reference.array.shape, surface_tolerance_mm)
    else:  # exceeds the distance between any two voxels, so an empty prediction never scores better
        surface = SurfaceScores(hd95_mm=reference.diagonal_mm, nsd=0.0)
    true_voxels, predicted_voxels = int(true.voxel_counts.sum()), int(predicted.voxel_counts.sum())
    intersection, detected = int(overlaps.voxel_counts.sum()), len(detections.ious)
    is_scored = bool(true.count or predicted.count)

    def divide(numerator: int, denominator: int) -> float | None:
        return numerator / max(denominator, 1) if is_scored else None

    any_overlap, above_0_1, above_0_5 = _count_detections(matched_ious)
    return CaseScore(
        case=case,
        label=label,
        dice=divide(2 * intersection, true_voxels + predicted_voxels),
        iou=divide(intersection, true_voxels + predicted_voxels - intersection),
        precision=divide(intersection, predicted_voxels),
        recall=intersection / true_voxels if true.count else None,
        hd95_mm=surface.hd95_mm if is_scored else None,
        lesion_precision=divide(detected, predicted.count),
        lesion_recall=detected / true.count if true.count else None,
        lesion_f1=divide(2 * detected, true.count + predicted.count),
        reference_lesions=true.count,
        detected_lesions=detected,
        false_positives=predicted.count - detected,
        reference_voxels=true_voxels,
        reference_cm3=true_voxels * reference.voxel_cm3,
        predicted_cm3=predicted_voxels * reference.voxel_cm3,
        by_size=[_count_size_class(lesions[: true.count], matched_ious, name) for name in rules.size_names],
        nsd=surface.nsd if is_scored else None,
        detected_any_overlap=any_overlap,
        detected_iou_0_1=above_0_1,
        detected_iou_0_5=above_0_5,
    ), lesions


def _count_detections(matched_ious: np.ndarray) -> tuple[int, ...]:
    return tuple(int(np.count_nonzero(matched_ious > threshold)) for threshold in DETECTION_FIELDS)


def _count_size_class(reference_lesions: list[LesionScore], matched_ious: np.ndarray, size_name: str) -> SizeCount:
    indices = [index for index, lesion in enumerate(reference_lesions) if lesion.size == size_name]
    lesions = [reference_lesions[index] for index in indices]
    return SizeCount(
        lesions=len(lesions),
        detected=sum(lesion.status == "detected" for lesion in lesions),
        dice_sum=sum(lesion.dice for lesion in lesions),
        detected_by_threshold=_count_detections(matched_ious[indices]),
    )


def _score_lesions(
    true: Lesions,
    predicted: Lesions,
    overlaps: Overlaps,
    detections: Overlaps,
    confidences: np.ndarray | None,
    rules: LesionRules,
    case: str,
    label: str,
) -> list[LesionScore]:
    """The reference lesions, then the false positives. Each is scored against its match, or else its best overlap."""
    rows: list[LesionScore] = []
    size_names = rules.size_names
    predicted_confidences = {} if confidences is None else dict(enumerate(confidences.tolist()))
    matches = zip(detections.reference_indices.tolist(), detections.predicted_indices.tolist(), strict=True)
    reference_confidences = {index: predicted_confidences.get(match) for index, match in matches}
    for lesions, overlap_indices, detected_indices, detected_status, undetected_status in [
        (true, overlaps.reference_indices, detections.reference_indices, "detected", "missed"),
        (predicted, overlaps.predicted_indices, detections.predicted_indices, None, "false_positive"),
    ]:
        ious = np.zeros(lesions.count)
        np.maximum.at(ious, overlap_indices, overlaps.ious)
        ious[detected_indices] = detections.ious
        covered = np.bincount(overlap_indices, overlaps.voxel_counts, lesions.count) / lesions.voxel_counts
        table = np.column_stack([lesions.volumes_cm3, 2 * ious / (1 + ious), ious, covered, lesions.centres_mm])
        detected, points = set(detected_indices.tolist()), lesions.find_interior_points().tolist()
        for index, numbers in enumerate(table.tolist()):
            if status := detected_status if index in detected else undetected_status:
                size = size_names[rules.get_size_class(numbers[0])]
                confidence = (reference_confidences if lesions is true else predicted_confidences).get(index)
                row = [case, label, len(rows) + 1, status, size, *numbers, (*points[index],), confidence]
                rows.append(LesionScore._make(row))
    return rows
