"""Merges nnU-Net datasets into one with a single channel and a binary lesion label."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunetv2_mamba.datasets.cases import Case
from nnunetv2_mamba.datasets.layouts import LAYOUTS, LITS_NUMBER_OF_IRCADB
from nnunetv2_mamba.datasets.raw import RawDataset, read_dataset
from nnunetv2_mamba.datasets.splits import NUM_FOLDS, assign_folds, group_cases
from nnunetv2_mamba.datasets.writing import write_dataset
from nnunetv2_mamba.io.model_directory import read_splits
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list


@dataclass(frozen=True)
class MergeSource:
    """A dataset, and the channel and label to take from it."""

    directory: Path
    channel: str = ""  # a name or an index; optional if there is only one
    label: str = ""  # optional if one label or region covers the whole foreground


def merge_datasets(
    sources: Sequence[MergeSource],
    destination: Path,
    ct_window: tuple[float, float] | None = None,
    num_workers: int | None = None,
) -> list[str]:
    """Write one dataset from several, keeping each source's folds.

    Args:
        sources: The datasets to merge.
        destination: The new dataset's directory.
        ct_window: The (low, high) range in HU to which CT channels are clipped.
        num_workers: The number of processes, or None for the default.

    Returns:
        Notes for the user.
    """
    if ct_window and not ct_window[0] < ct_window[1]:
        raise InputError(f"the CT window must run from low to high, not {ct_window[0]:g} to {ct_window[1]:g}")
    cases, notes, modalities = [], [], set()
    case_sources: dict[str, str] = {}
    original_names: set[str] = set()
    first_fold = 0
    for source in sources:
        dataset = read_dataset(source.directory)
        dataset.require_complete()
        if dataset.title in case_sources.values():
            raise InputError(f"{dataset.title} is given twice; its patients would be in training and validation")
        channel, label = _select_channel(dataset, source.channel), _select_label(dataset, source.label)
        modality, regions = dataset.dataset_json.channel_names[channel], dataset.dataset_json.regions
        values = {value: int(value in regions[label]) for region in regions.values() for value in region}
        source_folds, patients = _get_folds(dataset), dataset.patients
        for case, channels in dataset.scans.items():
            name = case if case.lower().startswith(f"{dataset.title.lower()}_") else f"{dataset.title}_{case}"
            cases.append(
                Case(
                    name,
                    [channels[channel]],
                    [(dataset.labels[case], values)],
                    window=ct_window if modality.upper() == "CT" else None,
                    patient=f"{dataset.title}_{patients[case]}" if case in patients else None,
                    fold=(first_fold + source_folds[case]) % NUM_FOLDS,
                )
            )
            case_sources[name] = dataset.title
        first_fold += max(source_folds.values()) + 1  # spreads sources of under five patients over all folds
        original_names.update(dataset.scans)
        modalities.add(modality)
        notes.append(f"{dataset.title}: {len(dataset.scans)} cases, channel {modality}, label {label}.")
    if any({f"ircadb_{patient}", f"lits_{case}"} <= original_names for patient, case in LITS_NUMBER_OF_IRCADB.items()):
        raise InputError(f"the same scans would be in training and validation. {LAYOUTS['lits'].note}")
    # nnU-Net normalises a channel named CT with one window for all cases, which suits no MR scan.
    channel_name = modalities.pop() if len(modalities) == 1 else "zscore"
    notes += write_dataset(
        destination, cases, [channel_name], {"lesion": 1}, num_workers, case_sources=case_sources, ct_window=ct_window
    )
    if ct_window:
        notes.append(
            f"Clip new CT scans to {ct_window[0]:g} to {ct_window[1]:g} HU for nnUNetv2_predict; `segment` does so."
        )
    return notes


def _select_channel(dataset: RawDataset, requested: str) -> int:
    dataset_json = dataset.dataset_json
    names = dataset_json.channel_names | dataset_json.channel_descriptions
    names = {index: name for index, name in names.items() if index != dataset_json.prompt_channel}
    matches = [
        index
        for index, name in names.items()
        if requested.lower() in ("", str(index), name.lower(), dataset_json.channel_names[index].lower())
    ]
    if len(matches) != 1:
        raise InputError(
            f"{dataset.directory}: choose one of the channels {format_truncated_list(names.values())} (DATASET:CHANNEL)"
        )
    return matches[0]


def _select_label(dataset: RawDataset, requested: str) -> str:
    if dataset.dataset_json.ignore_label is not None:
        raise InputError(f"{dataset.directory}: has an ignore label, which a binary lesion label cannot express")
    regions = dataset.dataset_json.regions
    for name, values in regions.items():
        if name.lower() == requested.lower() or (not requested and set(values) == set().union(*regions.values())):
            return name
    raise InputError(
        f"{dataset.directory}: choose the lesion among {format_truncated_list(regions, 12)} (DATASET:CHANNEL:LABEL)"
    )


def _get_folds(dataset: RawDataset) -> dict[str, int]:
    """A source's own folds, which can group scans of one patient that their names do not reveal."""
    splits = read_splits(dataset.directory.name, dataset.directory)
    if splits is None:
        return assign_folds(group_cases(dataset.scans, dataset.patients))
    validated = [(case, fold) for fold, split in enumerate(splits) for case in split["val"]]
    if sorted(case for case, _ in validated) != sorted(dataset.scans):
        raise InputError(f"{dataset.directory.name}: its splits_final.json must validate every case exactly once")
    return dict(validated)
