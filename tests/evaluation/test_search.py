"""The search's tables, against applying each candidate and scoring the resulting mask with `score_label`."""

import itertools

import numpy as np
import pytest

from nnunetv2_mamba.evaluation import search
from nnunetv2_mamba.evaluation.operating_point import LesionCriteria
from nnunetv2_mamba.evaluation.probabilities import compute_label_map
from nnunetv2_mamba.evaluation.search import ArrayCase, search_operating_point
from nnunetv2_mamba.evaluation.settings import LesionRules, Objective
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import CUBE, FAR_CUBE, LABELS, make_box_mask, score_arrays
from tests.evaluation.test_probabilities import LABEL_DATASET, REGION_DATASET, make_probabilities

BINARY_DATASET = DatasetJson(labels=LABELS)
NESTED_DATASET = DatasetJson(labels={"background": 0, "tumour": [1, 2], "core": 2}, regions_class_order=[1, 2])
THRESHOLDS, MIN_VOLUMES_MM3 = (0.5, 0.2, 0.8), (0, 5, 20)


def make_noisy_case(seed, dataset, fold):
    probabilities = make_probabilities(seed, dataset, shape=(10, 20, 24))
    noise = make_probabilities(seed + 100, dataset, shape=(10, 20, 24))
    reference = compute_label_map(0.6 * probabilities + 0.4 * noise, dataset, 1.0)
    if dataset.ignore_label:
        reference[:, 9] = dataset.ignore_label
    return ArrayCase(probabilities.astype(np.float16), reference, 1.5, fold)


def make_cube_case(lesion_probability, artefact_probability, fold=0, patient=None):
    foreground = lesion_probability * make_box_mask(CUBE) + artefact_probability * make_box_mask(np.s_[8:, 8:12, 8:12])
    return ArrayCase(np.stack([1 - foreground, foreground]), make_box_mask(CUBE), 1.0, fold, patient)


def score_criteria(case, dataset, criteria, label):
    predicted = compute_label_map(case.probabilities, dataset, case.voxel_mm3, criteria)
    values, rules = dataset.regions[label], LesionRules(0.1)
    return score_arrays(case.reference, predicted, values, rules, ignore_label=dataset.ignore_label)[0]


def pool_scores(scores):
    """Lesion F1, detected lesions and false positives per scan."""
    counts = [(score.detected_lesions, score.false_positives, score.reference_lesions) for score in scores]
    detected, false_positives, total = np.mean(counts, axis=0)
    return 2 * detected / (detected + false_positives + total), detected, false_positives


@pytest.fixture
def small_grid(monkeypatch):
    monkeypatch.setattr(search, "THRESHOLDS", THRESHOLDS)
    monkeypatch.setattr(search, "MIN_VOLUMES_MM3", MIN_VOLUMES_MM3)


@pytest.mark.parametrize("dataset", [LABEL_DATASET, REGION_DATASET])
def test_the_choice_equals_an_exhaustive_search(small_grid, dataset):
    cases = [make_noisy_case(seed, dataset, seed // 2) for seed in range(4)]
    others = {name: LesionCriteria() for name in dataset.regions if name != "liver"}
    scores = {}
    for organ, volume, threshold in itertools.product([None, "liver"], MIN_VOLUMES_MM3, THRESHOLDS):
        criteria = LesionCriteria(threshold=threshold, min_volume_mm3=volume, organ=organ)
        scores[criteria] = [score_criteria(case, dataset, others | {"tumour": criteria}, "tumour") for case in cases]

    result = search_operating_point(cases, dataset, ["liver"], Objective(0.1))
    for chosen, rows in [(result.criteria, np.s_[:]), (result.held_out_criteria[0], np.s_[2:])]:
        assert chosen["tumour"] == max(scores, key=lambda criteria: pool_scores(scores[criteria][rows])[0])
    rate = np.median([pool_scores(each)[2] for each in scores.values()])
    chosen = search_operating_point(cases, dataset, ["liver"], Objective(0.1, rate)).criteria["tumour"]
    feasible = {criteria: pooled[1] for criteria, each in scores.items() if (pooled := pool_scores(each))[2] <= rate}
    assert feasible[chosen] == max(feasible.values()) > min(feasible.values())


@pytest.mark.parametrize(
    ("dataset", "organs"), [(LABEL_DATASET, ["liver"]), (REGION_DATASET, ["liver"]), (NESTED_DATASET, [])]
)
def test_the_reported_scores_are_those_of_the_held_out_masks(dataset, organs):
    cases = [make_noisy_case(seed, dataset, seed) for seed in range(3)]
    result = search_operating_point(cases, dataset, organs, Objective(0.1))
    for label in result.criteria:
        for actual, criteria in [(result.calibrated, result.held_out_criteria), (result.uncalibrated, [None] * 3)]:
            scores = [score_criteria(case, dataset, each, label) for case, each in zip(cases, criteria, strict=True)]
            f1, _, false_positives = pool_scores(scores)
            expected = [f1, false_positives, *np.mean([(score.dice, score.lesion_f1) for score in scores], axis=0)]
            metrics = ["lesion_f1", "false_positives", "dice", "case_lesion_f1"]
            assert [getattr(actual[label], metric).mean for metric in metrics] == pytest.approx(expected)


def test_no_case_is_scored_with_a_point_that_it_chose():
    """Each fold's own best threshold gives it an F1 of 1, and the other fold's does not."""
    cases = [make_cube_case(0.35, 0.15, fold=0), make_cube_case(0.85, 0.65, fold=1)]
    result = search_operating_point(cases, BINARY_DATASET)
    assert [criteria["lesion"].threshold for criteria in result.held_out_criteria] == [0.7, 0.3]
    assert result.calibrated["lesion"].lesion_f1.mean == 0.5 and "other folds" in result.notes[0]


def test_a_single_fold_is_split_by_patient():
    cases = [make_cube_case(0.35, 0.15, patient="a")] * 2 + [make_cube_case(0.85, 0.65)]
    result = search_operating_point(cases, BINARY_DATASET)
    assert [criteria["lesion"].threshold for criteria in result.held_out_criteria] == [0.7, 0.7, 0.3]
    assert "only one fold" in result.notes[0] and "2 patients" in result.notes[0]
    with pytest.raises(InputError, match="at least 2 patients"):
        search_operating_point(cases[:2], BINARY_DATASET)


def test_a_perfect_model_keeps_the_default_criteria():
    assert search_operating_point([make_cube_case(1.0, 0.0)] * 2, BINARY_DATASET).criteria["lesion"] == LesionCriteria()


def test_a_label_that_is_never_detected_is_reported():
    result = search_operating_point([make_cube_case(0.0, 0.0)] * 2, BINARY_DATASET)
    assert "No candidate detects a lesion of lesion" in result.notes[1]


def test_an_unreachable_false_positive_rate_is_an_error():
    case = make_cube_case(1.0, 0.0)._replace(reference=make_box_mask(FAR_CUBE), voxel_mm3=1000.0)
    with pytest.raises(InputError, match="the lowest rate is 1"):
        search_operating_point([case] * 2, BINARY_DATASET, objective=Objective(max_false_positives=0.5))
