"""The preprocessed dataset of a study, and the checks that precede any training."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnunetv2.utilities.find_objects import recursive_find_trainer_class_by_name
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

from nnunetv2_mamba.experiments.study.design import Run, Study
from nnunetv2_mamba.experiments.study.records import check_stored_run, compute_digest
from nnunetv2_mamba.io.dataset_json import DatasetJson, read_dataset_json
from nnunetv2_mamba.io.model_directory import get_dataset_directory
from nnunetv2_mamba.training import splits
from nnunetv2_mamba.training.accelerated_trainer import AcceleratedTrainer
from nnunetv2_mamba.training.nnunet_compat import count_preprocessed_cases, nnUNetTrainer_SV
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import read_json


@dataclass(frozen=True)
class PreprocessedDataset:
    """A dataset's directory in nnUNet_preprocessed."""

    directory: Path

    @property
    def description(self) -> DatasetJson:
        """Its dataset.json."""
        return read_dataset_json(self.directory / "dataset.json")

    @property
    def references(self) -> Path:
        """The directory of its label files."""
        return self.directory / "gt_segmentations"

    def read_plans(self, name: str) -> PlansManager:
        """Read the plans called `name`."""
        return PlansManager(read_json(self.directory / f"{name}.json", dict[str, Any], "nnU-Net's plans"))

    def read_split(self, fold: int) -> dict[str, Any]:
        """Read a fold's "train" and "val" cases."""
        return read_json(self.directory / splits.SPLITS_FILE_NAME, list[dict[str, Any]], "nnU-Net's splits")[fold]

    def compute_run_digest(self, run: Run, configuration: str) -> str:
        """Compute a digest of the split and the plans that a run trains with."""
        split, plans = self.read_split(run.fold), self.read_plans(run.model.plans)
        entry = plans.get_configuration(configuration).configuration
        return compute_digest([sorted(split["train"]), sorted(split["val"]), entry])

    def find_raw_scans(self) -> dict[str, list[Path]]:
        """Find each case's files in nnUNet_raw, in channel order. Empty if the dataset is not there."""
        directory = get_dataset_directory("nnUNet_raw", self.directory.name)
        description = self.description
        if directory is None or not (directory if description.dataset else directory / "imagesTr").is_dir():
            return {}
        cases = get_filenames_of_train_images_and_targets(str(directory), description.model_dump(exclude_unset=True))
        return {str(case): list(map(Path, files["images"])) for case, files in cases.items()}


def check_study(study: Study, dataset: PreprocessedDataset) -> None:
    """Check every model, fold and stored run, so that a mistake does not surface after hours of training.

    This also creates splits_final.json if the dataset has none, so that all trainers share it.

    Args:
        study: The study, with the dataset's full name.
        dataset: Its dataset.
    """
    case_directories = [_check_model(study, dataset, *model) for model in study.models.values()]
    image_channel = int(dataset.description.prompt_channel == 0)
    for fold in study.folds:
        splits.prepare_splits_file(case_directories[0], image_channel, fold)
        split = dataset.read_split(fold)
        splits.check_split_is_disjoint(case_directories[0], image_channel, split["train"], split["val"])
    for run in study.runs:
        check_stored_run(study, study.get_fold_directory(run), dataset.compute_run_digest(run, study.configuration))
    if (study.robustness or study.external) and not dataset.find_raw_scans():
        raise InputError(f"--robustness and --external need the scans of {study.dataset} in nnUNet_raw")


def _check_model(study: Study, dataset: PreprocessedDataset, trainer_name: str, plans_name: str) -> Path:
    """Returns the directory of the model's preprocessed cases."""
    plans = dataset.read_plans(plans_name)
    if plans.plans_name != plans_name:  # nnU-Net names the model directory after the key, not the file
        raise InputError(f'"plans_name" in {plans_name}.json must be {plans_name!r}, not {plans.plans_name!r}')
    if study.configuration not in (available := plans.available_configurations):
        raise InputError(f"{plans_name} has no configuration {study.configuration}; it has {', '.join(available)}")
    configuration = plans.get_configuration(study.configuration)
    if configuration.previous_stage_name and (study.robustness or study.external):
        raise InputError(f"--robustness and --external do not support the cascade {study.configuration}")
    directory = dataset.directory / configuration.data_identifier
    if not count_preprocessed_cases(directory):
        raise InputError(f"{directory} has no cases; run nnUNetv2_preprocess with -plans_name {plans_name}")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            trainer = recursive_find_trainer_class_by_name(trainer_name)
    except RuntimeError as error:
        raise InputError(str(error)) from None
    if study.calibrate and issubclass(trainer, nnUNetTrainer_SV):
        raise InputError(f"--calibrate needs probabilities, which the streaming validation of {trainer_name} omits")
    if issubclass(trainer, AcceleratedTrainer):
        trainer.resolve_settings(plans.plans, study.configuration)
    return directory
