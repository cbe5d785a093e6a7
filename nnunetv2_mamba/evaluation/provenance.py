"""Reads the JSON files beside scans and predictions: their dataset, their prompts, and a prediction's input."""

import os
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from nnunetv2_mamba.io.dataset_json import DatasetJson, PromptsJson, read_dataset_json
from nnunetv2_mamba.utils.files import read_json


class PredictionInput(NamedTuple):
    """The scans that a directory of predictions was made from."""

    directory: Path | None  # None if nnU-Net's record does not determine it, or it no longer exists
    candidates: list[Path]  # every existing directory that the record is consistent with


class _PredictionArguments(BaseModel):
    """predict_from_raw_data_args.json. The command passes directories; the Python API can pass files per case."""

    list_of_lists_or_source_folder: str | list[list[str]] | None = None
    output_folder_or_list_of_truncated_output_files: str | list[str] | None = None


def find_dataset_json(*directories: Path) -> DatasetJson | None:
    """Read the first dataset.json that exists.

    Args:
        directories: The directories to search, in order.

    Returns:
        Its content, or None if no directory has one.
    """
    paths = (directory / "dataset.json" for directory in directories)
    return next((read_dataset_json(path) for path in paths if path.is_file()), None)


def find_model_dataset_json(prediction_directory: Path) -> DatasetJson | None:
    """Read the dataset.json of the model that made some predictions.

    Args:
        prediction_directory: nnU-Net's output directory, a model directory, or a fold's `validation` directory.

    Returns:
        The copy that nnU-Net left there or in the model directory, or None.
    """
    models = [directory for directory in prediction_directory.parents[:2] if any(directory.glob("fold_*"))]
    return find_dataset_json(prediction_directory, *models)


def find_raw_dataset_json(directory: Path) -> DatasetJson | None:
    """Read the dataset.json that describes a directory of scans or labels.

    Args:
        directory: Any directory. Its parent counts too if it is named like imagesTr, labelsTs or gt_segmentations.

    Returns:
        The file's content, or None.
    """
    is_in_dataset = directory.name.startswith(("images", "labels", "gt_segmentations"))
    return find_dataset_json(directory, *([directory.parent] if is_in_dataset else []))


def find_prompts_json(scan_directory: Path) -> PromptsJson:
    """Read which channel of some scans is a prompt, and whether it is an oracle.

    Args:
        scan_directory: A directory of scans.

    Returns:
        Its prompts.json, or else the same keys of its dataset.json, or else the defaults.
    """
    if (path := scan_directory / "prompts.json").is_file():
        return read_json(path, PromptsJson, "a record of prompts")
    return find_raw_dataset_json(scan_directory) or PromptsJson()


def find_prediction_input(prediction_directory: Path) -> PredictionInput:
    """Locate the scans that nnUNetv2_predict read. Streaming prediction records no input.

    nnU-Net records both paths as they were typed, but not its working directory. That follows from a relative output
    path. A relative input with an absolute output is ambiguous, and gives only candidates.

    Args:
        prediction_directory: The absolute path of the predictions.

    Returns:
        The input directory, as far as it is known.
    """
    path = prediction_directory / "predict_from_raw_data_args.json"
    if not path.is_file():
        return PredictionInput(None, [])
    arguments = read_json(path, _PredictionArguments, "nnU-Net's record of a prediction")
    source = _get_directory(arguments.list_of_lists_or_source_folder)
    output = _get_directory(arguments.output_folder_or_list_of_truncated_output_files)
    if source is None:
        return PredictionInput(None, [])
    directory = source if source.is_absolute() else _resolve_against_output(source, output, prediction_directory)
    if directory and directory.is_dir():
        return PredictionInput(directory, [directory])
    candidates = [base / source for base in [*prediction_directory.parents, Path.cwd()]]
    return PredictionInput(None, [candidate for candidate in candidates if candidate.is_dir()])


def _get_directory(argument: str | list[str] | list[list[str]] | None) -> Path | None:
    """The directory itself, or that of the first file in a list."""
    if isinstance(argument, str):
        return Path(os.path.normpath(argument))
    if not argument or not (first := argument[0]):
        return None
    return Path(os.path.normpath(first if isinstance(first, str) else first[0])).parent


def _resolve_against_output(source: Path, output: Path | None, prediction_directory: Path) -> Path | None:
    """Resolve `source` in the working directory in which the relative path `output` names `prediction_directory`."""
    if output is None or output.is_absolute():
        return None
    source_parts, output_parts = source.parts, output.parts
    while source_parts[:1] == output_parts[:1] == ("..",):
        source_parts, output_parts = source_parts[1:], output_parts[1:]
    depth = len(prediction_directory.parts) - len(output_parts)
    if prediction_directory.parts[depth:] != output_parts:  # the predictions have moved, or ".." remains
        return None
    return Path(*prediction_directory.parts[:depth], *source_parts).resolve()
