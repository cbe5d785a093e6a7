"""Groups DICOM files into series from their headers. Messages never contain a patient's name or ID."""

import filecmp
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pydicom

from nnunetv2_mamba.io.formats.errors import translate_read_errors
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list

# Parsing only these is several times faster.
_TAGS = [
    *("ImageType", "SOPClassUID", "Modality", "PatientID", "SeriesInstanceUID", "SeriesNumber", "InstanceNumber"),
    *("ImagePositionPatient", "ImageOrientationPatient", "SamplesPerPixel", "NumberOfFrames", "Rows", "Columns"),
    *("PixelSpacing", "RescaleSlope", "StudyInstanceUID", "SeriesDescription"),
]


@dataclass(frozen=True, eq=False)
class DicomSlice:
    """The header of one DICOM image file."""

    path: Path
    patient_id: str = field(repr=False)
    description: str = field(repr=False)  # free text, which can name the patient
    study_uid: str
    series_uid: str
    series_number: str
    modality: str
    instance_number: int | None
    size: tuple[int, int]  # (columns, rows)
    position: np.ndarray | None  # (3,): the first pixel's centre, in LPS mm
    axes: np.ndarray | None  # (2, 3): the step to the next column and to the next row, in LPS mm
    rescale_slope: float
    is_localizer: bool
    is_derived: bool  # a reformat, projection or parameter map
    is_single_plane: bool  # neither colour nor multi-frame


Series = Sequence[DicomSlice]


def list_files(directory: Path) -> list[Path]:
    """List a directory's visible files in natural order.

    Args:
        directory: The directory. Subdirectories are not searched.

    Returns:
        The sorted paths.
    """
    return sort_naturally(path for path in directory.iterdir() if path.is_file() and not path.name.startswith("."))


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` sorted by case-insensitive name, with numbers compared by value, so that 2 precedes 10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name.lower()))


def is_dicom_file(path: Path) -> bool:
    """Test whether a file is DICOM. A damaged `.dcm` file is, so that it causes an error instead of being skipped.

    Args:
        path: An existing file.

    Returns:
        True if its extension or its first bytes say so.
    """
    if path.suffix.lower() in (".dcm", ".ima"):
        return True
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or start.startswith((b"\x02\x00", b"\x08\x00"))  # without a preamble: a group tag


def find_series(paths: Iterable[Path]) -> list[list[DicomSlice]]:
    """Group DICOM images by patient and SeriesInstanceUID.

    Args:
        paths: Any files. Those that are not DICOM images, such as reports and DICOMDIR, are skipped.

    Returns:
        Each series' slices in the order of `paths`, without byte-for-byte copies.

    Raises:
        InputError: If a DICOM header is damaged.
    """
    return group_slices([header for path in paths if (header := read_slice_header(path))])


def group_slices(slices: Sequence[DicomSlice]) -> list[list[DicomSlice]]:
    """Group headers into series, as `find_series` does. A series can span several directories."""
    uid_counts, counts_by_directory = Counter(header.series_uid for header in slices), defaultdict(list)
    for header in slices:
        counts_by_directory[header.path.parent].append(uid_counts[header.series_uid])
    # Writers that export slice by slice, SimpleITK among them, generate a UID per file. Those UIDs identify nothing.
    has_uid_per_file = {path: sum(counts) == len(counts) > 2 for path, counts in counts_by_directory.items()}
    series = defaultdict(list)
    first_at_position: dict[tuple[str, str], Path] = {}
    for header in slices:
        first = first_at_position.setdefault((header.series_uid, repr(np.array(header.position).tolist())), header.path)
        if first == header.path or not filecmp.cmp(first, header.path, shallow=False):
            directory = header.path.parent
            key = (directory, header.series_number) if has_uid_per_file[directory] else header.series_uid
            series[header.patient_id, key].append(header)
    return list(series.values())


def select_series(directory: Path) -> list[DicomSlice]:
    """Find the one series in a directory. Localisers and screen captures beside it are skipped.

    Args:
        directory: A directory of DICOM files.

    Returns:
        The series' slices, in the order of their file names.

    Raises:
        InputError: If there is no series, or there are several; the message lists them.
    """
    all_series = find_series(list_files(directory))
    volumes = [series for series in all_series if any(h.position is not None and not h.is_localizer for h in series)]
    candidates = volumes or all_series
    if not candidates:
        raise InputError(f"{directory}: contains no DICOM images")
    if len(candidates) > 1:
        descriptions = [
            f"{series[0].series_uid} ({series[0].modality}, {len(series)} files, such as {series[0].path.name})"
            for series in candidates
        ]
        raise InputError(
            f"{directory}: contains {len(candidates)} DICOM series of {len({s[0].patient_id for s in candidates})} "
            f"patient(s): {format_truncated_list(descriptions, 12)}; keep one series per directory"
        )
    return remove_localizers(candidates[0])


def remove_localizers(series: Series) -> list[DicomSlice]:
    """Return `series` without the localiser that a reformat often starts with, unless it has no other slices."""
    return [header for header in series if not header.is_localizer] or list(series)


def read_slice_header(path: Path) -> DicomSlice | None:
    """Read the header of a DICOM image.

    Args:
        path: Any file.

    Returns:
        The header, or None if the file is not a DICOM image.

    Raises:
        InputError: If the header is damaged.
    """
    if not is_dicom_file(path):
        return None
    with translate_read_errors(path), warnings.catch_warnings(action="ignore"):  # on values that we do not use
        dataset = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=_TAGS)
        if "Rows" not in dataset:
            sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
            if sop_class and sop_class.startswith("1.") and "Image Storage" not in sop_class.name:
                return None
            raise EOFError("the header has no image size")
        position, orientation, spacing = (
            np.array(value, float) if (value := dataset.get(name)) else None
            for name in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
        )
        # PixelSpacing gives the distance between rows first.
        axes = None if orientation is None or spacing is None else orientation.reshape(2, 3) * spacing[::-1, None]
        instance_number = dataset.get("InstanceNumber")
        return DicomSlice(
            path=path,
            patient_id=str(dataset.get("PatientID", "")),
            description=str(dataset.get("SeriesDescription") or ""),
            study_uid=str(dataset.get("StudyInstanceUID", "")),
            series_uid=str(dataset.get("SeriesInstanceUID", "")),
            series_number=str(dataset.get("SeriesNumber", "")),
            modality=str(dataset.get("Modality", "")),
            instance_number=instance_number if isinstance(instance_number, int) else None,
            size=(int(dataset.Columns), int(dataset.Rows)),
            position=None if position is None else position.reshape(3),
            axes=axes,
            rescale_slope=float(dataset.get("RescaleSlope") or 1),
            is_localizer="LOCALIZER" in (dataset.get("ImageType") or ()),
            is_derived="DERIVED" in (dataset.get("ImageType") or ()),
            is_single_plane=dataset.get("SamplesPerPixel", 1) == 1 and int(dataset.get("NumberOfFrames") or 1) == 1,
        )
