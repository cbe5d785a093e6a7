import numpy as np
import pytest
import torch
from pytest import approx
from scipy import ndimage
from scipy.spatial.distance import cdist

from benchmarks.peers import import_monai
from nnunetv2_mamba.evaluation import components, volumes
from nnunetv2_mamba.evaluation.metrics import score_label
from nnunetv2_mamba.evaluation.settings import LesionRules
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import CUBE, FAR_CUBE, SPACING, make_blob_mask, make_box_mask, score_arrays

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def compute_monai_hd95(reference, prediction, spacing):
    true, predicted = (torch.from_numpy(array > 0)[None, None] for array in (reference, prediction))
    metrics = import_monai().metrics
    return metrics.compute_hausdorff_distance(predicted, true, True, percentile=95, spacing=spacing).item()


def compute_monai_nsd(reference, prediction, spacing, tolerance_mm):
    true, predicted = (torch.from_numpy(array > 0)[None, None] for array in (reference, prediction))
    return import_monai().metrics.compute_surface_dice(predicted, true, [tolerance_mm], True, spacing=spacing).item()


def test_shifted_cube_by_hand():
    case, lesions = score_arrays(
        make_box_mask(CUBE), make_box_mask(np.s_[3:8, 2:6, 2:6])
    )  # 64 and 80 voxels, 48 shared
    assert (case.dice, case.iou, case.precision, case.recall) == approx((2 / 3, 0.5, 0.6, 0.75))
    assert case.hd95_mm == approx(6) and case.reference_cm3 == approx(0.096)
    assert [lesion.status for lesion in lesions] == ["missed", "false_positive"]  # 0.5 is not above 0.5
    assert lesions[0][-5:-2] == approx((10 + 3.5 * 0.5, -20 + 3.5, 30 + 3.5 * 3))


@pytest.mark.parametrize("seed", range(24))
def test_hd95_and_nsd_equal_monai(seed):
    rng = np.random.default_rng(seed)
    spacing = tuple(rng.uniform(0.4, 5, 3))
    reference = make_blob_mask(seed, fraction=rng.uniform(0.001, 0.6), smoothness=rng.uniform(0.5, 6))
    prediction = [
        np.roll(reference, rng.integers(-2, 3, 3), (0, 1, 2)),
        make_blob_mask(seed + 100, fraction=rng.uniform(0.001, 0.3), smoothness=5),
        reference | make_blob_mask(seed + 100, fraction=0.005, smoothness=0.5),
    ][seed % 3]
    tolerance = rng.uniform(0.5, 8)
    case, _ = score_arrays(reference, prediction, spacing=spacing, oblique=seed % 2, surface_tolerance_mm=tolerance)
    assert case.hd95_mm == approx(compute_monai_hd95(reference, prediction, spacing), rel=1e-5)
    assert case.nsd == approx(compute_monai_nsd(reference, prediction, spacing, tolerance), rel=1e-5)


def test_nsd_accepts_a_distance_equal_to_the_tolerance():
    reference, prediction = make_box_mask((2, 2, 2)), make_box_mask((2, 2, 7))
    spacing = (1, 1, float(np.float32(0.4)))  # five steps are 2.00000003 mm
    assert score_arrays(reference, prediction, spacing=spacing)[0].nsd == 1
    assert score_arrays(reference, prediction, spacing=spacing, surface_tolerance_mm=1.99)[0].nsd == 0


def test_distances_and_volumes_under_shear_equal_brute_force():
    steps = np.array([[0, 1.8, 2.5], [0.3, 1.0, 0], [0.7, 0, 0]])
    masks = [make_blob_mask(seed, (10, 14, 16), 0.2) for seed in (0, 1)]
    surfaces = [np.argwhere(mask & ~ndimage.binary_erosion(mask)) @ steps for mask in masks]
    directed = [cdist(*surfaces).min(axis) for axis in (0, 1)]
    case, _ = score_label(*(volumes.Volume(mask, steps, np.zeros(3)) for mask in masks), [1], LesionRules())
    assert case.hd95_mm == approx(max(np.percentile(distances, 95) for distances in directed))
    assert case.nsd == approx(np.mean(np.concatenate(directed) <= 2))
    assert case.reference_cm3 == approx(masks[0].sum() * 2.5 * 1.0 * 0.7 / 1000)


@pytest.mark.parametrize("shear", [-2.0, 2.0])
def test_penalty_exceeds_every_distance_under_shear(shear):
    def compute_hd95(*voxels):
        steps = np.array([[0, shear, 1], [0, 1, 0], [1, 0, 0]])
        pair = (volumes.Volume(make_box_mask(voxel), steps, np.zeros(3)) for voxel in voxels)
        return score_label(*pair, [1], LesionRules())[0].hd95_mm

    penalty = compute_hd95((0, 0, 0), np.s_[:0])
    assert penalty > max(compute_hd95((0, 0, 0), (-1, -1, -1)), compute_hd95((0, -1, 0), (-1, 0, -1)))


def test_one_slice_is_scored_by_its_outline():
    reference, prediction = (make_blob_mask(seed, (60, 70), 0.3, 5) for seed in (0, 1))
    expected = approx(compute_monai_hd95(reference, prediction, SPACING[1:]), rel=1e-5)
    assert score_arrays(reference, prediction)[0].hd95_mm == expected
    assert score_arrays(reference[None], prediction[None])[0].hd95_mm == expected


@pytest.mark.parametrize("seed", range(5))
def test_lesions_equal_a_naive_implementation(seed):
    reference = make_blob_mask(seed, fraction=0.06)
    prediction = np.roll(reference, 1, 2) | make_blob_mask(seed + 100, fraction=0.01)
    (true, true_count), (predicted, predicted_count) = (
        ndimage.label(mask, np.ones((3, 3, 3))) for mask in (reference, prediction)
    )
    expected = []
    for lesion in (true == index for index in range(1, true_count + 1)):
        others = [predicted == index for index in np.unique(predicted[lesion]) if index]
        iou = max(((lesion & other).sum() / (lesion | other).sum() for other in others), default=0)
        dice = max((2 * (lesion & other).sum() / (lesion.sum() + other.sum()) for other in others), default=0)
        expected.append((lesion.sum() * 0.0015, dice, iou, prediction[lesion].mean(), iou > 0.5))
    detected = sum(row[-1] for row in expected)

    case, rows = score_arrays(reference, prediction)
    actual = [(r.volume_cm3, r.dice, r.iou, r.covered, r.status == "detected") for r in rows[:true_count]]
    assert 0 < detected < true_count
    assert sorted(np.round(actual, 9).tolist()) == sorted(np.round(expected, 9).tolist())
    assert case.false_positives == predicted_count - detected == len(rows) - true_count
    assert case.lesion_f1 == approx(2 * detected / (true_count + predicted_count))


def test_voxels_that_touch_at_a_corner_are_one_lesion():
    mask = make_box_mask((1, 1, 1), (2, 2, 2), (2, 2, 4))
    assert score_arrays(mask, mask)[0].reference_lesions == 2


def test_one_blob_over_two_lesions_detects_only_the_better():
    reference = make_box_mask(np.s_[2, 2, 2:5], np.s_[2, 2, 6:10])
    case, rows = score_arrays(reference, make_box_mask(np.s_[2, 2, 2:10]), rules=LesionRules(iou_threshold=0))
    assert [(row.status, row.iou) for row in rows] == [("detected", 4 / 8), ("missed", 3 / 8)]
    assert (case.lesion_precision, case.lesion_recall) == (1, 0.5)


@pytest.mark.parametrize("threshold", [0, 0.3, 0.5])
def test_fixed_thresholds_do_not_depend_on_the_selected_one(threshold):
    reference = make_box_mask(*(np.s_[2, row, :10] for row in (1, 3, 5, 7, 9)))
    prediction = make_box_mask(*(np.s_[2, row, :length] for row, length in [(1, 1), (3, 2), (5, 5), (7, 6)]))
    case, _ = score_arrays(reference, prediction, rules=LesionRules(threshold))  # IoUs 0.1, 0.2, 0.5, 0.6 and 0
    assert (case.detected_any_overlap, case.detected_iou_0_1, case.detected_iou_0_5) == (4, 3, 1)
    assert case.by_size[0].detected_by_threshold == (4, 3, 1)
    assert case.detected_lesions == {0: 4, 0.3: 2, 0.5: 1}[threshold]


def test_empty_masks():
    missed, false_positive, neither = (
        score_arrays(*pair)[0]
        for pair in [
            (make_box_mask(CUBE), make_box_mask()),
            (make_box_mask(), make_box_mask(CUBE)),
            (make_box_mask(), make_box_mask()),
        ]
    )
    for case in (missed, false_positive):
        assert (case.dice, case.iou, case.precision, case.lesion_precision, case.lesion_f1, case.nsd) == (0,) * 6
        assert case.hd95_is_penalty
        assert case.hd95_mm == approx(np.linalg.norm([36, 16, 10]))
    assert (missed.recall, false_positive.recall, false_positive.false_positives) == (0, None, 1)
    assert (neither.dice, neither.hd95_mm, neither.nsd, neither.lesion_f1) == (None,) * 4
    assert (neither.false_positives, neither.hd95_is_penalty) == (0, False)
    assert score_arrays(make_box_mask((0, 0, 0)), make_box_mask((-1, -1, -1)))[0].hd95_mm < missed.hd95_mm


def test_ignored_voxels_are_not_scored():
    case, rows = score_arrays(
        make_box_mask(CUBE) + make_box_mask(FAR_CUBE, value=2), make_box_mask(CUBE, FAR_CUBE), ignore_label=2
    )
    assert (case.dice, case.hd95_mm, case.false_positives, len(rows)) == (1, 0, 0, 1)


def test_size_classes_follow_the_paper():
    assert [LesionRules().get_size_class(cm3) for cm3 in (4.99, 4.9999999, 5, 20, 20.01)] == [0, 1, 1, 1, 2]
    case, _ = score_arrays(
        make_box_mask(CUBE, FAR_CUBE), make_box_mask(CUBE), rules=LesionRules(size_edges_cm3=(0.05,))
    )
    assert [(size.lesions, size.detected, size.dice_sum) for size in case.by_size] == [(1, 0, 0), (1, 1, 1)]


@pytest.mark.parametrize("rules", [(1, (5,)), (np.nan, (5,)), (0.5, (20, 5)), (0.5, (0,)), (0.5, ())])
def test_impossible_rules_are_rejected(rules):
    with pytest.raises(InputError, match="must be"):
        LesionRules(*rules)


@pytest.mark.parametrize(("module", "limit"), [(components, "MAX_LESION_COUNT"), (volumes, "MAX_RUN_COUNT")])
def test_noise_above_a_limit_is_rejected(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1)
    with pytest.raises(InputError, match=r"limit|noise"):
        score_arrays(make_box_mask(CUBE, FAR_CUBE), make_box_mask())
