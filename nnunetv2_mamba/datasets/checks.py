"""Finds what nnU-Net would reject or silently misread in a raw dataset or a directory of new scans."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from nnunetv2_mamba.datasets.case_checks import CaseReport, check_case
from nnunetv2_mamba.datasets.findings import Finding
from nnunetv2_mamba.datasets.metadata_checks import check_dataset_json, check_splits
from nnunetv2_mamba.datasets.raw import Scans, read_dataset
from nnunetv2_mamba.io.dataset_json import DatasetJson, PromptsJson, read_dataset_json
from nnunetv2_mamba.io.discovery import find_scans, split_extension
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import read_json
from nnunetv2_mamba.utils.parallel import map_cases

_MAX_LINES_PER_FINDING = 6


def check_folder(directory: Path, dataset_json: Path | None = None, workers: int | None = None) -> list[Finding]:
    """Read every file of a dataset, or of a directory of new scans, and report the faults.

    Args:
        directory: A raw nnU-Net dataset, or a directory of scans to predict.
        dataset_json: For new scans, the model's dataset.json, which gives the expected channels, modalities and file
            extension. By default it is that of the dataset which contains `directory`, if any.
        workers: The number of processes, or None for one per core, up to 8.

    Returns:
        One finding per kind of fault. Its `problem` has one line for each of the first few files.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    is_dataset = (directory / "imagesTr").is_dir() or (directory / "dataset.json").is_file()
    problems = defaultdict(list)
    try:
        for finding in (
            _check_dataset(directory, workers) if is_dataset else _check_scans(directory, dataset_json, workers)
        ):
            problems[finding.fix].append(finding.problem)
    except InputError as error:
        problems["Correct this, then check again: the remaining checks could not run."].append(str(error))
    for lines in problems.values():
        if len(lines) > _MAX_LINES_PER_FINDING:
            lines[_MAX_LINES_PER_FINDING - 1 :] = [f"and {len(lines) - _MAX_LINES_PER_FINDING + 1} more"]
    return [Finding("\n".join(lines), fix) for fix, lines in problems.items()]


def _check_dataset(directory: Path, num_workers: int | None) -> Iterator[Finding]:
    dataset = read_dataset(directory)
    dataset_json, extension = dataset.dataset_json, dataset.dataset_json.file_ending
    yield from check_dataset_json(dataset)
    if dataset_json.dataset is None:
        yield from _check_names(directory / "imagesTr", dataset.scans, extension, dataset.labels.values())
    reports = _read_cases(dataset.scans, dataset.labels, dataset_json, dataset_json.prompt_channel, num_workers)
    yield from _collect_findings(dataset.scans, reports, dataset_json, extension)
    yield from check_splits(dataset, {case: report.fingerprint for case, report in reports.items()})


def _check_scans(directory: Path, dataset_json_path: Path | None, num_workers: int | None) -> Iterator[Finding]:
    if dataset_json_path is None and (path := directory.resolve().parent / "dataset.json").is_file():
        dataset_json_path = path
    dataset_json = read_dataset_json(dataset_json_path) if dataset_json_path else None
    scans = find_scans(directory)
    prompts_path = directory / "prompts.json"
    prompts = read_json(prompts_path, PromptsJson, "a record of prompts") if prompts_path.is_file() else PromptsJson()
    extensions = Counter(split_extension(path)[1] for channels in scans.values() for path in channels.values())
    extension = (dataset_json and dataset_json.file_ending) or extensions.most_common()[0][0]
    yield from _check_names(directory, scans, extension)
    reports = _read_cases(scans, {}, dataset_json, prompts.prompt_channel, num_workers)
    plans_path = dataset_json_path.with_name("plans.json") if dataset_json_path else None
    plans = read_json(plans_path, dict[str, Any], "nnU-Net's plans") if plans_path and plans_path.is_file() else {}
    # A trained model keeps the reader that it was planned with, unless it has a training orientation to reorient to.
    reader_name = "SimpleITKIOWithReorient" if plans.get("mamba_orientation") else plans.get("image_reader_writer")
    yield from _collect_findings(scans, reports, dataset_json, extension, reader_name)


def _read_cases(
    scans: Scans,
    labels: Mapping[str, Path],
    dataset_json: DatasetJson | None,
    prompt_channel: int | None,
    num_workers: int | None,
) -> dict[str, CaseReport]:
    jobs = [(scans[case], labels.get(case), dataset_json, prompt_channel) for case in scans]
    return dict(zip(scans, map_cases(check_case, jobs, num_workers, "Checking"), strict=True))


def _collect_findings(
    scans: Scans,
    reports: Mapping[str, CaseReport],
    dataset_json: DatasetJson | None,
    extension: str,
    reader_name: str | None = None,
) -> Iterator[Finding]:
    """Yield the findings of each case, and those that compare cases."""
    num_channels = len(dataset_json.channel_names) if dataset_json else 0
    num_channels = num_channels or max(report.num_channels for report in reports.values())
    cases_by_orientation = defaultdict(list)
    for case, report in reports.items():
        indices = sorted(scans[case])
        if indices != list(range(len(indices))) or report.num_channels != num_channels:
            colour = f" with {report.num_channels} components" if report.num_channels != len(indices) else ""
            yield Finding(
                f"{case} has channels {indices}{colour}, not {list(range(num_channels))}",
                "Number each case's files _0000, _0001, ... without gaps, and add any that are missing (a prompt "
                "with add-prompts). nnU-Net ignores the numbers and takes the files in order.",
            )
        yield from report.findings
        if report.header and report.header.dimension == 3:
            orientation = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(report.header.direction)
            cases_by_orientation[orientation].append(case)

    itk_findings = [finding for report in reports.values() for finding in report.itk_findings]
    if itk_findings or len(cases_by_orientation) > 1:
        reader_name = reader_name or _get_reader_name(dataset_json, extension)
        if reader_name.startswith("SimpleITK"):
            yield from itk_findings
        if len(cases_by_orientation) > 1 and not reader_name.endswith("WithReorient"):
            groups = [f"{code} ({format_truncated_list(cases, 3)})" for code, cases in cases_by_orientation.items()]
            yield Finding(
                f"the scans are stored in mixed orientations: {'; '.join(groups)}",
                f'{reader_name} does not reorient. Set "overwrite_image_reader_writer": "SimpleITKIOWithReorient" in '
                "dataset.json before planning. For a model trained without it, reorient new scans to match its "
                "training scans.",
            )


def _get_reader_name(dataset_json: DatasetJson | None, extension: str) -> str:
    """The reader that the installed nnU-Net selects. Since 2.9, its default one reorients."""
    from nnunetv2.imageio.reader_writer_registry import determine_reader_writer_from_dataset_json  # slow to import

    content = dataset_json.model_dump(exclude_none=True) if dataset_json else {}
    try:
        return determine_reader_writer_from_dataset_json(content | {"file_ending": extension}, verbose=False).__name__
    except RuntimeError:
        raise InputError(f"nnU-Net has no reader for the file extension {extension!r}") from None


def _check_names(directory: Path, scans: Scans, extension: str, labels: Iterable[Path] = ()) -> Iterator[Finding]:
    suffixes = {path: f"_{channel:04d}{extension}" for channels in scans.values() for channel, path in channels.items()}
    for path, suffix in (suffixes | dict.fromkeys(labels, extension)).items():
        if not path.name.endswith(suffix):
            yield Finding(
                f"{path} is not named as nnU-Net expects, and would be skipped or misnamed",
                f"Name scans <case>_0000{extension}, <case>_0001{extension}, ... and labels <case>{extension}, with "
                "that format and a lower-case extension.",
            )
    for path in sorted(directory.glob(f".*{extension}")):
        yield Finding(f"{path} is a hidden file that nnU-Net would read as a scan", "Delete it.")
