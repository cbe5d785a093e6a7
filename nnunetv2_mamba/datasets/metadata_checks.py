"""Checks of a dataset's dataset.json and splits_final.json."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from nnunetv2_mamba.datasets.findings import Finding
from nnunetv2_mamba.datasets.raw import RawDataset
from nnunetv2_mamba.datasets.splits import assign_folds, group_cases, make_splits
from nnunetv2_mamba.io.dataset_json import DatasetJson
from nnunetv2_mamba.io.model_directory import find_splits_file, read_splits
from nnunetv2_mamba.utils.errors import format_truncated_list


def check_dataset_json(dataset: RawDataset) -> Iterator[Finding]:
    """Check dataset.json against nnU-Net's rules and against the files.

    Args:
        dataset: The dataset.

    Yields:
        One finding per fault.
    """
    dataset_json, cases, path = dataset.dataset_json, dataset.scans.keys(), dataset.directory / "dataset.json"
    content = json.loads(path.read_bytes())  # as written: `DatasetJson` also accepts forms that nnU-Net rejects
    yield from _check_encoding(path)
    yield from _check_labels(dataset_json, content["labels"])
    if list(dataset_json.channel_names) != list(range(len(dataset_json.channel_names))):
        yield Finding(
            f"dataset.json numbers its channels {list(dataset_json.channel_names)}",
            'List "channel_names" as 0, 1, ... in order and without gaps.',
        )
    if content["numTraining"] != len(cases):
        yield Finding(
            f"dataset.json declares {content['numTraining']!r} cases; there are {len(cases)}",
            'Add the missing cases, or set "numTraining" to the number of cases, without quotes.',
        )
    for case in sorted(cases ^ dataset.labels.keys()):
        yield Finding(
            f"{case} has {'images but no label file' if case in cases else 'a label file but no images'}",
            "Give every case files of the same name in imagesTr and labelsTr, or remove it.",
        )
    prompt_channel = dataset_json.prompt_channel
    if prompt_channel is not None and dataset_json.channel_names.get(prompt_channel, "").lower() != "nonorm":
        yield Finding(
            f"the prompt channel {prompt_channel} is not named noNorm in dataset.json",
            'Name it "noNorm" in "channel_names", so that it keeps its values 0 and 1.',
        )


def check_splits(dataset: RawDataset, fingerprints: Mapping[str, str | None]) -> Iterator[Finding]:
    """Check the folds that nnU-Net will use for unknown cases and for leaks from training into validation.

    Args:
        dataset: The dataset. Without a splits_final.json, nnU-Net's default folds are checked.
        fingerprints: Each case's `compute_fingerprint`, or None if it is unreadable.

    Yields:
        One finding per fault.
    """
    related = {
        relation: [group for group in group_cases(dataset.scans, values) if len(group) > 1]
        for relation, values in [("identical scans", fingerprints), ("scans of one patient", dataset.patients)]
    }
    splits = read_splits(dataset.directory.name, dataset.directory)
    if path := find_splits_file(dataset.directory.name, dataset.directory):
        yield from _check_encoding(path)
    elif any(related.values()):
        splits = make_splits(assign_folds([case] for case in dataset.scans))
    sides = [(set(split["train"]), set(split["val"])) for split in splits or []]
    for fold, (train, validation) in enumerate(sides):
        for names, fault in [
            (train & validation, "both trains and validates on"),
            ((train | validation) - dataset.scans.keys(), "lists the unknown cases"),
        ]:
            if names:
                yield Finding(
                    f"fold {fold} {fault} {format_truncated_list(names)}",
                    "Correct splits_final.json, in nnUNet_preprocessed too.",
                )
    for relation, groups in related.items():
        for group in groups:
            folds = [fold for fold, split in enumerate(sides) if all(side.intersection(group) for side in split)]
            if folds:
                yield Finding(
                    f"{format_truncated_list(group)} are {relation}, in both training and validation of "
                    f"{'fold' if path else 'the default fold'} {folds[0]}",
                    "Remove the copies, and keep each patient's cases in one fold of splits_final.json, in "
                    "nnUNet_preprocessed too. `nnUNetv2_mamba convert patterns` writes such folds.",
                )


def _check_encoding(path: Path) -> Iterator[Finding]:
    try:
        json.loads(path.read_text(encoding="utf-8"))  # as nnU-Net reads it
    except ValueError:
        yield Finding(
            f"{path} has a byte order mark (BOM) or is not UTF-8, so nnU-Net cannot read it",
            "Save it as UTF-8 without a BOM.",
        )


def _check_labels(dataset_json: DatasetJson, labels: dict) -> Iterator[Finding]:
    values = sorted(dataset_json.label_values)
    if renumbering := [f"{value} to {index}" for index, value in enumerate(values) if value != index]:
        yield Finding(
            f"dataset.json has the labels {format_truncated_list(values, 12)}, but nnU-Net requires consecutive ones",
            f"Renumber {format_truncated_list(renumbering, 12)}, in dataset.json and in every label file. "
            "`nnUNetv2_mamba convert patterns` renumbers the values given in --label.",
        )
        return
    if labels.get("background") == 0 and "ignore" not in labels and all(type(v) is int for v in labels.values()):
        return  # no other rule applies, and LabelManager imports torch, which takes seconds
    from nnunetv2.utilities.label_handling.label_handling import LabelManager

    try:
        LabelManager(labels, dataset_json.regions_class_order)
    except (AssertionError, RuntimeError, ValueError) as error:
        yield Finding(
            f"nnU-Net rejects the labels in dataset.json: {error}",
            'Map names to values, starting with "background": 0. Give "ignore" the highest value, and list one value '
            'per region in "regions_class_order".',
        )
