"""The DICOM-SEG, read back onto its source series by dcmqi (DCMTK) and by its frames' references."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from nnunetv2_mamba import segment
from tests.segmentation.scans import SHAPE, make_model, make_numbers, make_voxels, read_array, save_series

# Rows: the directions of increasing column and row index.
ORIENTATIONS = {
    "axial": np.array([[1, 0, 0], [0, 1, 0]]),
    "feet-first": np.array([[-1, 0, 0], [0, 1, 0]]),
    "prone": np.array([[-1, 0, 0], [0, -1, 0]]),
    "coronal": np.array([[1, 0, 0], [0, 0, -1]]),
    "sagittal": np.array([[0, 1, 0], [0, 0, -1]]),
    "oblique": Rotation.from_euler("xyz", [25, -15, 35], degrees=True).as_matrix().T[:2],
}
ORIGIN = np.array([-31.0, 17.0, 102.0])


def read_frames_by_reference(path, directory):
    """The segment numbers in (x, y, InstanceNumber - 1) order, by each frame's ReferencedSOPInstanceUID."""
    segmentation = pydicom.dcmread(path)
    sources = {header.SOPInstanceUID: header for header in map(pydicom.dcmread, directory.iterdir())}
    shared, numbers = segmentation.SharedFunctionalGroupsSequence[0], np.zeros((*SHAPE[:2], len(sources)), int)
    for groups, frame in zip(segmentation.PerFrameFunctionalGroupsSequence, segmentation.pixel_array, strict=True):
        header = sources[groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == header.ImagePositionPatient
        assert shared.PlaneOrientationSequence[0].ImageOrientationPatient == header.ImageOrientationPatient
        assert shared.PixelMeasuresSequence[0].PixelSpacing == header.PixelSpacing
        identification = groups.get("SegmentIdentificationSequence") or shared.SegmentIdentificationSequence
        numbers[..., header.InstanceNumber - 1] += frame.T * identification[0].ReferencedSegmentNumber
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == header.SeriesInstanceUID
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID"):
        assert segmentation.get(keyword) == header.get(keyword, "")
    return numbers


def find_points(image, value=None):
    """The LPS coordinates of the voxels with a value, or of all non-zero ones, sorted."""
    voxels = sitk.GetArrayFromImage(image).T
    indices = np.argwhere(voxels == value if value else voxels).tolist()
    return sort_points(np.array([image.TransformIndexToPhysicalPoint(index) for index in indices]))


def sort_points(points):
    return points[np.argsort(points @ [1, np.pi * 10, np.e * 100])]


@pytest.mark.parametrize("order", [1, -1], ids=["ascending", "descending"])
@pytest.mark.parametrize("orientation", ORIENTATIONS)
def test_every_output_marks_the_lesions_patient_coordinates(orientation, order, model, source, output, tmp_path):
    cosines = ORIENTATIONS[orientation]
    steps = np.vstack([cosines * [[1.5], [2.0]], order * 4 * np.cross(*cosines)])
    positions = ORIGIN + np.outer(range(SHAPE[2]), steps[2])
    save_series(source, positions=positions, ImageOrientationPatient=cosines.round(7).ravel().tolist())
    (case,) = segment(model, source, output)

    path = case.report.with_name("lesions.dcm")
    np.testing.assert_array_equal(read_frames_by_reference(path, source), make_numbers())
    reader = Path(sysconfig.get_path("scripts"), "segimage2itkimage")
    subprocess.run([reader, "--inputDICOM", path, "--outputDirectory", tmp_path], check=True, capture_output=True)
    lesion_map = sitk.ReadImage(case.report.with_name("lesions.seg.nrrd"))
    for lesion in case.lesions:
        expected = sort_points(ORIGIN + np.argwhere(make_numbers() == lesion.lesion) @ steps)
        np.testing.assert_allclose(find_points(sitk.ReadImage(tmp_path / f"{lesion.lesion}.nrrd")), expected, atol=1e-3)
        np.testing.assert_allclose(find_points(lesion_map, lesion.lesion), expected, atol=1e-3)
        np.testing.assert_allclose(lesion[5:8], expected.mean(0), atol=1e-3)
    expected = sort_points(ORIGIN + np.argwhere(make_numbers()) @ steps)
    np.testing.assert_allclose(find_points(sitk.ReadImage(case.mask), 2), expected, atol=1e-3)
    assert [lesion.volume_cm3 for lesion in case.lesions] == pytest.approx([27 * 0.012, 4 * 0.012], rel=1e-4)


@pytest.mark.parametrize(
    "positions",
    [
        [(0, 2.0 * index, 4 * index) for index in range(7)],
        [(0, 0, z) for z in (0, 2, 4, 6, 10, 14, 18)],
        [(0, z, z) for z in (18, 14, 10, 6, 4, 2, 0)],
    ],
    ids=["gantry tilt", "uneven spacing", "both"],
)
def test_an_irregular_series_gets_frames_on_its_own_slices(positions, model, source, output, network_inputs):
    (case,) = segment(model, save_series(source, positions=positions), output)
    assert network_inputs[0][0].GetSize() != SHAPE
    actual = read_frames_by_reference(case.report.with_name("lesions.dcm"), source)
    np.testing.assert_array_equal(actual, make_numbers())
    assert read_array(case.report.with_name("lesions.seg.nrrd")).shape[:2] == SHAPE[:2]


def test_a_scan_without_lesions_gets_an_empty_segment(model, source, output):
    (case,) = segment(model, save_series(source, voxels=make_voxels().clip(max=100)), output)
    path = case.report.with_name("lesions.dcm")
    assert not case.lesions and not read_frames_by_reference(path, source).any()
    assert [item.SegmentLabel for item in pydicom.dcmread(path).SegmentSequence] == ["No lesions found"]
    assert "tumour: none found" in case.report.read_text()


def test_label_names_and_anonymised_headers_are_encoded(network_inputs, source, output, tmp_path):
    model = make_model(tmp_path / "model", labels={"background": 0, "liver": 1, "肿瘤\\" + "é" * 60: 2})
    for path in save_series(source).iterdir():
        header = pydicom.dcmread(path)
        del header.PatientID, header.FrameOfReferenceUID, header.SliceThickness
        header.save_as(path)
    (case,) = segment(model, source, output)
    path = case.report.with_name("lesions.dcm")
    np.testing.assert_array_equal(read_frames_by_reference(path, source), make_numbers())
    label = pydicom.dcmread(path).SegmentSequence[1].SegmentLabel
    assert label.startswith("肿瘤/é") and len(label.encode()) <= 64


def test_a_series_without_common_uids_gets_the_other_outputs_and_a_note(model, source, output):
    (case,) = segment(model, save_series(source, SeriesInstanceUID=lambda index: f"2.25.{index + 1}"), output)
    assert len(case.lesions) == 2 and not case.report.with_name("lesions.dcm").exists()
    assert "No DICOM-SEG was written, because the slices have no common SeriesInstanceUID." in case.notes


def test_without_highdicom_a_case_gets_a_note_and_is_completed_after_installing_it(model, source, output, monkeypatch):
    save_series(source)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "highdicom", None)
        (case,) = segment(model, source, output)
    assert len(case.lesions) == 2 and not case.report.with_name("lesions.dcm").exists()
    assert any('pip install ".[dicom-seg]"' in note for note in case.notes)
    (case,) = segment(model, source, output)
    assert case.status == "segmented" and case.report.with_name("lesions.dcm").exists()
    assert not any("highdicom" in note for note in case.notes)
