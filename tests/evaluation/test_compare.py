import json
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from nnunetv2_mamba.evaluation.compare import TOO_FEW_CASES, compare
from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.evaluation.settings import LesionRules
from nnunetv2_mamba.evaluation.statistics import adjust_holm, estimate_mean, estimate_ratio
from nnunetv2_mamba.evaluation.summary import load_summary
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import make_box_mask, read_csv, run_command, save_images

STORED = Path(__file__).with_name("summary_version_1.json")


@pytest.fixture
def evaluate_rods(tmp_path_factory):
    """Return a function that evaluates cases which are rods with the given lengths in voxels."""

    def save_rods(lengths):
        cases = {f"case{index}": make_box_mask(np.s_[2, 2, :length]) for index, length in enumerate(lengths)}
        return save_images(tmp_path_factory.mktemp("rods"), cases)

    return lambda predicted, true=None, **options: evaluate(
        save_rods(true or [20] * len(predicted)), save_rods(predicted), workers=1, **options
    )


def find_row(comparison, metric, model="new"):
    return next(row for row in comparison.rows if (row.metric, row.model) == (metric, model))


def test_interval_equals_scipys_bootstrap():
    rng = np.random.default_rng(1)
    lesions = rng.integers(1, 30, 40)
    detected = rng.binomial(lesions, rng.beta(2, 2, 40))
    expected = stats.bootstrap(
        (detected, lesions),
        lambda a, b, axis: a.sum(axis) / b.sum(axis),
        paired=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    actual = estimate_ratio([*zip(detected, lesions, strict=True), (0, 0)])
    assert (actual.mean, actual.cases) == approx((detected.sum() / lesions.sum(), 40))
    assert (actual.low, actual.high) == approx(tuple(expected), abs=0.005)
    assert estimate_mean([0.3]).low is None and estimate_mean([None]).mean is None


def test_holm_by_hand():
    assert adjust_holm([0.04, 0.01, 0.03, 0.9]) == approx([0.09, 0.04, 0.09, 0.9])


def test_paired_difference_and_exact_p(evaluate_rods):
    old, new = np.arange(2, 10), np.arange(12, 20)
    comparison = compare({"old": evaluate_rods(old), "new": evaluate_rods(new), "same": evaluate_rods(old)})
    dice = find_row(comparison, "dice")
    assert dice.difference == approx(np.mean(2 * new / (20 + new) - 2 * old / (20 + old)))
    assert 0 < dice.low < dice.difference < dice.high
    assert (dice.p_value, dice.p_holm, dice.verdict) == (2 / 2**8, 4 / 2**8, "better")
    assert find_row(comparison, "hd95_mm").verdict == "better"
    assert find_row(comparison, "Lesion recall, under 5 cm3").difference == 1
    assert find_row(comparison, "dice", "same").verdict == "identical"
    assert find_row(compare({"old": evaluate_rods(new), "new": evaluate_rods(old)}), "dice").verdict == "worse"


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        ([20], TOO_FEW_CASES),
        ([20] * 5, TOO_FEW_CASES),
        ([20] * 6, "better"),
        ([20, 2, 19, 3, 18, 4], "no clear difference"),
    ],
)
def test_verdict_needs_enough_cases(evaluate_rods, new, verdict):
    assert (
        find_row(compare({"old": evaluate_rods([10] * len(new)), "new": evaluate_rods(new)}), "dice").verdict == verdict
    )


def test_false_positive_on_a_healthy_scan_counts_against_its_model(evaluate_rods):
    true = [20, 0, 0]
    dice = find_row(compare({"old": evaluate_rods(true, true), "new": evaluate_rods([20, 5, 0], true)}), "dice")
    assert (dice.cases, dice.baseline_mean, dice.model_mean) == (2, 1, 0.5)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"predicted": [5]}, "only one has case1"),
        ({"true": [20, 19]}, "different references for case1"),
        ({"rules": LesionRules(0.1)}, "same --iou-threshold"),
        ({"labels": {"rod": 1}}, "share no label"),
    ],
)
def test_results_that_do_not_pair_are_rejected(evaluate_rods, other, cause):
    with pytest.raises(InputError, match=cause):
        compare({"old": evaluate_rods([5, 5]), "new": evaluate_rods(**{"predicted": [5, 5]} | other)})


def test_organs_get_no_lesion_rows(evaluate_rods):
    results = {name: evaluate_rods([10], labels={"liver": 1, "tumour": 1}) for name in ("old", "new")}
    metrics = {
        label: [row.metric for row in compare(results).rows if row.label == label] for label in results["old"].labels
    }
    assert metrics["liver"] == ["dice", "hd95_mm"]
    assert metrics["tumour"] == ["dice", "hd95_mm", "lesion_f1", "false_positives", "Lesion recall, under 5 cm3"]


def test_stored_version_1_result_still_opens_and_compares(tmp_path, capsys):
    summary = load_summary(STORED)
    assert summary.labels["lesion"].means["dice"].mean == 0.5
    assert summary.model_dump(mode="json", exclude_unset=True)["labels"] == json.loads(STORED.read_bytes())["labels"]
    assert [(case.nsd, case.hd95_is_penalty) for case in summary.cases] == [(None, False), (None, True)]
    assert run_command("compare", STORED, STORED, "--names", "<i>$a", "=b$^$", "-o", tmp_path / "out") == 0
    printed = capsys.readouterr().out
    page = (tmp_path / "out/comparison.html").read_text(encoding="utf-8")
    assert all(
        phrase in text
        for phrase in (TOO_FEW_CASES, "Oracle prompts", "empty-mask penalties")
        for text in (printed, page)
    )
    assert "<i>" not in page and (tmp_path / "out/comparison.png").read_bytes().startswith(b"\x89PNG")
    first = read_csv(tmp_path / "out/comparison.csv")[0]
    assert (first["model"], first["difference"], first["prompt_is_oracle"]) == ("'=b$^$", "0", "True")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(json.loads(STORED.read_bytes()) | {"format_version": 99}), "later release"),
        ('{"foreground_mean": {}}', "cannot be read as a result"),
        ('{"format": ', "not valid JSON"),
    ],
    ids=["newer", "nnunet", "truncated"],
)
def test_other_files_are_named(tmp_path, text, cause):
    (tmp_path / "summary.json").write_text(text)
    with pytest.raises(InputError, match=rf"summary\.json.*{cause}"):
        load_summary(tmp_path)
