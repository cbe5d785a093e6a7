"""Chooses and stores a model's operating point, from its folds' validation probabilities."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnunetv2_mamba.evaluation.cases import Case, find_evaluation_set
from nnunetv2_mamba.evaluation.checkpoints import FINAL_CHECKPOINT, compute_weights_digest
from nnunetv2_mamba.evaluation.operating_point import OperatingPoint, write_operating_point
from nnunetv2_mamba.evaluation.organs import is_organ_label
from nnunetv2_mamba.evaluation.outputs import create_output_directory
from nnunetv2_mamba.evaluation.probabilities import compute_label_map
from nnunetv2_mamba.evaluation.probability_files import (
    ProbabilityReader,
    create_probability_reader,
    get_probabilities_path,
)
from nnunetv2_mamba.evaluation.regions import select_regions
from nnunetv2_mamba.evaluation.scoring import read_label_maps
from nnunetv2_mamba.evaluation.search import ArrayCase, Calibration, Criteria, search_operating_point
from nnunetv2_mamba.evaluation.settings import Objective
from nnunetv2_mamba.evaluation.volumes import Volume
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.io.discovery import find_images
from nnunetv2_mamba.io.geometry import make_image_like
from nnunetv2_mamba.io.images import read_header, read_labels, write_image
from nnunetv2_mamba.io.model_directory import find_folds, normalize_case_name, read_dataset_name
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import write_json
from nnunetv2_mamba.utils.parallel import map_cases


@dataclass(frozen=True)
class _StoredCase:
    files: Case
    reader: ProbabilityReader
    fold: int
    patient: str | None

    def load(self) -> ArrayCase:
        reference, prediction = read_label_maps(self.files)
        select_regions(None, self.reader.dataset).get_regions(reference)  # rejects values that the model lacks
        probabilities = self.reader.read(self.files.prediction, prediction)
        return ArrayCase(probabilities, reference.array, reference.voxel_cm3 * 1000)


def calibrate(
    model_directory: Path | str,
    output: Path | str | None = None,
    *,
    objective: Objective | None = None,
    organs: Sequence[str] | None = None,
    folds: Collection[int] | None = None,
    reference: Path | str | None = None,
    checkpoint_name: str = FINAL_CHECKPOINT,
    dry_run: bool = False,
    workers: int | None = None,
) -> Calibration:
    """Choose an operating point, and store it in the model's plans.json.

    Args:
        model_directory: A model in nnUNet_results whose folds were validated with `--npz`.
        output: A new directory for each case's mask at the operating point that was chosen without it.
        objective: What to optimise. By default, lesion F1 at an IoU above 0.5.
        organs: The labels that are not lesions. By default they are inferred as in `evaluate`.
        folds: The folds to use. By default, all that are validated.
        reference: The directory of reference labels. By default, the dataset's.
        checkpoint_name: The checkpoint that the validation used.
        dry_run: Do not store the operating point.
        workers: The number of processes.

    Returns:
        The stored criteria, and held-out scores with and without calibration.

    Raises:
        InputError: If a fold has no probabilities, or a file is damaged or inconsistent. The model is then unchanged.
    """
    model_directory = Path(model_directory).resolve()
    fold_directories = find_folds(model_directory)
    if not fold_directories:
        raise InputError(
            f"{model_directory} has no fold_0, fold_1, ...; name a model directory in nnUNet_results "
            "(fold_all has no held-out cases)"
        )
    _check_probabilities_exist(model_directory, fold_directories, folds)
    evaluation_set = find_evaluation_set(
        None if reference is None else Path(reference).resolve(),
        model_directory,
        images=None,
        labels=None,
        ignore_label=None,
        folds=folds,
        predicted_only=True,
    )
    reader = create_probability_reader(evaluation_set.cases[0].prediction.parent)
    if reader is None:
        raise InputError(f"{model_directory} has no dataset.json")
    patients = get_patients(reader.dataset, [case.name for case in evaluation_set.cases])
    cases = [
        _StoredCase(case, reader, case.fold or 0, patient)
        for case, patient in zip(evaluation_set.cases, patients, strict=True)
    ]
    digests = {
        fold: compute_weights_digest(fold_directories[fold], checkpoint_name)
        for fold in sorted({case.fold for case in cases})
        if not dry_run
    }
    if organs is None:
        organs = infer_organs(reader.dataset, [case.files.reference for case in cases], workers)
    with create_output_directory(output, None, "calibrate", {}) as directory:
        result = search_operating_point(cases, reader.dataset, organs, objective, workers=workers)
        if directory:
            jobs = [(*pair, directory) for pair in zip(cases, result.held_out_criteria, strict=True)]
            map_cases(_write_mask, jobs, workers, "Writing")
            write_json(reader.dataset.model_dump(mode="json", exclude_unset=True), directory / "dataset.json")
    if not dry_run:
        write_operating_point(OperatingPoint(criteria=result.criteria, weights_digests=digests), model_directory)
    return replace(result, notes=evaluation_set.notes + result.notes)


def get_patients(dataset: DatasetJson, case_names: Iterable[str]) -> list[str | None]:
    """Get each case's patient, or None where `case_patients` in dataset.json does not name one."""
    patients = {normalize_case_name(case): patient for case, patient in dataset.case_patients.items()}
    return [patients.get(normalize_case_name(case)) for case in case_names]


def infer_organs(dataset: DatasetJson, references: Sequence[Path], num_workers: int | None) -> list[str]:
    """Infer which of a dataset's labels are organs, as `evaluate` does.

    Args:
        dataset: The model's dataset.json.
        references: The reference label files.
        num_workers: The number of processes, or None for the default.

    Returns:
        The organs' names.
    """
    volumes = map_cases(_measure_regions, [(path, dataset) for path in references], num_workers, "Reading labels")
    return [name for name in dataset.regions if is_organ_label(name, min(each[name] for each in volumes))]


def has_probabilities(fold_directory: Path) -> bool:
    """Test whether a fold has validation masks, and probabilities for each of them."""
    try:
        masks = find_images(fold_directory / "validation")
    except InputError:
        return False
    return all(get_probabilities_path(path).is_file() for path in masks.values())


def _check_probabilities_exist(
    model_directory: Path, fold_directories: dict[int, Path], folds: Collection[int] | None
) -> None:
    validated = [fold for fold, path in fold_directories.items() if (path / "validation").is_dir()]
    selected = fold_directories.keys() & (folds or validated or fold_directories)
    missing = [fold for fold in sorted(selected) if not has_probabilities(fold_directories[fold])]
    if not missing:
        return
    trainer, _, suffix = model_directory.name.partition("__")
    plans, _, configuration = suffix.rpartition("__")
    dataset = read_dataset_name(model_directory)
    commands = [
        f"nnUNet_results={shlex.quote(str(model_directory.parents[1]))} "
        + shlex.join(["nnUNetv2_train", dataset, configuration or "CONFIGURATION", str(fold)])
        + f" -tr {shlex.quote(trainer)} -p {shlex.quote(plans or 'PLANS')} --val --npz"
        for fold in missing
    ]
    problem = (
        f"{model_directory}: folds {missing} have no validation probabilities (.npz). These commands write them "
        "without training; add `-device cpu` if there is no GPU:"
    )
    raise InputError("\n  ".join([problem, *commands]))


def _measure_regions(path: Path, dataset: DatasetJson) -> dict[str, float]:
    """The volume of each label or region in cm3."""
    volume = Volume.from_image(read_labels(path), str(path))
    _, lengths, values = volume.encode_runs()
    return {name: lengths[np.isin(values, each)].sum() * volume.voxel_cm3 for name, each in dataset.regions.items()}


def _write_mask(case: _StoredCase, criteria: Criteria, directory: Path) -> None:
    arrays, reference = case.load(), case.files.reference
    labels = compute_label_map(arrays.probabilities, case.reader.dataset, arrays.voxel_mm3, criteria)
    header = read_header(reference)
    write_image(
        make_image_like(labels.reshape(header.size[::-1]), header), directory / reference.name, template=reference
    )
