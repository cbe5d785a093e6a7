import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import accuracy
from nnunetv2_mamba.cli.main import main
from nnunetv2_mamba.evaluation.calibrate import calibrate
from nnunetv2_mamba.evaluation.operating_point import read_operating_point
from nnunetv2_mamba.evaluation.settings import Objective
from nnunetv2_mamba.evaluation.summary import load_summary
from nnunetv2_mamba.experiments.study.dataset import PreprocessedDataset
from nnunetv2_mamba.experiments.study.design import ABLATIONS, Budget, Study
from nnunetv2_mamba.experiments.study.latex import format_latex_table
from nnunetv2_mamba.experiments.study.records import read_record
from nnunetv2_mamba.experiments.study.tables import Cell, Table
from nnunetv2_mamba.experiments.study.workers import execute_on_gpus
from nnunetv2_mamba.training.plans import find_trainer
from tests.workspace import FINAL_CHECKPOINT, edit_json, rewrite_image


@pytest.fixture
def arguments(isolated_workspace, tmp_path):
    isolated_workspace.write_plans()
    return ["1", "--plans", "tiny", "-o", str(tmp_path / "study"), "--disable_tta", "--device", "cpu", "-np", "1"]


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_external_set(raw, path):
    """The dataset's test phantom, with an MRI's intensities and other label values."""
    for name, change in {"imagesTs": lambda array: array * 3 + 5000, "labelsTs": lambda array: array * 63}.items():
        for file in shutil.copytree(raw / name, path.parent / name).iterdir():
            rewrite_image(file, change)
    description = {"images": "imagesTs", "references": "labelsTs", "intensities": [{"percentiles": [1, 99]}]}
    path.write_text(json.dumps(description | {"label_mapping": {"63": 1, "126": 2}, "labels": {"=<i>&": [1, 2]}}))
    return str(path)


def test_one_command_reports_ablation_robustness_and_an_external_set(arguments, isolated_workspace, tmp_path):
    external = write_external_set(isolated_workspace.get_raw_directory(), tmp_path / "mri.json")
    assert (
        main(["study", *arguments, "--steps", "2", "--ablations", "prompts", "--robustness", "--external", external])
        == 0
    )

    report, trainers = tmp_path / "study" / "report", list(ABLATIONS["prompts"].variants)
    rows = read_rows(report / "results.csv")
    assert {(row["test_set"], row["model"]) for row in rows} == {
        (name, trainer) for name in ("validation", "noise", "motion", "masking", "mri") for trainer in trainers
    }
    assert float(rows[0]["gflops"]) < float(rows[2]["gflops"]) and rows[-1]["label"] == "'=<i>&"
    assert {row["baseline"] for row in read_rows(report / "paired_tests.csv")} == {trainers[0], "No prompt"}
    page, latex = (report / "report.html").read_text("utf-8"), (report / "tables.tex").read_text("utf-8")
    assert "<i>" not in page and page.count("<img") == 5 * (1 + len(trainers))
    assert "PromptMambaTrainer_<wbr>noPrompt: Dice" in page
    assert all("Random prompt" in text and "Dice, motion" in text for text in (page, latex))


def test_array_tasks_average_seeds_per_case_and_the_last_reports(arguments, tmp_path, capsys):
    command = ["study", *arguments, "--steps", "1", "--trainers", "nnUNetTrainer", "--seeds", "0", "1"]
    output = tmp_path / "study"
    assert main([*command, "--run", "1"]) == 0 and not (output / "report").exists()
    assert main([*command, "--dry-run"]) == 0
    assert "seed 0: pending" in (printed := capsys.readouterr().out) and "seed 1: already complete" in printed
    assert main([*command, "--run", "0"]) == 0

    row = read_rows(output / "report" / "results.csv")[0]
    dice = [load_summary(path).labels[row["label"]].means["dice"].mean for path in output.rglob("scores")]
    assert len(set(dice)) == 2 and row["cases"] == "1"
    assert [float(row["dice"]), float(row["dice_sd_over_seeds"])] == pytest.approx(
        [np.mean(dice), np.std(dice, ddof=1)]
    )


def test_calibration_is_added_to_finished_runs_without_training(arguments, tmp_path, capsys):
    command = ["study", *arguments, "--steps", "1", "--trainers", "nnUNetTrainer", "--folds", "0", "1"]
    assert main([*command, "--run", "0"]) == 0
    (checkpoint,) = tmp_path.rglob(FINAL_CHECKPOINT)
    modified, model = checkpoint.stat().st_mtime_ns, checkpoint.parents[1]
    assert main([*command, "--calibrate", "--iou-threshold", "0"]) == 0
    assert "Lesion F1, uncalibrated  Lesion F1, calibrated" in capsys.readouterr().out
    assert checkpoint.stat().st_mtime_ns == modified

    expected = calibrate(model, objective=Objective(0), dry_run=True, workers=1)
    assert read_operating_point(model, [0, 1]).criteria == expected.criteria
    rows = {
        row["test_set"]: row for row in read_rows(tmp_path / "study/report/results.csv") if row["label"] == "lesion"
    }
    for name, scores in {"validation": expected.uncalibrated, "calibrated": expected.calibrated}.items():
        actual = [float(rows[name][column]) for column in ("dice", "lesion_f1", "false_positives")]
        estimates = scores["lesion"].dice, scores["lesion"].case_lesion_f1, scores["lesion"].false_positives
        assert actual == pytest.approx([estimate.mean for estimate in estimates])
    assert rows["validation"]["dice"] != rows["calibrated"]["dice"]


def test_the_benchmark_resumes_and_keeps_folds_with_other_conditions(arguments, isolated_workspace, tmp_path, capsys):
    command = [*arguments, "--minutes", "0.001", "--labels", "all=1,2", "--trainers", "nnUNetTrainer"]
    assert accuracy.main(command) == 0
    (checkpoint,) = tmp_path.rglob(FINAL_CHECKPOINT)
    modified, record_path = checkpoint.stat().st_mtime_ns, checkpoint.with_name("budget.json")

    def assert_rejected(message, *extra_arguments):
        assert accuracy.main([*command, *extra_arguments]) == 1 and message in capsys.readouterr().err

    assert_rejected("minutes=0.001", "--minutes", "1")
    isolated_workspace.write_plans(entry={"batch_size": 3})
    assert_rejected("other plans")
    isolated_workspace.write_plans()
    terms = json.loads(record_path.read_text())["terms"]
    record_path.write_text(json.dumps({"terms": terms | {"on": "another GPU"}, "steps": 9}))
    assert_rejected("another GPU", "UNetControlTrainer")

    record_path.write_text(json.dumps({"terms": terms, "steps": 9}))  # all that release 0.1.0 stored
    shutil.rmtree(checkpoint.parent / "validation")
    isolated_workspace.write_plans(name="other")
    assert accuracy.main([*command, "UNetControlTrainer:other"]) == 0
    assert "Baseline: nnUNetTrainer" in capsys.readouterr().out and len(list(tmp_path.rglob("comparison.html"))) == 1
    record_path.unlink()
    assert_rejected("nnUNetv2_train")
    assert checkpoint.stat().st_mtime_ns == modified


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--trainers nnUNetTrainer Missing", "Missing"),
        ("--trainers nnUNetTrainer:missing", "missing.json"),
        ("--configuration 4d", "no configuration 4d"),
        ("--folds 0 9", "fold=9"),
        ("--seeds 1 1", "distinct"),
        ("--steps 0", "above 0"),
        ("--run 4", "0 to 3"),
        ("--labels lesion=9", "none of which"),
        ("--external noise.json", "must differ"),
        ("--calibrate", "at least 2 patients"),
        ("--calibrate --folds 0 1 --organs organ lesion", "no lesion label"),
        ("--false-positives 1", "--calibrate, which is not set"),
        ("--device gpu", "device='gpu'"),
    ],
)
def test_a_mistake_is_reported_before_any_training(arguments, tmp_path, capsys, options, message):
    assert main(["study", *arguments, "--steps", "1", *options.split()]) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.rglob("fold_*"))


def test_a_leaking_split_is_rejected_for_stock_trainers_too(arguments, isolated_workspace, capsys):
    command = ["study", *arguments, "--steps", "1", "--trainers", "nnUNetTrainer"]
    assert main([*command, "--dry-run"]) == 0
    edit_json(
        isolated_workspace.get_preprocessed_directory() / "splits_final.json",
        lambda folds: folds[0]["train"].extend(folds[0]["val"]),
    )
    assert main(command) == 1 and "both sides" in capsys.readouterr().err


def test_every_ablation_names_existing_trainers():
    assert all(find_trainer(name).__name__ == name for ablation in ABLATIONS.values() for name in ablation.variants)


def test_latex_escapes_text():
    latex = format_latex_table(Table("50% of $x", ["a_b", "c"], [[Cell(r"[1]\input{x}&"), Cell("1")]]))
    assert r"\caption{50\% of \$x}" in latex and r"{[}1{]}\textbackslash{}input\{x\}\& & 1 \\" in latex


@pytest.mark.full
def test_folds_are_merged_and_oracle_prompts_are_marked_on_every_test_set(workspace, tmp_path):
    workspace.write_plans(3)
    description = {
        "images": str(workspace.get_raw_directory(3) / "imagesTs"),
        "references": str(workspace.get_raw_directory(3) / "labelsTs"),
    }
    description |= {"intensities": ["unchanged"], "label_mapping": {"1": 1, "2": 2}}
    (tmp_path / "other.json").write_text(json.dumps(description))
    options = "3 --plans tiny --steps 1 --folds 0 1 --trainers PromptMambaTrainer --robustness --device cpu -np 1"
    assert main(["study", *options.split(), "-o", str(tmp_path), "--external", str(tmp_path / "other.json")]) == 0
    rows = read_rows(tmp_path / "report" / "results.csv")
    assert {(row["test_set"], row["cases"], row["prompt_is_oracle"]) for row in rows} == {
        ("other", "1", "True"),
        *((name, "2", "True") for name in ("validation", "noise", "motion", "masking")),
    }
    assert "(oracle prompt)" in (tmp_path / "report" / "tables.tex").read_text("utf-8")


@pytest.mark.full
def test_workers_complete_the_other_runs_if_one_fails(arguments, isolated_workspace, tmp_path):
    assert main(["study", *arguments, "--steps", "1", "--dry-run"]) == 0
    dataset, lines = PreprocessedDataset(isolated_workspace.get_preprocessed_directory()), []
    study = Study(dataset.directory.name, tmp_path / "study", Budget(steps=1), plans="tiny", device="cpu")
    study = replace(study, trainers=("Missing", "nnUNetTrainer"), mirroring=False)
    with pytest.raises(ChildProcessError, match="Missing"):
        execute_on_gpus(study, dataset, study.runs, [], ["3", "5"], lines.append)
    assert {line[-5:] for line in lines if "started" in line} == {"GPU 3", "GPU 5"}
    assert read_record(study.get_fold_directory(study.runs[1])).steps == 1
