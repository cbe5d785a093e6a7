"""Scans with known lesions, and models for the threshold predictor of conftest.py."""

import csv
import json
import re

import numpy as np
import SimpleITK as sitk

from tests.datasets.files import save_dicom

SHAPE = (14, 11, 7)  # (x, y, z); a frame's pixel count is no multiple of 8
LARGE, SMALL = np.s_[2:5, 1:4, 1:4], np.s_[10:12, 7:8, 4:6]  # no flip or transposition maps these onto themselves
PRIVATE_TEXT = re.compile(r"private|ller\b|4711", re.IGNORECASE)


def make_numbers(shape=SHAPE):
    numbers = np.zeros(shape, np.uint8)
    numbers[LARGE], numbers[SMALL] = 1, 2
    return numbers


def make_voxels(seed=0):
    """An organ with two lesions, whose probabilities are 0.9 and 0.75. The seed changes one voxel of air."""
    voxels = np.full(SHAPE, -1000, np.int16)
    voxels[1:-1, 1:-1] = 100
    voxels[LARGE], voxels[SMALL], voxels[0, 0, 0] = 360, 300, -1000 + seed
    return voxels


def make_model(directory, channels=("CT",), **keys):
    (directory / "fold_0").mkdir(parents=True)
    (directory / "fold_0" / "checkpoint_final.pth").write_text("weights")
    (directory / "fold_0" / "fold_record.json").touch()
    for parent in (directory, directory / "fold_0"):
        (parent / "plans.json").write_text('{"dataset_name": "Dataset001_Tiny"}')
    labels = {"background": 0, "liver": 1, "tumour": 2}
    content = {"channel_names": dict(enumerate(channels)), "labels": labels, "file_ending": ".nii.gz"}
    (directory / "dataset.json").write_text(json.dumps(content | keys))
    return directory


def save_series(directory, number=2, patient=1, voxels=None, **tags):
    """A series whose name, ID, description and file names identify its patient."""
    voxels = make_voxels(patient) if voxels is None else voxels
    defaults = {
        "PatientName": "Private Müller",  # highdicom warns about a name without ^, and quotes it
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientID": f"4711-{patient}",
        "StudyInstanceUID": f"2.25.4711.{patient}",
        "SeriesInstanceUID": f"2.25.4711.{patient}.{number}",
        "FrameOfReferenceUID": f"2.25.4711.{patient}.0",
        "SeriesNumber": number,
        "SeriesDescription": "Private abdomen",
        "SliceThickness": 4,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "numbers": range(1, voxels.shape[2] + 1),
        "names": [f"Private.{patient}.{number}.{index}" for index in range(voxels.shape[2])],
    }
    save_dicom(directory, voxels, **defaults | tags)
    return directory


def read_array(path):
    """In (x, y, z) order."""
    return sitk.GetArrayFromImage(sitk.ReadImage(path)).T


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_no_identifiers(text, output):
    """Neither in `text`, nor in the name or text of any output file but the DICOM-SEG."""
    texts = [text]
    for path in output.rglob("*"):
        texts.append(str(path.relative_to(output)))
        if path.suffix in (".csv", ".json", ".html", ".nrrd"):
            content = path.read_bytes().partition(b"\n\n\x1f\x8b")[0].decode()
            texts.append(re.sub(r'base64,[^"]*|\.[0-9]+', "", content))
    for each in texts:
        assert not PRIVATE_TEXT.search(re.sub("[0-9a-f]{8,}", "", each)), each
