"""A trained model's directory: each fold's record of its cases and plans, and its out-of-fold predictions.

    Dataset001_Liver/PromptMambaTrainer__nnUNetPlans__3d_fullres/
        plans.json  dataset.json
        fold_0/fold_record.json  fold_0/validation/<case>.nii.gz

Stock trainers and format 1 models have no fold_record.json. For them, the dataset's splits_final.json stands in.
"""

import os
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, field_validator

from nnunetv2_mamba.io.discovery import find_images
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import read_json, write_json

FOLD_RECORD_NAME = "fold_record.json"
SPLITS_FILE_NAME = "splits_final.json"
# What nnU-Net's trainer logs for an overlapping split. It stores that fact nowhere else.
NNUNET_OVERLAP_WARNING = b"Some validation cases are also in the training set"

Splits = list[dict[str, list[str]]]  # splits_final.json: each fold's "train" and "val" cases


class FoldRecord(BaseModel, frozen=True):
    """What a fold was trained on. Unlike splits_final.json and the plans file, it does not change afterwards.

    The trainer writes it once, on global rank 0, when a fold starts at epoch 0 and before its first checkpoint.
    On every later entry (`--c`, `--val`) it compares its own values with the record, using `list_differences`.

    Attributes:
        training_cases: The first list that `do_split` returned. Stored sorted.
        validation_cases: The second list. For `fold_all` it equals `training_cases`.
        plans: The resolved plans and dataset.json values that determine a prediction (spacing, patch size,
            normalisation, architecture, labels), as JSON types. The trainer chooses the keys. `evaluate` and
            `add-prompts` require them to be equal in all folds, so values that may differ between folds (batch
            size, schedule) do not belong here.
    """

    format_version: Literal[1] = 1
    training_cases: list[str]
    validation_cases: list[str]
    plans: dict[str, Any]

    @field_validator("training_cases", "validation_cases")
    @classmethod
    def _sort_cases(cls, cases: list[str]) -> list[str]:
        return sorted(map(normalize_case_name, cases))


@dataclass(frozen=True)
class OutOfFoldPrediction:
    """A case's prediction by a fold that was not trained on it."""

    path: Path
    fold: int


class _Plans(BaseModel):
    dataset_name: str


def write_fold_record(record: FoldRecord, fold_directory: Path) -> None:
    """Write a fold's record atomically. See `FoldRecord` for when.

    Args:
        record: The fold's cases and plans.
        fold_directory: The existing `fold_N` or `fold_all` directory.
    """
    write_json(record.model_dump(mode="json"), fold_directory / FOLD_RECORD_NAME)


def read_fold_record(fold_directory: Path) -> FoldRecord | None:
    """Read a fold's record.

    Args:
        fold_directory: A `fold_N` or `fold_all` directory.

    Returns:
        The record, or None if the fold has none: it has not started, or is a stock or format 1 fold.

    Raises:
        InputError: If the file is damaged or has a newer format.
    """
    path = fold_directory / FOLD_RECORD_NAME
    return read_json(path, FoldRecord, "a fold record") if path.is_file() else None


def list_differences(saved: FoldRecord, requested: FoldRecord) -> list[str]:
    """Compare two fold records.

    Args:
        saved: The record on disk.
        requested: The values of the current run.

    Returns:
        One line per difference, such as "plans.spacing: saved=[1, 1], requested=[2, 2]". Empty if they are equal.
    """
    differences = []
    for name in ("training_cases", "validation_cases"):
        before, after = set(getattr(saved, name)), set(getattr(requested, name))
        changes = {"added": after - before, "removed": before - after}
        differences += [f"{name}: {verb} {format_truncated_list(cases)}" for verb, cases in changes.items() if cases]
    plans = (record.model_dump(mode="json")["plans"] for record in (saved, requested))  # tuples become lists
    return differences + [
        f"{key}: saved={before!r}, requested={after!r}" for key, before, after in _find_changed_values("plans", *plans)
    ]


def normalize_case_name(name: str) -> str:
    """Normalise a case name from a JSON file as `discovery.split_extension` does a file name.

    Args:
        name: The case name.

    Returns:
        Its NFC form.
    """
    return unicodedata.normalize("NFC", name)


def read_dataset_name(directory: Path) -> str:
    """Read the name of the dataset that a model was trained on.

    Args:
        directory: A model directory, or a prediction directory, to which nnU-Net copies plans.json.

    Returns:
        A name such as "Dataset001_Liver".
    """
    return read_json(directory / "plans.json", _Plans, "a trained model's plans").dataset_name


def get_dataset_directory(root_variable: str, dataset_name: str) -> Path | None:
    """Locate a dataset under one of nnU-Net's root directories.

    Args:
        root_variable: "nnUNet_raw", "nnUNet_preprocessed" or "nnUNet_results".
        dataset_name: A name such as "Dataset001_Liver".

    Returns:
        The absolute path, which need not exist, or None if the environment variable is not set.
    """
    root = os.environ.get(root_variable)
    return Path(root, dataset_name).absolute() if root else None


def list_dataset_directories(root_variable: str) -> list[Path]:
    """List the datasets under one of nnU-Net's root directories.

    Args:
        root_variable: "nnUNet_raw", "nnUNet_preprocessed" or "nnUNet_results".

    Returns:
        Their absolute paths, sorted. Empty if the environment variable is not set.
    """
    root = os.environ.get(root_variable)
    return sorted(path for path in Path(root).absolute().glob("Dataset*") if path.is_dir()) if root else []


def find_splits_file(dataset_name: str, raw_directory: Path | None = None) -> Path | None:
    """Find the splits_final.json that nnU-Net trains with: the preprocessed dataset's, else the raw dataset's.

    Args:
        dataset_name: A name such as "Dataset001_Liver".
        raw_directory: The raw dataset's directory. By default, the one in nnUNet_raw.

    Returns:
        The file, or None if there is none.
    """
    directories = (
        get_dataset_directory("nnUNet_preprocessed", dataset_name),
        raw_directory or get_dataset_directory("nnUNet_raw", dataset_name),
    )
    return next(filter(Path.is_file, [directory / SPLITS_FILE_NAME for directory in directories if directory]), None)


def read_splits(dataset_name: str, raw_directory: Path | None = None) -> Splits | None:
    """Read the file that `find_splits_file` finds.

    Args:
        dataset_name: A name such as "Dataset001_Liver".
        raw_directory: The raw dataset's directory. By default, the one in nnUNet_raw.

    Returns:
        Each fold's "train" and "val" cases, or None if there is no file.

    Raises:
        InputError: If the file is damaged, or a fold lacks one of those lists.
    """
    if (path := find_splits_file(dataset_name, raw_directory)) is None:
        return None
    splits = read_json(path, Splits, "nnU-Net's splits_final.json")
    if not all({"train", "val"} <= split.keys() for split in splits):
        raise InputError(f'{path}: every fold needs "train" and "val"')
    return splits


def find_training_cases(dataset_name: str) -> set[str]:
    """List the cases that a dataset's models may have been trained on.

    Args:
        dataset_name: A name such as "Dataset001_Liver".

    Returns:
        The cases in its splits_final.json and in the records of its folds in nnUNet_results.
    """
    splits = read_splits(dataset_name) or []
    cases = {normalize_case_name(case) for split in splits for case in split["train"] + split["val"]}
    results = get_dataset_directory("nnUNet_results", dataset_name)
    for record in map(read_fold_record, results.glob("*/fold_*") if results else ()):
        cases.update(record.training_cases if record else ())
    return cases


def find_folds(model_directory: Path) -> dict[int, Path]:
    """List the numbered folds of a model. `fold_all` is not one.

    Args:
        model_directory: The directory that contains `fold_0`, `fold_1`, ...

    Returns:
        The fold directories by number, sorted.
    """
    paths = [path for path in model_directory.glob("fold_*") if re.fullmatch("fold_[0-9]+", path.name)]
    return dict(sorted((int(path.name.removeprefix("fold_")), path) for path in paths if path.is_dir()))


def find_out_of_fold_predictions(
    model_directory: Path, folds: Collection[int] | None = None
) -> dict[str, OutOfFoldPrediction]:
    """Collect the validation predictions of a model's folds, and verify that each is held out.

    Args:
        model_directory: The directory that contains `fold_0`, `fold_1`, ...
        folds: The folds to read. By default, all that have a `validation` directory.

    Returns:
        The predictions by case name.

    Raises:
        InputError: If a requested fold has no predictions, a fold's predictions are not exactly its validation
            cases, a fold was trained on one of them, two folds predict one case, or the folds' plans differ.
    """
    validated = {fold: path for fold, path in find_folds(model_directory).items() if (path / "validation").is_dir()}
    if not validated or set(folds or ()) - validated.keys():
        raise InputError(
            f"{model_directory}: the folds with validation predictions are {list(validated) or 'none'} (fold_all has "
            "no held-out cases); name the model directory in nnUNet_results, and finish the training or run "
            "nnUNetv2_train with --val"
        )
    selected = {fold: validated[fold] for fold in sorted(folds or validated)}
    records = {fold: record for fold, path in selected.items() if (record := read_fold_record(path))}
    _check_same_plans(model_directory, records)
    needs_splits = selected.keys() - records.keys() and (model_directory / "plans.json").is_file()
    splits = read_splits(read_dataset_name(model_directory)) if needs_splits else None

    predictions: dict[str, OutOfFoldPrediction] = {}
    for fold, fold_directory in selected.items():
        paths = find_images(fold_directory / "validation")
        if record := records.get(fold):
            split = {"train": record.training_cases, "val": record.validation_cases}
            _check_held_out(fold_directory, paths.keys(), split, FOLD_RECORD_NAME)
        elif any(NNUNET_OVERLAP_WARNING in log.read_bytes() for log in fold_directory.glob("training_log_*.txt")):
            raise InputError(f"{fold_directory}: by its training log, some validation cases are not out of fold")
        elif splits and fold < len(splits):
            _check_held_out(fold_directory, paths.keys(), splits[fold], SPLITS_FILE_NAME)
        for case, path in paths.items():
            if (first := predictions.setdefault(case, OutOfFoldPrediction(path, fold))).fold != fold:
                raise InputError(f"{model_directory}: folds {first.fold} and {fold} both contain {case}")
    return predictions


def is_validation_directory(directory: Path) -> bool:
    """Test whether a directory is where nnU-Net wrote a fold's validation predictions.

    Args:
        directory: A resolved path.

    Returns:
        True for `fold_N/validation` and `fold_all/validation`.
    """
    return directory.name == "validation" and bool(re.fullmatch("fold_([0-9]+|all)", directory.parent.name))


def check_validation_directory(directory: Path) -> None:
    """Verify that one fold's validation predictions are held out, as `find_out_of_fold_predictions` does.

    Args:
        directory: A path for which `is_validation_directory` is true.
    """
    fold = directory.parent.name.removeprefix("fold_")
    if fold == "all":
        raise InputError(f"{directory}: fold_all was trained on these cases, so its predictions are not out of fold")
    find_out_of_fold_predictions(directory.parents[1], [int(fold)])


def _check_held_out(
    fold_directory: Path, predicted_cases: Collection[str], split: dict[str, list[str]], source: str
) -> None:
    directory, predicted = fold_directory / "validation", set(predicted_cases)
    training, validation = (set(map(normalize_case_name, cases)) for cases in (split["train"], split["val"]))
    if overlap := predicted & training:
        raise InputError(
            f"{directory}: {source} lists {format_truncated_list(overlap)} among the fold's training cases, "
            "so these predictions are not out of fold"
        )
    if missing := validation - predicted:
        raise InputError(
            f"{directory} has no prediction for {format_truncated_list(missing)}, which {source} lists among the "
            "fold's validation cases; run nnUNetv2_train with --val"
        )
    if unexpected := predicted - validation:
        raise InputError(
            f"{directory} contains {format_truncated_list(unexpected)}, which {source} does not list among the "
            "fold's validation cases; move those files away"
        )


def _check_same_plans(model_directory: Path, records: dict[int, FoldRecord]) -> None:
    folds = list(records)
    for fold in folds[1:]:
        for key, first, other in _find_changed_values("plans", records[folds[0]].plans, records[fold].plans):
            raise InputError(
                f"{model_directory}: folds {folds[0]} and {fold} were trained with different plans "
                f"({key}: {first!r} against {other!r}), so they are not folds of one model"
            )


def _find_changed_values(key: str, first: Any, second: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key and both values wherever two nested dictionaries differ."""
    if isinstance(first, dict) and isinstance(second, dict):
        for child in first | second:
            yield from _find_changed_values(f"{key}.{child}", first.get(child), second.get(child))
    elif first != second:
        yield key, first, second
