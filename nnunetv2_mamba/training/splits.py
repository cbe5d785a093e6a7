"""Creates and checks splits_final.json at training time, from the preprocessed cases."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class

from nnunetv2_mamba.datasets.splits import (
    Splits,
    assign_folds,
    compute_fingerprint,
    find_bids_subject,
    group_cases,
    make_splits,
)
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import read_json, write_json

SPLITS_FILE_NAME = "splits_final.json"


def find_related_cases(preprocessed_directory: Path, image_channel: int) -> list[list[str]]:
    """Group the cases that have identical voxels or belong to one BIDS subject.

    Args:
        preprocessed_directory: A configuration's preprocessed cases.
        image_channel: The channel to compare.

    Returns:
        Sorted groups that cover every case. A case without relatives is a group of one.
    """
    dataset = infer_dataset_class(str(preprocessed_directory))(str(preprocessed_directory))
    # A blosc2 case of shape (channels, z, y, x) is decompressed on indexing, so one slice of each is cheap to read.
    slice_fingerprints = {}
    for case in dataset.identifiers:
        image = dataset.load_case(case)[0]
        slice_fingerprints[case] = f"{image.shape} {compute_fingerprint(image[image_channel, image.shape[1] // 2])}"
    fingerprints = {}
    for candidates in group_cases(dataset.identifiers, slice_fingerprints):
        for case in candidates if len(candidates) > 1 else ():
            voxels = dataset.load_case(case)[0][image_channel]
            if voxels.min() < voxels.max():  # blank images are equal without being copies
                fingerprints[case] = compute_fingerprint(voxels)
    subjects = {case: find_bids_subject(case) for case in dataset.identifiers}
    return group_cases(sorted(dataset.identifiers), fingerprints, subjects)


def prepare_splits_file(preprocessed_directory: Path, image_channel: int, fold: int) -> None:
    """Create the dataset's splits_final.json if it is missing, and require that it defines `fold`.

    If no cases are related, the new file equals the one that nnU-Net would write.

    Args:
        preprocessed_directory: A configuration's preprocessed cases. The file is in its parent directory.
        image_channel: The channel by which identical scans are found.
        fold: The requested fold. nnU-Net would draw a random split for one that the file lacks.
    """
    path = preprocessed_directory.parent / SPLITS_FILE_NAME
    if not path.exists():  # otherwise the directory may be read-only
        with FileLock(path.with_name(".splits.lock")):
            if not path.exists():
                write_json(_make_grouped_splits(preprocessed_directory, image_channel), path)
    fold_count = len(read_json(path, list[Any], "nnU-Net's splits"))
    if fold not in range(fold_count):
        raise InputError(f"fold={fold} is not in {path}, which defines the folds 0 to {fold_count - 1}.")


def _make_grouped_splits(preprocessed_directory: Path, image_channel: int) -> Splits:
    groups = find_related_cases(preprocessed_directory, image_channel)
    if len(groups) < 2:
        raise InputError(f"All cases in {preprocessed_directory} are one scan or subject. Train the fold `all`.")
    return make_splits(assign_folds(groups))


def check_split_is_disjoint(
    preprocessed_directory: Path, image_channel: int, training_cases: Sequence[str], validation_cases: Sequence[str]
) -> None:
    """Reject a split that has a case, a scan or a subject on both sides.

    Args:
        preprocessed_directory: A configuration's preprocessed cases.
        image_channel: The channel by which identical scans are found.
        training_cases: The fold's training cases.
        validation_cases: The fold's validation cases.
    """
    training, validation = set(training_cases), set(validation_cases)
    leaks = [
        f"{min(training.intersection(group))} (training) and {min(validation.intersection(group))} (validation)"
        for group in find_related_cases(preprocessed_directory, image_channel)
        if not training.isdisjoint(group) and not validation.isdisjoint(group)
    ]
    if leaks:
        raise InputError(
            f"{preprocessed_directory.parent / SPLITS_FILE_NAME} has the same scan or subject on both sides of this "
            f"fold: {format_truncated_list(leaks)}. Put each pair on one side. If no trained model relies on the "
            "file, remove it instead, and training writes one that keeps related cases together."
        )
