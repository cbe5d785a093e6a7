"""Trains, validates and predicts one run. Each stage is skipped if its result exists."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args

from nnunetv2_mamba.evaluation.calibrate import has_probabilities
from nnunetv2_mamba.experiments.study.budget import train_within_budget
from nnunetv2_mamba.experiments.study.dataset import PreprocessedDataset
from nnunetv2_mamba.experiments.study.design import Run, Study
from nnunetv2_mamba.experiments.study.inputs import ScanSet
from nnunetv2_mamba.experiments.study.records import (
    RunRecord,
    Terms,
    check_same_hardware,
    find_final_checkpoint,
)
from nnunetv2_mamba.planning.intensities import CHECK_VARIABLE
from nnunetv2_mamba.utils.atomic import create_directory_atomically
from nnunetv2_mamba.utils.devices import describe_device
from nnunetv2_mamba.utils.errors import InputError

LOG_NAME = "study_log.txt"


def is_run_complete(study: Study, run: Run, scan_sets: Sequence[ScanSet]) -> bool:
    """Test whether a run has been trained and validated, and has predicted all of `scan_sets`."""
    directory = study.get_fold_directory(run)
    return _is_validated(study, directory) and all(
        each.get_prediction_directory(directory).exists() for each in scan_sets
    )


def execute_run(study: Study, dataset: PreprocessedDataset, run: Run, scan_sets: Sequence[ScanSet]) -> None:
    """Complete a run in this process. nnU-Net's standard output goes to `LOG_NAME` in the fold's directory.

    Args:
        study: The study, with the dataset's full name.
        dataset: Its dataset.
        run: One of `study.runs`.
        scan_sets: The scans to predict after the validation.
    """
    directory, device = study.get_fold_directory(run), torch.device(torch.device(study.device).type)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".study.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another study is running {directory}. Wait for it to end.") from None
    torch.backends.cudnn.benchmark = True  # as in nnUNetv2_train
    with lock, (directory / LOG_NAME).open("a", buffering=1) as log, contextlib.redirect_stdout(log):
        if not _is_validated(study, directory):
            with _set_variable("nnUNet_results", str(study.get_results_root(run.seed))):
                _train_and_validate(study, dataset, run, device)
        if pending := [each for each in scan_sets if not each.get_prediction_directory(directory).exists()]:
            _predict_scan_sets(study, run, pending, device)


def _is_validated(study: Study, fold_directory: Path) -> bool:
    if study.calibrate and not has_probabilities(fold_directory):
        return False
    return bool(find_final_checkpoint(fold_directory)) and (fold_directory / "validation" / "summary.json").exists()


def _train_and_validate(study: Study, dataset: PreprocessedDataset, run: Run, device: torch.device) -> None:
    directory = study.get_fold_directory(run)
    trainer: Any = get_trainer_from_args(
        study.dataset, study.configuration, run.fold, run.model.trainer, run.model.plans, False, device
    )
    if checkpoint := find_final_checkpoint(directory):
        trainer.load_checkpoint(str(checkpoint))
    else:
        hardware, budget = describe_device(device), study.budget
        # Predictions of a checkpoint that the user has deleted must not pass as those of the new one.
        for name in ("validation", "predictions"):
            if (directory / name).exists():
                raise InputError(f"{directory} has {name} but no final checkpoint. Remove it to train the run again.")
        terms = Terms(minutes=budget.minutes, steps=budget.steps, mirroring=study.mirroring, on=hardware)
        record = RunRecord(terms=terms, inputs_digest=dataset.compute_run_digest(run, study.configuration))
        train_within_budget(trainer, record, run.seed, lambda: check_same_hardware(study, hardware))
    if not study.mirroring:
        trainer.inference_allowed_mirroring_axes = None
    (directory / "validation" / "summary.json").unlink(missing_ok=True)  # it marks a complete validation
    trainer.perform_actual_validation(save_probabilities=study.calibrate)


def _predict_scan_sets(study: Study, run: Run, scan_sets: Sequence[ScanSet], device: torch.device) -> None:
    directory = study.get_fold_directory(run)
    predictor = nnUNetPredictor(
        use_mirroring=study.mirroring,
        perform_everything_on_device=device.type == "cuda",
        device=device,
        allow_tqdm=False,
    )
    predictor.initialize_from_trained_model_folder(str(directory.parent), [run.fold])
    with _set_variable(CHECK_VARIABLE, "false"):  # these intensities were either checked or changed on purpose
        for scan_set in scan_sets:
            with create_directory_atomically(scan_set.get_prediction_directory(directory)) as staging:
                predictor.predict_from_files_sequential(str(scan_set.scans[run.fold]), str(staging))


@contextlib.contextmanager
def _set_variable(name: str, value: str) -> Iterator[None]:
    previous_value, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if previous_value is None else {name: previous_value})
