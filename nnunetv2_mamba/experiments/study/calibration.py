"""Calibrates every model of a study, and writes the masks that its calibrated scores come from."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunetv2_mamba.evaluation.calibrate import calibrate, get_patients, infer_organs
from nnunetv2_mamba.evaluation.search import Calibration, group_cases, list_organ_options
from nnunetv2_mamba.evaluation.settings import LesionRules, Objective
from nnunetv2_mamba.experiments.study.dataset import PreprocessedDataset
from nnunetv2_mamba.experiments.study.design import Study
from nnunetv2_mamba.io.discovery import find_images
from nnunetv2_mamba.io.model_directory import normalize_case_name

MASK_DIRECTORY_NAME = "calibrated"


def check_calibration(study: Study, dataset: PreprocessedDataset, scoring: Mapping[str, Any]) -> None:
    """Reject now what `calibrate` would reject after the training. `scoring` has keyword arguments of `evaluate`."""
    _get_objective(study, scoring)
    folds = {case: fold for fold in study.folds for case in dataset.read_split(fold)["val"]}
    group_cases(list(folds.values()), get_patients(dataset.description, folds))
    list_organ_options(dataset.description, find_organs(study, dataset, scoring))


def find_organs(study: Study, dataset: PreprocessedDataset, scoring: Mapping[str, Any]) -> list[str]:
    """Find the dataset's labels that are not calibrated. With `labels` in `scoring`, `organs` names other regions."""
    if scoring.get("organs") is not None and not scoring.get("labels"):
        return list(scoring["organs"])
    cases = {normalize_case_name(case) for fold in study.folds for case in dataset.read_split(fold)["val"]}
    references = [path for case, path in find_images(dataset.references).items() if case in cases]
    return infer_organs(dataset.description, references, scoring.get("workers"))


def calibrate_model(
    study: Study, model_directory: Path, organs: Sequence[str], scoring: Mapping[str, Any]
) -> Calibration:
    """Store a model's operating point, and write its held-out calibrated masks to `MASK_DIRECTORY_NAME`.

    Args:
        study: A study whose runs are complete.
        model_directory: One model of one seed.
        organs: The result of `find_organs`.
        scoring: Keyword arguments of `evaluate`.

    Returns:
        The result of `calibrate`.
    """
    output = model_directory / MASK_DIRECTORY_NAME
    if output.exists():  # from an earlier report, whose folds or objective may have differed
        shutil.rmtree(output)
    objective, workers = _get_objective(study, scoring), scoring.get("workers")
    return calibrate(model_directory, output, objective=objective, organs=organs, folds=study.folds, workers=workers)


def _get_objective(study: Study, scoring: Mapping[str, Any]) -> Objective:
    return Objective((scoring.get("rules") or LesionRules()).iou_threshold, study.max_false_positives)
