"""Searches for the criteria of an operating point, and estimates their scores by cross-validation.

Each case is reduced once to a table of counts, with one row per candidate. Choosing on any subset of the cases is then
a sum of their tables.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from nnunetv2_mamba.evaluation.components import Lesions, Overlaps, find_overlaps, match_lesions
from nnunetv2_mamba.evaluation.operating_point import LesionCriteria
from nnunetv2_mamba.evaluation.probabilities import (
    LesionCandidates,
    check_label_names,
    compute_label_map,
    has_regions,
    select_by_volume,
)
from nnunetv2_mamba.evaluation.settings import Objective
from nnunetv2_mamba.evaluation.statistics import Estimate, estimate_mean, estimate_ratio
from nnunetv2_mamba.evaluation.volumes import Box, Volume, compute_bounding_box
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.parallel import map_cases

# Fixed, so that no case influences the candidates. Ties go to the earlier entry, which is nearer to nnU-Net's own.
THRESHOLDS = (0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8, 0.1, 0.9, 0.05, 0.95, 0.02, 0.98, 0.99)
MIN_VOLUMES_MM3 = (0, *(digit * 10**exponent for exponent in range(4) for digit in (1, 1.5, 2, 3, 5, 7)))

Criteria = dict[str, LesionCriteria]  # by label


class Counts(NamedTuple):
    """The columns of a table. Each field is a number, or an array with one value per case or candidate."""

    detected: np.ndarray
    false_positives: np.ndarray
    reference_lesions: np.ndarray
    shared_voxels: np.ndarray
    total_voxels: np.ndarray  # of both masks


class Case(Protocol):
    """A held-out case, whose arrays need not stay in memory."""

    @property
    def fold(self) -> int:
        """The fold that predicted it."""

    @property
    def patient(self) -> str | None:
        """Cases of one patient are never separated. None is a patient with no other case."""

    def load(self) -> "ArrayCase":
        """Read its arrays."""


class ArrayCase(NamedTuple):
    """A case in memory.

    Attributes:
        probabilities: Shape (channels, z, y, x), in float16 or float32.
        reference: The reference label map, of shape (z, y, x).
        voxel_mm3: The volume of one voxel.
        fold: See `Case`.
        patient: See `Case`.
    """

    probabilities: np.ndarray
    reference: np.ndarray
    voxel_mm3: float
    fold: int = 0
    patient: str | None = None

    def load(self) -> "ArrayCase":
        """Return this case."""
        return self


class Scores(NamedTuple):
    """One label's scores, with intervals over cases. F1, recall and precision are pooled over lesions."""

    lesion_f1: Estimate
    lesion_recall: Estimate
    lesion_precision: Estimate
    false_positives: Estimate  # per scan
    case_lesion_f1: Estimate  # the mean over cases, which is `evaluate`'s headline
    dice: Estimate


@dataclass(frozen=True)
class Calibration:
    """The result of a search.

    Attributes:
        criteria: The criteria that all cases choose.
        held_out_criteria: For each case, the criteria that the cases outside its fold choose, or with a single fold
            the other patients.
        uncalibrated: The scores of nnU-Net's own masks, by label.
        calibrated: The scores with `held_out_criteria`, by label.
        notes: How the scores were held out, and any caveats.
    """

    criteria: Criteria
    held_out_criteria: list[Criteria]
    uncalibrated: dict[str, Scores]
    calibrated: dict[str, Scores]
    notes: list[str] = field(default_factory=list)


def search_operating_point(
    cases: Sequence[Case],
    dataset: DatasetJson,
    organs: Sequence[str] = (),
    objective: Objective | None = None,
    *,
    workers: int | None = 1,
) -> Calibration:
    """Choose each lesion label's threshold, minimum volume and organ.

    Args:
        cases: Out-of-fold predictions of at least two patients.
        dataset: The model's dataset.json.
        organs: The labels that a lesion may be required to touch. All other labels are lesions.
        objective: What to optimise. By default, lesion F1 at an IoU above 0.5.
        workers: The number of processes, or None for one per core.

    Returns:
        The criteria, and their scores on cases that did not choose them.

    Raises:
        InputError: If there is no lesion label or only one patient, or no candidate meets the false-positive rate.

    Example:
        >>> cases = [ArrayCase(probabilities, reference, 1.0) for probabilities, reference in pairs]
        >>> search_operating_point(cases, dataset).calibrated["lesion"].lesion_f1.mean
    """
    objective, targets = objective or Objective(), list_organ_options(dataset, organs)
    groups, note = group_cases([case.fold for case in cases], [case.patient for case in cases])
    jobs = [(case, dataset, targets, objective.iou_threshold) for case in cases]
    default_counts, tables = zip(*map_cases(_tabulate_case, jobs, workers, "Searching"), strict=True)

    criteria: Criteria = {}
    held_out_criteria: list[Criteria] = [{} for _ in cases]
    held_out_counts: list[dict[str, np.ndarray]] = [{} for _ in cases]
    notes = [note]
    for name, options in targets.items():
        candidates = [
            LesionCriteria(organ=organ, min_volume_mm3=volume, threshold=threshold)
            for organ, volume, threshold in itertools.product(options, MIN_VOLUMES_MM3, THRESHOLDS)
        ]
        table = np.stack([by_label[name] for by_label in tables])  # (cases, candidates, columns)
        total = table.sum(axis=0)
        best = _choose_candidate(total / len(cases), objective)
        criteria[name] = candidates[best]
        _check_false_positives(name, Counts(*total[best] / len(cases)), objective)
        if not Counts(*total[best]).detected:
            notes.append(f"No candidate detects a lesion of {name}, so its criteria are not meaningful.")
        for indices in groups:
            row = _choose_candidate((total - table[indices].sum(axis=0)) / (len(cases) - len(indices)), objective)
            for index in indices:
                held_out_criteria[index][name], held_out_counts[index][name] = candidates[row], table[index, row]

    if has_regions(dataset):  # regions overwrite each other in a label map, which a table of one region cannot show
        recounts = [(*pair, dataset, objective.iou_threshold) for pair in zip(cases, held_out_criteria, strict=True)]
        held_out_counts = map_cases(_count_with_criteria, recounts, workers, "Scoring")
    uncalibrated, calibrated = (
        {name: _estimate_scores(np.stack([by_label[name] for by_label in counts])) for name in targets}
        for counts in (default_counts, held_out_counts)
    )
    return Calibration(criteria, held_out_criteria, uncalibrated, calibrated, notes)


def list_organ_options(dataset: DatasetJson, organs: Sequence[str]) -> dict[str, list[str | None]]:
    """List what each lesion label may be required to touch.

    Args:
        dataset: The model's dataset.json.
        organs: The labels that are not lesions.

    Returns:
        For each other label: None, then each organ that is not contained in it.
    """
    check_label_names(organs, dataset)
    regions = dataset.regions
    if regions.keys() <= set(organs):
        raise InputError(f"there is no lesion label to calibrate: {', '.join(regions)} count as organs; see --organs")
    return {
        name: [None, *(organ for organ in organs if set(regions[organ]) - set(values))]
        for name, values in regions.items()
        if name not in organs
    }


def group_cases(folds: Sequence[int], patients: Sequence[str | None]) -> tuple[list[list[int]], str]:
    """Partition cases into the groups that are held out in turn: the folds, or the patients of a single fold.

    Args:
        folds: Each case's fold.
        patients: Each case's patient, or None if it has no other case.

    Returns:
        The case indices of each group, and a sentence that describes the partition.
    """
    has_folds = len(set(folds)) > 1
    groups: dict[object, list[int]] = {}
    for index, (fold, patient) in enumerate(zip(folds, patients, strict=True)):
        groups.setdefault(fold if has_folds else patient or index, []).append(index)
    if len(groups) < 2:
        raise InputError(
            "calibration needs the predictions of at least 2 patients, so that one that did not choose the operating "
            "point can score it; add a fold"
        )
    if has_folds:
        note = f"Each of the {len(groups)} folds is scored with the operating point that the other folds choose."
    else:
        note = (
            f"There is only one fold, so its cases are split: each of its {len(groups)} patients is scored with the "
            "operating point that the others choose."
        )
    return list(groups.values()), note


def _choose_candidate(mean_counts: np.ndarray, objective: Objective) -> int:
    """The best row of a table of shape (candidates, columns), whose counts are per scan."""
    detected, false_positives, reference_lesions, _, _ = Counts(*mean_counts.T)
    if objective.max_false_positives is None:
        return int(np.argmax(2 * detected / np.maximum(detected + false_positives + reference_lesions, 1e-9)))
    excess = np.maximum(false_positives - objective.max_false_positives, 0)
    return int(np.lexsort([false_positives, -detected, excess])[0])  # the last key is the primary one


def _check_false_positives(name: str, mean_counts: Counts, objective: Objective) -> None:
    if objective.max_false_positives is not None and mean_counts.false_positives > objective.max_false_positives:
        raise InputError(
            f"no operating point gives {name} at most {objective.max_false_positives:g} false positives per scan; "
            f"the lowest rate is {mean_counts.false_positives:.3g}"
        )


def _estimate_scores(counts: np.ndarray) -> Scores:
    """Aggregate counts of shape (cases, columns)."""
    detected, false_positives, reference, shared_voxels, total_voxels = Counts(*counts.T)
    predicted = detected + false_positives

    def estimate_case_mean(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
        return estimate_mean(numerators[denominators > 0] / denominators[denominators > 0])

    return Scores(
        lesion_f1=estimate_ratio(list(zip(2 * detected, predicted + reference, strict=True))),
        lesion_recall=estimate_ratio(list(zip(detected, reference, strict=True))),
        lesion_precision=estimate_ratio(list(zip(detected, predicted, strict=True))),
        false_positives=estimate_mean(false_positives),
        case_lesion_f1=estimate_case_mean(2 * detected, predicted + reference),
        dice=estimate_case_mean(2 * shared_voxels, total_voxels),
    )


class _Reference:
    """One label's reference lesions within a box that contains them all."""

    def __init__(self, labels: Volume, dataset: DatasetJson, name: str, box: Box, iou_threshold: float) -> None:
        self.lesions, self.iou_threshold = Lesions(labels.extract_mask(dataset.regions[name], box)), iou_threshold
        ignore_label = dataset.ignore_label
        self.is_annotated = labels.array[box] != ignore_label if ignore_label in labels.extents else None

    def count_matches(self, predicted: Lesions, is_kept: np.ndarray) -> np.ndarray:
        """Score subsets of the predicted lesions as `evaluate` would: (subsets, lesions) gives (subsets, columns)."""
        if self.is_annotated is not None:  # removing the ignored voxels can split or delete a component
            parts = Lesions(Volume.from_array(predicted.mask.array & self.is_annotated, predicted.mask.name))
            parents = np.zeros(parts.count, np.intp)
            parents[parts.run_lesions] = predicted.get_lesion_indices(parts.run_starts)
            predicted, is_kept = parts, is_kept[:, parents]
        overlaps = find_overlaps(self.lesions, predicted)
        pairs = Overlaps(*(column[overlaps.ious > self.iou_threshold] for column in overlaps))
        # Removing a lesion can free its reference for another, so each distinct subset of the pairs is matched anew.
        subsets, rows = np.unique(is_kept[:, pairs.predicted_indices], axis=0, return_inverse=True)
        match_counts = [len(match_lesions(Overlaps(*(column[each] for column in pairs))).ious) for each in subsets]
        detected = np.array(match_counts)[rows]
        counts = Counts(
            detected=detected,
            false_positives=is_kept.sum(axis=1) - detected,
            reference_lesions=np.full(len(is_kept), self.lesions.count),
            shared_voxels=is_kept[:, overlaps.predicted_indices] @ overlaps.voxel_counts,
            total_voxels=is_kept @ predicted.voxel_counts + self.lesions.voxel_counts.sum(),
        )
        return np.column_stack(counts)


def _tabulate_case(
    case: Case, dataset: DatasetJson, targets: Mapping[str, list[str | None]], iou_threshold: float
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """By label: the counts of nnU-Net's own mask, and a table of shape (organs * volumes * thresholds, columns)."""
    arrays = case.load()
    default_labels = compute_label_map(arrays.probabilities, dataset, arrays.voxel_mm3)
    if arrays.reference.shape != default_labels.shape:
        raise InputError(f"a reference has the shape {arrays.reference.shape}, its prediction {default_labels.shape}")
    labels, tables = Volume.from_array(arrays.reference, "reference"), {}
    for name, organs in targets.items():
        reference_box = compute_bounding_box(dataset.regions[name], labels)
        candidates = LesionCandidates(
            arrays.probabilities, dataset, name, targets, min(THRESHOLDS), default_labels, reference_box
        )
        candidates.scores = np.ascontiguousarray(candidates.scores)  # every threshold reads it
        reference = _Reference(labels, dataset, name, candidates.box, iou_threshold)
        contacts = [candidates.find_organ_contact(organ)[0] for organ in organs if organ]
        columns = []
        for threshold in THRESHOLDS:
            lesions = candidates.find_lesions(threshold)
            touches = np.array([np.ones(lesions.count, bool), *(lesions.compute_means(each) > 0 for each in contacts)])
            is_large = select_by_volume(lesions.voxel_counts * arrays.voxel_mm3, np.array(MIN_VOLUMES_MM3)[:, None])
            columns.append(reference.count_matches(lesions, np.concatenate(touches[:, None] & is_large)))
        tables[name] = np.concatenate(np.stack(columns, axis=1))
    return _count_label_map(default_labels, labels, dataset, list(targets), iou_threshold), tables


def _count_with_criteria(
    case: Case, criteria: Criteria, dataset: DatasetJson, iou_threshold: float
) -> dict[str, np.ndarray]:
    arrays = case.load()
    predicted = compute_label_map(arrays.probabilities, dataset, arrays.voxel_mm3, criteria)
    return _count_label_map(predicted, Volume.from_array(arrays.reference), dataset, list(criteria), iou_threshold)


def _count_label_map(
    predicted_labels: np.ndarray, labels: Volume, dataset: DatasetJson, names: Sequence[str], iou_threshold: float
) -> dict[str, np.ndarray]:
    prediction, counts = Volume.from_array(predicted_labels, "prediction"), {}
    for name in names:
        box = compute_bounding_box(dataset.regions[name], labels, prediction)
        lesions = Lesions(prediction.extract_mask(dataset.regions[name], box))
        reference = _Reference(labels, dataset, name, box, iou_threshold)
        [counts[name]] = reference.count_matches(lesions, np.ones((1, lesions.count), bool))
    return counts
