"""Locates and reads datasets in nnU-Net's raw layout."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunetv2.paths import nnUNet_raw

from nnunetv2_mamba.datasets.splits import find_bids_subject
from nnunetv2_mamba.io.dataset_json import DatasetJson, read_dataset_json
from nnunetv2_mamba.io.discovery import find_images, find_scans
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list

Scans = Mapping[str, Mapping[int, Path]]  # case: channel index: file


@dataclass(frozen=True)
class RawDataset:
    """The training files of a dataset."""

    directory: Path
    dataset_json: DatasetJson
    scans: Scans
    labels: dict[str, Path]

    @property
    def title(self) -> str:
        """The directory's name without its "Dataset003_" prefix."""
        return re.sub(r"^Dataset\d+_", "", self.directory.name)

    @property
    def patients(self) -> dict[str, str]:
        """The patient of each case for which dataset.json or a BIDS-style name gives one."""
        recorded = self.dataset_json.case_patients
        return {case: patient for case in self.scans if (patient := recorded.get(case) or find_bids_subject(case))}

    def require_complete(self) -> None:
        """Raise an `InputError` unless every case has all channels and a label file."""
        require_channels(self.scans, sorted(self.dataset_json.channel_names))
        if unlabelled := self.scans.keys() - self.labels.keys():
            raise InputError(f"{self.directory}: no label file for {format_truncated_list(unlabelled)}")


def read_dataset(directory: Path) -> RawDataset:
    """Read a dataset's dataset.json and list its training files.

    Args:
        directory: The dataset's directory.

    Returns:
        The dataset, with absolute paths. No image is opened.
    """
    directory = Path(os.path.abspath(directory))
    dataset_json = read_dataset_json(path := directory / "dataset.json")
    missing_keys = [key for key in ("channel_names", "file_ending") if not getattr(dataset_json, key)]
    if missing_keys := missing_keys + (["numTraining"] if dataset_json.numTraining is None else []):
        raise InputError(f"{path}: nnU-Net requires the keys {', '.join(missing_keys)}")
    if dataset_json.dataset is None:
        scans, labels = find_scans(directory / "imagesTr"), find_images(directory / "labelsTr")
        return RawDataset(directory, dataset_json, scans, labels)
    from nnunetv2.utilities.utils import get_filenames_of_train_images_and_targets

    files = get_filenames_of_train_images_and_targets(str(directory), dataset_json.model_dump())
    scans = {case: dict(enumerate(map(Path, paths["images"]))) for case, paths in files.items()}
    return RawDataset(directory, dataset_json, scans, {case: Path(paths["label"]) for case, paths in files.items()})


def require_channels(scans: Scans, expected: Sequence[int]) -> None:
    """Raise an `InputError` unless every case has exactly the expected channel files.

    Args:
        scans: The files by case and channel index.
        expected: The channel indices, which must count from 0 without gaps.
    """
    for case, channels in scans.items():
        if sorted(channels) != list(range(len(expected))) or sorted(channels) != list(expected):
            directory = next(iter(channels.values())).parent
            raise InputError(f"{directory}: {case} has channels {sorted(channels)}, not 0 to {len(expected) - 1}")


def locate_dataset(dataset: str) -> Path:
    """Resolve a dataset argument.

    Args:
        dataset: A dataset's number or name in nnUNet_raw, or the path of a directory.

    Returns:
        The directory.
    """
    is_number = dataset.isdecimal()
    if not is_number and Path(dataset).is_dir():
        return Path(dataset)
    if not is_number and not re.fullmatch(r"Dataset\d+_[^/\\]+", dataset):
        raise InputError(f"{dataset}: no such directory")
    prefix = f"Dataset{int(dataset):03d}_" if is_number else None
    matches = [path for path in _get_raw_root().iterdir() if path.name == dataset or path.name[:11] == prefix]
    if len(matches := [path for path in matches if path.is_dir()]) != 1:
        raise InputError(f"{_get_raw_root()} contains {len(matches)} datasets that match {dataset}")
    return matches[0]


def make_dataset_path(number: int, title: str) -> Path:
    """Choose the directory of a new dataset, without creating it.

    Args:
        number: The dataset's number. It must be unused, or nnU-Net would attribute old results to the new dataset.
        title: The part of the name after the number.

    Returns:
        The directory in nnUNet_raw.
    """
    from nnunetv2.utilities.dataset_name_id_conversion import find_candidate_datasets

    if not 1 <= number <= 999:
        raise InputError(f"a dataset's number lies between 1 and 999, not {number}")
    if not re.fullmatch(r"[\w .+-]*\w", title):
        raise InputError(f"{title!r} cannot name a dataset; use letters, digits, _ and -")
    if len(existing := find_candidate_datasets(number)):
        raise InputError(
            f"the number {number} is used by {existing[0]} in nnUNet_raw, nnUNet_preprocessed or nnUNet_results; "
            "choose another"
        )
    return _get_raw_root() / f"Dataset{number:03d}_{title}"


def _get_raw_root() -> Path:
    if not nnUNet_raw.get():
        raise InputError("the environment variable nnUNet_raw is not set; set it to the directory for datasets")
    return Path(nnUNet_raw)
