"""Writes DICOM Segmentation objects through highdicom. Unlike every other output, they identify the patient."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom.sr.codedict import codes

from nnunetv2_mamba.io.dicom import SliceStack
from nnunetv2_mamba.io.seg_nrrd import Segment
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.version import DISTRIBUTION_NAME, get_package_version

SERIES_NUMBER = 9000  # after a scanner's own series
_MAX_LONG_STRING_BYTES = 64  # the value representation LO
# highdicom requires these, and anonymisers remove them. DICOM permits them to be empty.
_OPTIONAL_KEYWORDS = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "SliceThickness"),
)


class UnreferenceableSeriesError(InputError):
    """The series lacks the UIDs by which a segmentation refers to it."""


def write_dicom_seg(label_map: np.ndarray, segments: Sequence[Segment], stack: SliceStack, path: Path) -> None:
    """Write a BINARY segmentation, each of whose frames refers to one source slice and has its pixel grid.

    Args:
        label_map: uint8 or uint16 segment numbers of shape (slices, rows, columns), in the order of `stack.slices`.
        segments: The segments, in the order of their numbers. If empty, one empty segment is written: DICOM needs one.
        stack: The source series.
        path: The file.

    Raises:
        UnreferenceableSeriesError: If a slice lacks a UID, or the slices disagree on one.
    """
    software_version = get_package_version()
    algorithm = highdicom.AlgorithmIdentificationSequence(
        DISTRIBUTION_NAME, codes.DCM.ArtificialIntelligence, software_version
    )
    descriptions = [
        highdicom.seg.SegmentDescription(
            number,
            _make_long_string(segment.name),
            codes.SCT.MorphologicallyAbnormalStructure,
            codes.SCT.Lesion,
            highdicom.seg.SegmentAlgorithmTypeValues.AUTOMATIC,
            algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*segment.colour),
        )
        for number, segment in enumerate(segments or [Segment("No lesions found", (128, 128, 128))], 1)
    ]
    with warnings.catch_warnings(action="ignore"):  # both libraries quote non-conforming values, such as the name
        segmentation = highdicom.seg.Segmentation(
            _read_source_headers(stack),
            label_map,
            highdicom.seg.SegmentationTypeValues.BINARY,
            descriptions,
            series_instance_uid=highdicom.UID(),
            series_number=SERIES_NUMBER,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer=DISTRIBUTION_NAME,
            manufacturer_model_name=DISTRIBUTION_NAME,
            software_versions=software_version,
            device_serial_number="0",
            omit_empty_frames=bool(label_map.any()),  # highdicom would decide the same, but log a warning
            content_label="LESIONS",
            series_description="Automatic lesion segmentation, research use only",
            specific_character_set="ISO_IR 192",  # UTF-8 encodes the patient's name and the label names alike
        )
        segmentation.save_as(path)


def _read_source_headers(stack: SliceStack) -> list[pydicom.FileDataset]:
    headers = [pydicom.dcmread(header.path, stop_before_pixels=True, force=True) for header in stack.slices]
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID"):
        if len(values := {header.get(keyword) for header in headers}) > 1 or not all(values):
            raise UnreferenceableSeriesError(f"the slices have no common {keyword}")
    if len({header.get("SOPInstanceUID") for header in headers} - {None, ""}) < len(headers):
        raise UnreferenceableSeriesError("the slices have no distinct SOPInstanceUIDs")
    # Some anonymisers remove this UID or vary it by file. The frames' references to their slices remain valid.
    frame_of_reference = headers[0].get("FrameOfReferenceUID") or highdicom.UID()
    for header in headers:
        header.FrameOfReferenceUID = frame_of_reference
        for keyword in _OPTIONAL_KEYWORDS:
            header.setdefault(keyword, None)
    return headers


def _make_long_string(text: str) -> str:
    """A backslash would separate two values."""
    return " ".join(text.replace("\\", "/").split()).encode()[:_MAX_LONG_STRING_BYTES].decode(errors="ignore")
