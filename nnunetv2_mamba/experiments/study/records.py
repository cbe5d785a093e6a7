"""Each run's budget.json, which says how far it has trained and under which conditions."""

import hashlib
import json
from pathlib import Path

from pydantic import BaseModel

from nnunetv2_mamba.experiments.study.design import Budget, Study
from nnunetv2_mamba.training.folds import find_checkpoints
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import read_json, write_json

RECORD_NAME = "budget.json"
STEP_CHECKPOINT_PREFIX = "checkpoint_step_"


class Terms(BaseModel):
    """The conditions that the runs of a study share."""

    minutes: float | None = None
    steps: int | None = None
    mirroring: bool
    on: str  # the result of `describe_device`


class RunRecord(BaseModel):
    """A run's state at its latest checkpoint. Stored files must stay readable: give a new field a default."""

    terms: Terms
    steps: int = 0
    seconds: float | None = None
    inputs_digest: str | None = None  # of the split and the plans
    parameters: int | None = None
    flops: int | None = None


def read_record(fold_directory: Path) -> RunRecord | None:
    """Read a run's record, or return None if it has not started."""
    path = fold_directory / RECORD_NAME
    return read_json(path, RunRecord, "a study's record of a run") if path.exists() else None


def write_record(record: RunRecord, fold_directory: Path) -> None:
    """Write a run's record atomically."""
    write_json(record.model_dump(exclude_none=True), fold_directory / RECORD_NAME)


def find_checkpoint(fold_directory: Path, stem: str) -> Path | None:
    """Find the checkpoint named `stem`, in either of nnU-Net's formats."""
    return next((path for path in find_checkpoints(fold_directory) if path.stem == stem), None)


def find_final_checkpoint(fold_directory: Path) -> Path | None:
    """Find a trained run's checkpoint. It may be incomplete until the step checkpoints have been removed."""
    is_training = any(fold_directory.glob(f"{STEP_CHECKPOINT_PREFIX}*"))
    return None if is_training else find_checkpoint(fold_directory, "checkpoint_final")


def compute_digest(content: object) -> str:
    """Compute a short hash of any value that `json.dumps` accepts."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]


def check_stored_run(study: Study, fold_directory: Path, inputs_digest: str) -> None:
    """Reject a fold that was trained under other conditions than the study's.

    Args:
        study: The requested study.
        fold_directory: A run's directory, which need not exist.
        inputs_digest: The digest of the run's current split and plans.
    """
    if not find_checkpoints(fold_directory):
        return
    if (record := read_record(fold_directory)) is None:
        problem = "by nnUNetv2_train, without a budget"
    elif (saved := Budget(record.terms.minutes, record.terms.steps)) != study.budget:
        problem = f"with {saved}, not {study.budget}"
    elif record.terms.mirroring != study.mirroring:
        problem = f"with mirroring={record.terms.mirroring}, not {study.mirroring}"
    elif record.inputs_digest not in (None, inputs_digest):
        problem = "with other plans or another splits_final.json than the dataset has now"
    else:
        return
    raise InputError(f"{fold_directory} was trained {problem}. Choose another output directory.")


def check_same_hardware(study: Study, hardware: str) -> None:
    """Reject spending a budget in minutes on other hardware than the study's earlier runs had.

    Args:
        study: The requested study.
        hardware: The result of `describe_device` for the run that is about to train.
    """
    for directory in map(study.get_fold_directory, study.runs if study.budget.minutes else ()):
        if (record := read_record(directory)) and record.steps and record.terms.on != hardware:
            raise InputError(
                f"{directory} was trained on {record.terms.on}, and this run would be on {hardware}, so equal "
                "minutes would not be equal budgets. Use the same hardware, or --steps with another output directory."
            )
