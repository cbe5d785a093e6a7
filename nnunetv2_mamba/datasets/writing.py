"""Writes cases as a new nnU-Net dataset, with its dataset.json and folds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nnunetv2_mamba.datasets.cases import EXTENSION, Case, CaseResult, convert_case
from nnunetv2_mamba.datasets.channels import resolve_channel_name
from nnunetv2_mamba.datasets.layouts import Labels
from nnunetv2_mamba.datasets.splits import assign_folds, group_cases, make_splits
from nnunetv2_mamba.io.images import read_header
from nnunetv2_mamba.utils.atomic import create_directory_atomically
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import write_json
from nnunetv2_mamba.utils.parallel import map_cases


def write_dataset(
    destination: Path,
    cases: Sequence[Case],
    channel_names: Sequence[str],
    labels: Labels,
    num_workers: int | None,
    **extra_keys: Any,
) -> list[str]:
    """Convert the cases, and publish the dataset only if all of them succeed.

    Args:
        destination: The new dataset's directory.
        cases: The source files. Either every labelled case has a `fold`, or none has.
        channel_names: The user's name for each channel.
        labels: The output labels or regions, without the background.
        num_workers: The number of processes, or None for the default.
        **extra_keys: Added to dataset.json, unless None.

    Returns:
        Notes for the user on everything that was changed or inferred.
    """
    _validate_cases(cases)
    labelled = [case for case in cases if case.masks]
    with create_directory_atomically(destination) as directory:
        jobs = [(case, directory) for case in cases]
        results = dict(
            zip([case.name for case in cases], map_cases(convert_case, jobs, num_workers, "Converting"), strict=True)
        )
        resolved_names = [
            resolve_channel_name(name, all(result.is_ct[channel] for result in results.values()))
            for channel, name in enumerate(channel_names)
        ]
        case_counts = Counter(case.patient for case in labelled if case.patient)
        optional_keys = {
            "channel_descriptions": dict(enumerate(channel_names)) if resolved_names != list(channel_names) else None,
            "case_patients": {case.name: case.patient for case in labelled if case_counts[case.patient or ""] > 1}
            or None,
        }
        dataset_json = {
            "channel_names": dict(enumerate(resolved_names)),
            "labels": {"background": 0, **labels},
            "numTraining": len(labelled),
            "file_ending": EXTENSION,
            "overwrite_image_reader_writer": "SimpleITKIOWithReorient",
            **{key: value for key, value in (optional_keys | extra_keys).items() if value is not None},
        }
        write_json(dataset_json, directory / "dataset.json")
        fingerprints = {case.name: results[case.name].fingerprint for case in labelled}
        splits = make_splits(_choose_folds(labelled, fingerprints))
        if len(splits) > 1:
            write_json(splits, directory / "splits_final.json")

    notes = _describe_changes(results)
    if renamed := [
        name for name, resolved in zip(channel_names, resolved_names, strict=True) if name != resolved == "CT"
    ]:
        notes.append(f"Named CT in dataset.json, which selects CT normalisation: {', '.join(renamed)}.")
    if copies := [" = ".join(group) for group in group_cases(fingerprints, fingerprints) if len(group) > 1]:
        notes.append(f"Identical scans, kept in one fold: {format_truncated_list(copies)}.")
    if len(splits) == 1 < len(labelled):
        notes.append("All cases are of one patient, so there are no validation folds; train the fold `all`.")
    return notes


def _validate_cases(cases: Sequence[Case]) -> None:
    """Reject what the names and headers reveal, before the slow part."""
    cases_by_name: dict[str, Case] = {}
    for case in cases:
        other = cases_by_name.setdefault(case.name.casefold(), case)  # one file on Windows and macOS
        if other is not case:
            raise InputError(f"{other.channels[0]} and {case.channels[0]} would both be case {case.name}")
        for path in [*case.channels, *(path for path, _ in case.masks)]:
            if not path.is_dir() and read_header(path).dimension != 3:
                raise InputError(f"{path}: a 2D image; only volumes can be converted")


def _choose_folds(cases: Sequence[Case], fingerprints: Mapping[str, str]) -> dict[str, int]:
    """Cases with given folds keep them, except that a group of related cases moves to its first case's fold."""
    groups = group_cases(fingerprints, fingerprints, {case.name: case.patient for case in cases})
    if given_folds := {case.name: case.fold for case in cases if case.fold is not None}:
        return {name: given_folds[group[0]] for group in groups for name in group}
    return assign_folds(groups)


def _describe_changes(results: Mapping[str, CaseResult]) -> list[str]:
    cases_by_change = defaultdict(list)
    for name, result in results.items():
        for change in result.changes:
            cases_by_change[change].append(name)
    return [f"{change.capitalize()}: {format_truncated_list(names, 10)}." for change, names in cases_by_change.items()]
