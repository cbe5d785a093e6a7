"""Rejects nnU-Net predictions whose model saw the labels of the scans that they would prompt.

The evidence is what nnU-Net leaves beside predictions. nnUNetv2_predict and nnUNetv2_predict_streaming both write
plans.json and dataset.json; nnUNetv2_ensemble writes only dataset.json.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.dataset_json import PromptsJson
from nnunetv2_mamba.io.discovery import find_scans
from nnunetv2_mamba.io.images import read_channels, read_header
from nnunetv2_mamba.io.model_directory import (
    check_validation_directory,
    find_out_of_fold_predictions,
    find_training_cases,
    get_dataset_directory,
    is_validation_directory,
    list_dataset_directories,
    read_dataset_name,
)
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import read_json
from nnunetv2_mamba.utils.parallel import map_cases


def check_not_oracle_model(directory: Path) -> None:
    """Reject a model that was trained with oracle prompts, since its predictions derive from the labels.

    Args:
        directory: A model directory or a prediction directory.
    """
    path = directory / "dataset.json"
    if path.is_file() and read_json(path, PromptsJson, "nnU-Net's dataset.json").prompt_is_oracle:
        raise InputError(f"{directory}: its model was given prompts made from the labels; only --oracle accepts these")


def check_masks_held_out(
    mask_directory: Path, scans: Mapping[str, Path], dataset_directory: Path | None, num_workers: int | None
) -> None:
    """Reject masks that an nnU-Net model predicted for its own training cases.

    Args:
        mask_directory: The directory of masks. Without nnU-Net's JSON files it passes.
        scans: The first channel of each case to prompt.
        dataset_directory: The dataset whose training cases these are, or None for new scans.
        num_workers: The number of processes, or None for the default.
    """
    directory = mask_directory.resolve()
    if is_validation_directory(directory):
        check_not_oracle_model(directory.parents[1])
        return check_validation_directory(directory)
    check_not_oracle_model(directory)
    # nnUNetv2_find_best_configuration copies and ensembles validation predictions, then postprocesses them.
    results = directory.parent if directory.name == "postprocessed" else directory
    if results.name.startswith("crossval_results_folds_"):
        check_not_oracle_model(results.parent)
        find_out_of_fold_predictions(results.parent)
    elif not (results.name.startswith("ensemble___") and results.parent.name == "ensembles"):
        for name in _identify_training_datasets(directory, dataset_directory):
            if cases := _find_in_sample_cases(name, scans, dataset_directory, num_workers):
                raise InputError(
                    f"{directory}: predicted by a model of {name}, which was trained on these cases "
                    f"({format_truncated_list(cases)}); use --out-of-fold, or a fold's validation directory as --masks"
                )


def _identify_training_datasets(mask_directory: Path, dataset_directory: Path | None) -> list[str]:
    if (mask_directory / "plans.json").is_file():
        return [read_dataset_name(mask_directory)]
    if not (mask_directory / "dataset.json").is_file():
        return []
    content, names = read_json(mask_directory / "dataset.json", dict), []
    for directory in [*list_dataset_directories("nnUNet_raw"), *filter(None, [dataset_directory])]:
        with suppress(OSError, ValueError):  # an unrelated dataset may be incomplete
            if json.loads((directory / "dataset.json").read_bytes()) == content:
                names.append(directory.name)
    return names


def _find_in_sample_cases(
    training_dataset: str, scans: Mapping[str, Path], dataset_directory: Path | None, num_workers: int | None
) -> set[str]:
    """Names identify cases only between datasets: new scans often reuse names such as `case_001`."""
    if dataset_directory and dataset_directory.name == training_dataset:
        return set(scans)
    if dataset_directory and (cases := find_training_cases(training_dataset) & scans.keys()):
        return cases
    raw_directory = get_dataset_directory("nnUNet_raw", training_dataset)
    if not (raw_directory and (raw_directory / "imagesTr").is_dir()):
        return set()
    training_scans = [files[min(files)] for files in find_scans(raw_directory / "imagesTr").values()]
    sizes = {path: read_header(path).size for path in [*scans.values(), *training_scans]}
    shared_sizes = {sizes[path] for path in scans.values()} & {sizes[path] for path in training_scans}
    digests = _hash_scans([path for path, size in sizes.items() if size in shared_sizes], num_workers)
    training_digests = {digests[path] for path in training_scans if path in digests}
    return {case for case, path in scans.items() if digests.get(path) in training_digests}


def _hash_scans(paths: Collection[Path], num_workers: int | None) -> dict[Path, bytes]:
    return dict(zip(paths, map_cases(_hash_scan, [(path,) for path in paths], num_workers, "Hashing"), strict=True))


def _hash_scan(path: Path) -> bytes:
    """A digest of the intensities that is independent of the file's format and data type."""
    digest, image = hashlib.sha256(), read_channels(path)[0]
    for plane in sitk.GetArrayViewFromImage(image):
        digest.update(plane.astype(np.float32))
    return digest.digest()
