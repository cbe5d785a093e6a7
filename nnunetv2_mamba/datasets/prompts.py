"""Copies a dataset, or a directory of new scans, with an organ prompt as its last channel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nnunetv2_mamba.datasets.ground_truth import LabelFingerprint, index_ground_truth
from nnunetv2_mamba.datasets.in_sample import check_masks_held_out, check_not_oracle_model
from nnunetv2_mamba.datasets.organ_masks import OrganMask, find_organ_masks, select_organ
from nnunetv2_mamba.datasets.prompt_writer import PromptedCaseWriter
from nnunetv2_mamba.datasets.raw import RawDataset, Scans, locate_dataset, require_channels
from nnunetv2_mamba.io.dataset_json import read_dataset_json
from nnunetv2_mamba.io.discovery import find_scans
from nnunetv2_mamba.io.images import read_header
from nnunetv2_mamba.io.model_directory import find_out_of_fold_predictions, read_splits
from nnunetv2_mamba.utils.atomic import create_directory_atomically
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import write_json
from nnunetv2_mamba.utils.parallel import map_cases

Masks = Mapping[str, list[OrganMask]]  # by case


@dataclass(frozen=True)
class PromptSource:
    """Where the organ masks come from.

    Attributes:
        kind: Another tool's masks, a model's out-of-fold predictions, or ground truth.
        directory: The directory of masks, or the model directory. For an oracle, None selects the dataset's labels.
        organs: Label values, label names or structure names. Empty selects all the foreground.
    """

    kind: Literal["masks", "out-of-fold", "oracle"]
    directory: Path | None = None
    organs: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.directory is None and self.kind != "oracle":
            raise InputError(f"kind={self.kind!r} needs a directory; prompts made from the labels are an oracle")


def locate_input(name: str, is_dataset: bool) -> Path:
    """Resolve the input of `add-prompts`.

    Args:
        name: A dataset's number or name, or a path.
        is_dataset: Whether a dataset is expected. Otherwise an existing directory takes precedence over a number.

    Returns:
        The directory of the dataset or of the scans.
    """
    directory = Path(name) if not is_dataset and Path(name).is_dir() else locate_dataset(name)
    if (directory / "dataset.json").is_file() != is_dataset:
        raise InputError(f"{directory}: pass -d NUMBER for a dataset (it has a dataset.json), -o DIR for new scans")
    return directory


def add_prompts_to_dataset(
    dataset: RawDataset, source: PromptSource, destination: Path, num_workers: int | None = None
) -> list[str]:
    """Copy a dataset's training cases and folds, and add a prompt channel.

    Args:
        dataset: The dataset to copy.
        source: The organ masks.
        destination: The new dataset's directory.
        num_workers: The number of processes, or None for the default.

    Returns:
        Notes for the user.

    Raises:
        InputError: If a file cannot be used, or masks other than an oracle derive from their case's labels.
    """
    dataset_json, dataset_directory = dataset.dataset_json, dataset.directory
    if dataset_json.prompt_channel is not None:
        raise InputError(f"{dataset_directory}: already has a prompt channel; start from the dataset without one")
    keys = _make_prompt_keys(source, dataset.scans)
    if sorted(dataset_json.channel_names) != list(range(keys["prompt_channel"])):
        raise InputError(
            f"{dataset_directory}: dataset.json lists the channels {sorted(dataset_json.channel_names)}, "
            f"but the scans have {keys['prompt_channel']}"
        )
    if unlabelled := dataset.scans.keys() - dataset.labels.keys():
        raise InputError(f"{dataset_directory}: no label file for {format_truncated_list(unlabelled)}")
    masks: Masks
    if source.directory is None:
        masks = {
            case: [select_organ(path, source.organs, dataset_json.regions)] for case, path in dataset.labels.items()
        }
    elif source.kind == "out-of-fold":
        masks = _find_out_of_fold_masks(source.directory, dataset.scans, source.organs)
    else:
        masks = find_organ_masks(source.directory, dataset.scans, source.organs)
    splits = read_splits(dataset_directory.name, dataset_directory)
    content = dataset_json.model_dump(exclude_unset=True, exclude={"dataset"}) | keys
    content["channel_names"][keys["prompt_channel"]] = "noNorm"
    with create_directory_atomically(destination) as staging:
        fingerprints = _check_leaks(source, dataset.scans, masks, dataset.labels, dataset_directory, num_workers)
        writer = PromptedCaseWriter(staging / "imagesTr", staging / "labelsTr", dataset_json.file_ending, fingerprints)
        notes = _write_cases(writer, source, dataset.scans, masks, dataset.labels, num_workers)
        write_json(content, staging / "dataset.json")
        if splits:
            write_json(splits, staging / "splits_final.json")
    if (dataset_directory / "imagesTs").is_dir():
        notes.append("imagesTs was not copied: add its prompts as for a directory of new scans.")
    return notes


def add_prompts_to_scans(
    directory: Path, source: PromptSource, destination: Path, num_workers: int | None = None
) -> list[str]:
    """Copy a directory of scans for nnUNetv2_predict, and add a prompt channel and prompts.json.

    Args:
        directory: The scans.
        source: A directory of organ masks.
        destination: A new or empty directory.
        num_workers: The number of processes, or None for the default.

    Returns:
        Notes for the user.

    Raises:
        InputError: If a file cannot be used, or masks other than an oracle derive from their case's labels.
    """
    if source.kind == "out-of-fold" or source.directory is None:
        raise InputError(f"{directory}: new scans have no folds or labels; name a directory of masks")
    if (directory / "prompts.json").exists():
        raise InputError(f"{directory}: already has prompts; start from the scans without them")
    scans = find_scans(directory)
    keys = _make_prompt_keys(source, scans)
    masks = find_organ_masks(source.directory, scans, source.organs)
    resolved = directory.resolve()
    dataset_directory = resolved.parent if resolved.name == "imagesTr" else None
    with create_directory_atomically(destination) as staging:
        fingerprints = _check_leaks(source, scans, masks, {}, dataset_directory, num_workers)
        notes = _write_cases(PromptedCaseWriter(staging, None, "", fingerprints), source, scans, masks, {}, num_workers)
        write_json(keys, staging / "prompts.json")
    return notes


def _find_out_of_fold_masks(model_directory: Path, scans: Scans, organs: Sequence[str]) -> Masks:
    predictions = find_out_of_fold_predictions(model_directory)
    if missing := scans.keys() - predictions.keys():
        raise InputError(
            f"{model_directory}: no fold has validated {format_truncated_list(missing)}; train every fold to its end"
        )
    check_not_oracle_model(model_directory)
    regions = read_dataset_json(model_directory / "dataset.json").regions
    return {case: [select_organ(predictions[case].path, organs, regions)] for case in scans}


def _make_prompt_keys(source: PromptSource, scans: Scans) -> dict[str, Any]:
    """The keys of `PromptsJson`. A colour image counts as several channels."""
    require_channels(scans, range(max(map(len, scans.values()))))
    counts = {case: sum(read_header(path).num_channels for path in files.values()) for case, files in scans.items()}
    (first_case, num_channels), *others = counts.items()
    for case, count in others:
        if count != num_channels:
            raise InputError(f"{scans[case][0]} has {count} channels, but {scans[first_case][0]} has {num_channels}")
    return {"prompt_channel": num_channels} | ({"prompt_is_oracle": True} if source.kind == "oracle" else {})


def _check_leaks(
    source: PromptSource,
    scans: Scans,
    masks: Masks,
    labels: Mapping[str, Path],
    dataset_directory: Path | None,
    num_workers: int | None,
) -> list[LabelFingerprint]:
    """Reject in-sample predictions, and return the ground truth that no mask may equal."""
    if source.kind != "masks" or source.directory is None:
        return []
    first_channels = {case: files[0] for case, files in scans.items()}
    check_masks_held_out(source.directory, first_channels, dataset_directory, num_workers)
    inputs = [*first_channels.values(), *(mask.path for case_masks in masks.values() for mask in case_masks)]
    return index_ground_truth(labels.values(), inputs, num_workers)


def _write_cases(
    writer: PromptedCaseWriter,
    source: PromptSource,
    scans: Scans,
    masks: Masks,
    labels: Mapping[str, Path],
    num_workers: int | None,
) -> list[str]:
    for directory in filter(None, [writer.image_directory, writer.label_directory]):
        directory.mkdir(exist_ok=True)
    jobs = [(case, files, masks[case], labels.get(case)) for case, files in scans.items()]
    has_foreground = map_cases(writer.write, jobs, num_workers, "Prompting")
    if source.organs and not any(has_foreground):
        raise InputError(
            f"no mask contains the organ {format_truncated_list(source.organs)}, so every prompt would be empty"
        )
    notes = [f"Prompted cases: {len(scans)}."]
    if empty_cases := [case for case, is_filled in zip(scans, has_foreground, strict=True) if not is_filled]:
        notes.append(f"An empty mask gave an empty prompt for {format_truncated_list(empty_cases)}.")
    if source.kind == "oracle":
        notes.append("ORACLE: these prompts come from the labels. Scores will not generalise to new scans.")
    return notes
