"""`segment`'s output directory, and the records by which a rerun recognises finished cases.

    segment.json  dataset.json  lesions.csv  burden.csv
    <case>.nii.gz
    <case>/record.json  <case>/report.html  ...

The masks are at the top level, as nnUNetv2_predict writes them, so that `evaluate` can read the directory.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock, Timeout
from pydantic import BaseModel

from nnunetv2_mamba.evaluation.burden import Burden
from nnunetv2_mamba.inference.segmentation.inputs import hash_file
from nnunetv2_mamba.io.dataset_json import DatasetJson, PromptsJson
from nnunetv2_mamba.utils.atomic import write_atomically
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.files import read_json, write_csv, write_json

MARKER_NAME, RECORD_NAME, PAGE_NAME = "segment.json", "record.json", "report.html"
MASK_EXTENSION = ".nii.gz"


class SegmentedLesion(NamedTuple):
    """A row of lesions.csv: the columns of `burden.Lesion`, and the mean probability of the lesion's voxels."""

    case: str
    label: str
    lesion: int  # its value in the .seg.nrrd, and its segment number in the DICOM-SEG
    volume_cm3: float
    axial_diameter_mm: float
    centre_left_mm: float
    centre_posterior_mm: float
    centre_superior_mm: float
    confidence: float


@dataclass(frozen=True)
class SegmentedCase:
    """The outcome of one case.

    Attributes:
        name: The case's name in the output directory.
        status: "skipped" if an earlier run finished it, and "pending" in a dry run.
        source: The first channel's file or directory. It can identify the patient, so `repr` omits it.
        mask: The label map's file, unless the case failed or is pending.
        report: The HTML page, likewise. The case's other files are beside it.
        lesions: The rows of its lesions.csv.
        burdens: The count and total volume of the lesions of each label.
        notes: What was selected, changed or omitted.
        error: Why it failed.
    """

    name: str
    status: Literal["segmented", "skipped", "failed", "pending"]
    source: Path = field(repr=False)
    mask: Path | None = field(default=None, repr=False)
    report: Path | None = field(default=None, repr=False)
    lesions: Sequence[SegmentedLesion] = ()
    burdens: Sequence[Burden] = ()
    notes: Sequence[str] = ()
    error: str | None = None


class CaseRecord(BaseModel):
    """A case's record.json. It is written before the files that it lists, so it describes every one that exists."""

    fingerprint: str  # of the input, the model and the options
    lesions: list[SegmentedLesion]
    burdens: list[Burden]
    notes: list[str]
    files: dict[str, str] = {}  # path relative to the output directory: SHA-256


def is_output_directory(directory: Path) -> bool:
    """Test whether `segment` created a directory, so that its masks are not mistaken for scans."""
    return os.path.isfile(directory / MARKER_NAME)


def check_output_directory(directory: Path, inputs: Sequence[Path]) -> None:
    """Require a new or empty directory, or one that `segment` created, which contains none of `inputs`."""
    if any(path.resolve().is_relative_to(directory.resolve()) for path in inputs):
        raise InputError(f"{directory}: the output directory contains an input; name another one")
    if not directory.exists() or is_output_directory(directory):
        return
    if not directory.is_dir() or any(not path.name.startswith(".") for path in directory.iterdir()):
        raise InputError(f"{directory}: the output exists and was not written by `segment`; name a new directory")


@contextmanager
def lock_output_directory(directory: Path, dataset: DatasetJson, is_oracle: bool) -> Iterator[None]:
    """Create the output directory, and exclude other runs from it.

    Args:
        directory: A directory that passed `check_output_directory`.
        dataset: The model's dataset.json. Only its labels are copied, since other keys name training cases.
        is_oracle: Whether the prompts derive from ground truth. `evaluate` then marks the directory's scores.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"{directory}: another `segment` is writing to the output directory") from None
    with lock:
        write_json({"format_version": 1}, directory / MARKER_NAME)
        if (path := directory / "dataset.json").is_file():  # an earlier run's masks may remain
            is_oracle |= read_json(path, PromptsJson).prompt_is_oracle
        content = dataset.model_dump(include={"labels", "regions_class_order", "channel_names"}, exclude_none=True)
        write_json(content | {"file_ending": MASK_EXTENSION, "prompt_is_oracle": is_oracle}, path)
        yield


def read_record(directory: Path, name: str) -> CaseRecord | None:
    """Read the record of the case `name`, or return None if it has none that is readable."""
    try:
        return read_json(directory / name / RECORD_NAME, CaseRecord)
    except InputError:
        return None


def is_finished(directory: Path, record: CaseRecord, fingerprint: str) -> bool:
    """Test whether a case was segmented from the same data. Edited files count, since they are the user's work."""
    return record.fingerprint == fingerprint and all((directory / path).is_file() for path in record.files)


def check_replaceable(directory: Path, name: str) -> None:
    """Refuse to replace a result that `segment` did not write, such as a segmentation corrected in 3D Slicer."""
    record = read_record(directory, name)
    for path in _list_result_files(directory, name):
        if record is None or record.files.get(path.relative_to(directory).as_posix()) != hash_file(path):
            description = path.name if path.parent != directory else "mask"
            raise InputError(f"its {description} was edited after an earlier run; move it away, or pass --overwrite")


def publish_case(staging: Path, directory: Path, name: str, record: CaseRecord) -> None:
    """Replace a case's results. After an interruption at any point, the case is unfinished and replaceable.

    Args:
        staging: Has the files, laid out as in `directory` and on its file system.
        directory: The output directory.
        name: The case's name.
        record: Receives the files' digests.
    """
    paths = [path.relative_to(staging) for path in _list_result_files(staging, name)]
    record.files = {path.as_posix(): hash_file(staging / path) for path in paths}
    for path in _list_result_files(directory, name):
        path.unlink()
    (directory / name).mkdir(exist_ok=True)
    write_json(record.model_dump(mode="json"), directory / name / RECORD_NAME)
    for path in paths:
        (staging / path).replace(directory / path)


def write_tables(directory: Path, cases: Sequence[SegmentedCase]) -> None:
    """Write lesions.csv and burden.csv for all of `cases`."""
    with write_atomically(directory / "lesions.csv") as path:
        write_csv(path, SegmentedLesion._fields, [lesion for case in cases for lesion in case.lesions])
    with write_atomically(directory / "burden.csv") as path:
        write_csv(path, Burden._fields, [burden for case in cases for burden in case.burdens])


def _list_result_files(directory: Path, name: str) -> list[Path]:
    paths = [directory / name / file for file in ("lesions.seg.nrrd", "lesions.csv", "lesions.dcm", PAGE_NAME)]
    return [path for path in [directory / f"{name}{MASK_EXTENSION}", *paths] if path.is_file()]
