"""Evaluating a model directory: every score is verified to be held out."""

import inspect

import pytest
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from pytest import approx

from nnunetv2_mamba.evaluation.evaluate import evaluate
from nnunetv2_mamba.evaluation.summary import load_summary
from nnunetv2_mamba.io.model_directory import (
    FOLD_RECORD_NAME,
    NNUNET_OVERLAP_WARNING,
    FoldRecord,
    list_differences,
    read_fold_record,
    write_fold_record,
)
from nnunetv2_mamba.utils.errors import InputError
from tests.evaluation.helpers import CUBE, LABELS, make_box_mask, run_command, save_images, save_json


def save_splits(tmp_path, *validation_cases):
    splits = [{"train": sorted({*"abcde"} - {*cases}), "val": [*cases]} for cases in validation_cases]
    save_json(tmp_path / "preprocessed/Dataset001_X/splits_final.json", splits)


def save_record(fold_directory, training_cases, validation_cases, **plans):
    record = FoldRecord(training_cases=[*training_cases], validation_cases=[*validation_cases], plans=plans)
    write_fold_record(record, fold_directory)
    return record


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A model directory as a stock trainer leaves it, with fold means of 1 and 0.5."""
    directory, mask = tmp_path / "results/Trainer__plans__3d", make_box_mask(CUBE)
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "preprocessed"))
    monkeypatch.delenv("nnUNet_raw", raising=False)
    save_images(tmp_path / "preprocessed/Dataset001_X/gt_segmentations", dict.fromkeys("abcde", mask))
    save_splits(tmp_path, "ab", "cd", "e")
    save_json(directory / "plans.json", {"dataset_name": "Dataset001_X"})
    sources = {"a": "north", "b": "north", "c": "north", "d": "south"}
    save_json(directory / "dataset.json", {"labels": LABELS, "case_sources": sources})
    save_images(directory / "fold_0/validation", dict.fromkeys("ab", mask))
    save_images(directory / "fold_1/validation", {"c": mask, "d": make_box_mask()})
    save_images(directory / "fold_all/validation", dict.fromkeys("abcde", mask))
    (directory / "fold_2").mkdir()
    return directory


def test_scores_are_grouped_by_fold_and_source(model, tmp_path):
    assert run_command("evaluate", model, "-o", tmp_path / "out", "--workers", 1) == 0
    summary = load_summary(tmp_path / "out")
    assert [(row.case, row.fold) for row in summary.cases] == [("a", 0), ("b", 0), ("c", 1), ("d", 1)]
    spread = summary.over_folds["lesion"]["dice"]
    assert (spread.mean, spread.sd) == approx((0.75, 0.125**0.5))
    by_source = {source: labels["lesion"].means["dice"].mean for source, labels in summary.sources.items()}
    assert by_source == {"north": 1, "south": 0}
    assert "Fold 2" in summary.notes[0] and "4 of the 5" in summary.notes[1]
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "0.750 <small>± 0.354" in page and "<th>south</th>" in page


def test_repeated_or_missing_cases_are_rejected(model):
    save_images(model / "fold_5/validation", {"a": make_box_mask()})
    with pytest.raises(InputError, match="folds 0 and 5 both contain a"):
        evaluate(None, model)
    (model / "fold_1/validation/d.nii.gz").unlink()
    with pytest.raises(InputError, match="no prediction for d"):
        evaluate(None, model, folds=[1])
    assert len(evaluate(None, model, folds=[0], workers=1).cases) == 2


def test_the_record_takes_precedence_over_a_changed_split_file(model, tmp_path):
    save_splits(tmp_path, "ae", "cd")
    with pytest.raises(InputError, match=r"splits_final\.json lists b among the fold's training cases"):
        evaluate(None, model)
    save_record(model / "fold_0", "cde", "ab")
    assert [case.case for case in evaluate(None, model, workers=1).cases] == [*"abcd"]


@pytest.mark.parametrize(
    ("training_cases", "validation_cases", "cause"),
    [
        ("bcd", "ae", r"fold_record\.json lists b among the fold's training cases"),
        ("abcde", "ab", "lists a, b among the fold's training cases"),
        ("cd", "abe", "no prediction for e"),
        ("cd", "a", "contains b, which"),
    ],
)
def test_predictions_that_contradict_the_record_are_rejected(model, training_cases, validation_cases, cause):
    save_record(model / "fold_0", training_cases, validation_cases)
    with pytest.raises(InputError, match=cause):
        evaluate(None, model)


def test_folds_with_different_plans_are_rejected(model):
    save_record(model / "fold_0", "cde", "ab", spacing=[1, 1])
    save_record(model / "fold_1", "abe", "cd", spacing=[2, 1])
    with pytest.raises(InputError, match=r"different plans \(plans.spacing: \[1, 1\] against \[2, 1\]\)"):
        evaluate(None, model)


def test_overlap_in_a_fold_without_a_record_is_read_from_nnunets_log(model):
    assert NNUNET_OVERLAP_WARNING.decode() in inspect.getsource(nnUNetTrainer.do_split)
    (model / "fold_0/training_log_1.txt").write_bytes(b"WARNING: " + NNUNET_OVERLAP_WARNING)
    with pytest.raises(InputError, match="not out of fold"):
        evaluate(None, model)


def test_a_validation_directory_with_training_cases_is_marked(model, tmp_path):
    def get_notes(fold):
        references = tmp_path / "preprocessed/Dataset001_X/gt_segmentations"
        return " ".join(evaluate(references, model / fold / "validation", predicted_only=True, workers=1).notes)

    assert "held-out" not in get_notes("fold_0")
    assert "fold_all was trained on these cases" in get_notes("fold_all")
    save_record(model / "fold_0", "bcd", "ae")
    assert "lists b among the fold's training cases" in get_notes("fold_0")


def test_record_round_trip_and_differences(tmp_path):
    assert read_fold_record(tmp_path) is None
    record = save_record(tmp_path, ["b", "e\u0301"], "c", spacing=(1, 2))
    saved = read_fold_record(tmp_path)
    assert saved.training_cases == ["b", "\u00e9"] and list_differences(saved, record) == []
    changed = FoldRecord(training_cases=["\u00e9"], validation_cases=["b", "c"], plans={"spacing": [1, 3]})
    assert list_differences(saved, changed) == [
        "training_cases: removed b",
        "validation_cases: added b",
        "plans.spacing: saved=[1, 2], requested=[1, 3]",
    ]
    (tmp_path / FOLD_RECORD_NAME).write_text("{")
    with pytest.raises(InputError, match=r"fold_record\.json: not valid JSON"):
        read_fold_record(tmp_path)
