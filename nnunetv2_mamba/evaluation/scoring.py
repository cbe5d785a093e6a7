"""Reads and scores the cases of an evaluation. Worker processes import this module, so it loads no plotting library."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnunetv2_mamba.evaluation.cases import Case, EvaluationSet
from nnunetv2_mamba.evaluation.metrics import CaseScore, LesionScore, score_label
from nnunetv2_mamba.evaluation.probabilities import find_channels
from nnunetv2_mamba.evaluation.probability_files import ProbabilityReader, describe_read_errors
from nnunetv2_mamba.evaluation.regions import RegionSelection, check_values_exist
from nnunetv2_mamba.evaluation.settings import LesionRules
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.io.dataset_json import Regions
from nnunetv2_mamba.io.geometry import reorient_to_reference
from nnunetv2_mamba.io.images import read_labels
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.parallel import map_cases


class _CaseResult(NamedTuple):
    present_values: set[int]
    scores: dict[str, tuple[CaseScore, list[LesionScore]]]  # by label
    probabilities_error: str | None


class ScoredCases(NamedTuple):
    """The result of `score_cases`."""

    regions: Regions
    scores: list[CaseScore]  # one per case and region
    lesions: list[LesionScore]
    notes: list[str]  # empty unless some probabilities could not be read


def score_cases(
    evaluation_set: EvaluationSet,
    rules: LesionRules,
    surface_tolerance_mm: float,
    reader: ProbabilityReader | None,
    num_workers: int | None,
) -> ScoredCases:
    """Score every case, in parallel.

    Args:
        evaluation_set: The cases and their labels.
        rules: The detection threshold and size classes.
        surface_tolerance_mm: The tolerance of normalised surface Dice.
        reader: The reader of the predictions' probabilities, or None to compute no confidences.
        num_workers: The number of processes, or None for the default.

    Returns:
        The regions that were scored, one score per case and region, and one score per lesion.
    """
    selection, ignore_label, dataset = evaluation_set.selection, evaluation_set.ignore_label, evaluation_set.dataset
    jobs = [(case, selection, ignore_label, rules, surface_tolerance_mm, reader) for case in evaluation_set.cases]
    results = map_cases(_score_case, jobs, num_workers, "Scoring")
    present_values = set().union(*(result.present_values for result in results))
    regions = selection.resolve(present_values - {ignore_label})
    if not regions:
        raise InputError(f"{evaluation_set.reference_directory}: neither references nor predictions contain a label")
    # A region may include values that only another dataset has, as liver=1,2 does on references without tumours.
    known_values = present_values | (dataset.label_values if dataset else set())
    unknown_regions = {name: values for name, values in regions.items() if known_values.isdisjoint(values)}
    check_values_exist(unknown_regions, present_values, dataset)

    # Unnamed labels are known only now. A case that lacks one has two empty masks for it.
    empty_volume = Volume.from_array(np.zeros((1, 1, 1), np.uint8))
    empty_result = score_label(empty_volume, empty_volume, [1], rules)
    scores, lesions = [], []
    for case, result in zip(evaluation_set.cases, results, strict=True):
        for label in regions:
            score, rows = result.scores.get(label, empty_result)
            scores.append(replace(score, case=case.name, label=label, fold=case.fold, source=case.source))
            lesions += rows
    return ScoredCases(regions, scores, lesions, describe_read_errors([each.probabilities_error for each in results]))


def read_label_maps(case: Case) -> tuple[Volume, Volume]:
    """Read the label maps of a case.

    Args:
        case: Its files.

    Returns:
        The reference, and the prediction in the reference's axis order.
    """
    reference = read_labels(case.reference)
    prediction = reorient_to_reference(read_labels(case.prediction), reference, case.prediction, case.reference)
    return Volume.from_image(reference, str(case.reference)), Volume.from_image(prediction, str(case.prediction))


def _score_case(
    case: Case,
    selection: RegionSelection,
    ignore_label: int | None,
    rules: LesionRules,
    surface_tolerance_mm: float,
    reader: ProbabilityReader | None,
) -> _CaseResult:
    reference, prediction = read_label_maps(case)
    probabilities, error = reader.read_optional(case.prediction, prediction) if reader else (None, None)

    def select_channels(values: tuple[int, ...]) -> list[np.ndarray]:
        if reader is None or probabilities is None:
            return []
        return [probabilities[channel] for channel in find_channels(reader.dataset, values)]

    scores = {
        label: score_label(
            reference,
            prediction,
            values,
            rules,
            surface_tolerance_mm=surface_tolerance_mm,
            ignore_label=ignore_label,
            probabilities=select_channels(values),
            case=case.name,
            label=label,
        )
        for label, values in selection.get_regions(reference, prediction).items()
        if values != (ignore_label,)
    }
    return _CaseResult(reference.extents.keys() | prediction.extents.keys(), scores, error)
