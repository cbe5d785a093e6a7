"""Runs a study from its checks to its report."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from filelock import FileLock

from nnunetv2_mamba.experiments.study.calibration import check_calibration
from nnunetv2_mamba.experiments.study.dataset import PreprocessedDataset, check_study
from nnunetv2_mamba.experiments.study.design import Study
from nnunetv2_mamba.experiments.study.inputs import prepare_scan_sets
from nnunetv2_mamba.experiments.study.report import Report, write_report
from nnunetv2_mamba.experiments.study.runs import execute_run, is_run_complete
from nnunetv2_mamba.experiments.study.scores import check_scoring_options, score_study
from nnunetv2_mamba.experiments.study.workers import execute_on_gpus, list_gpus
from nnunetv2_mamba.training.plans import locate_preprocessed_dataset
from nnunetv2_mamba.utils.errors import InputError


def run_study(
    study: Study,
    scoring: Mapping[str, Any] | None = None,
    *,
    run_index: int | None = None,
    dry_run: bool = False,
    log: Callable[[str], None] = print,
) -> Report | None:
    """Complete the runs that are missing, and write the report.

    Args:
        study: What to train and compare.
        scoring: Keyword arguments of `evaluate`, such as `labels` and `workers`.
        run_index: Complete only this entry of `study.runs`, as a task of a job array does.
        dry_run: Check everything and prepare the scans, then log the state of each run instead of training.
        log: Receives the progress, line by line.

    Returns:
        The report, or None while runs are missing.

    Raises:
        InputError: If an argument is invalid, or `study.output` has runs that were trained under other conditions.
    """
    scoring = dict(scoring or {})
    dataset = PreprocessedDataset(locate_preprocessed_dataset(study.dataset).absolute())
    study = replace(study, dataset=dataset.directory.name, output=study.output.resolve())
    if run_index is not None and run_index not in range(len(study.runs)):
        raise InputError(f"run={run_index} is not in this study, whose runs are 0 to {len(study.runs) - 1}")
    try:
        device = torch.device(study.device)
    except RuntimeError as error:
        raise InputError(f"device={study.device!r} is invalid: {error}") from None
    check_scoring_options(study, dataset, scoring)
    check_study(study, dataset)
    if study.calibrate:
        check_calibration(study, dataset, scoring)
    scan_sets = prepare_scan_sets(study, dataset, scoring.get("workers"))

    pending = []
    for run in study.runs if run_index is None else [study.runs[run_index]]:
        if is_run_complete(study, run, scan_sets):
            log(f"{study.describe_run(run)}: already complete")
        elif dry_run:
            log(f"{study.describe_run(run)}: pending")
        else:
            pending.append(run)
    if dry_run:
        return None
    if pending and device.type == "cuda":
        execute_on_gpus(study, dataset, pending, scan_sets, list_gpus(device), log)
    else:
        for run in pending:
            log(f"{study.describe_run(run)}: started")
            execute_run(study, dataset, run, scan_sets)

    with FileLock(study.output / ".report.lock"):  # the last tasks of an array can end together
        if missing_count := sum(not is_run_complete(study, run, scan_sets) for run in study.runs):
            log(f"{missing_count} other run(s) are incomplete. The last to finish writes the report.")
            return None
        log("Scoring")
        return write_report(study, score_study(study, dataset, scan_sets, scoring))
