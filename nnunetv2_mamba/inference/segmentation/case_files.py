"""Writes the output files of one case."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.evaluation.report import write_page
from nnunetv2_mamba.inference.segmentation.lesion_map import LesionMap, draw_lesions
from nnunetv2_mamba.inference.segmentation.loading import LoadedCase
from nnunetv2_mamba.inference.segmentation.results import MASK_EXTENSION, PAGE_NAME, SegmentedLesion
from nnunetv2_mamba.io.dicom import SliceStack, select_source_planes
from nnunetv2_mamba.io.geometry import make_image_like
from nnunetv2_mamba.io.images import write_image
from nnunetv2_mamba.io.seg_nrrd import write_seg_nrrd
from nnunetv2_mamba.utils.files import write_csv

MISSING_EXTRA_NOTE = (
    "No DICOM-SEG was written, because highdicom is not installed. In nnunetv2-mamba's source directory, "
    'run `pip install ".[dicom-seg]"`, and repeat the command.'
)


def can_write_dicom_seg() -> bool:
    """Whether the `dicom-seg` extra is installed."""
    return importlib.util.find_spec("highdicom") is not None


def write_case_files(
    directory: Path, name: str, case: LoadedCase, labels: np.ndarray, lesion_map: LesionMap, settings: Mapping[str, str]
) -> None:
    """Write `<name>.nii.gz`, and the lesions in the subdirectory `<name>`.

    Args:
        directory: An empty directory.
        name: The case's name.
        case: Its scan. Its notes are extended if a DICOM series gets no DICOM-SEG.
        labels: The mask, as an array on `case.scan.even_grid`.
        lesion_map: The mask's lesions.
        settings: The model and its options, for the page.
    """
    scan, grid, case_directory = case.scan, case.scan.even_grid, directory / name
    case_directory.mkdir()
    template = None if scan.stack else case.paths[0]
    write_image(make_image_like(labels, grid), directory / f"{name}{MASK_EXTENSION}", template=template)
    numbers = lesion_map.numbers.array.astype(np.min_scalar_type(len(lesion_map.lesions)), copy=False)
    label_map = make_image_like(numbers.reshape(labels.shape), grid)
    write_seg_nrrd(label_map, lesion_map.segments, case_directory / "lesions.seg.nrrd")
    del label_map
    write_csv(case_directory / "lesions.csv", SegmentedLesion._fields, lesion_map.lesions)
    if scan.stack and not can_write_dicom_seg():
        case.notes.append(MISSING_EXTRA_NOTE)
    elif scan.stack:
        from nnunetv2_mamba.io.dicom_seg import UnreferenceableSeriesError, write_dicom_seg  # a slow import

        try:
            planes = select_source_planes(numbers, scan.stack)
            write_dicom_seg(planes, lesion_map.segments, scan.stack, case_directory / "lesions.dcm")
        except UnreferenceableSeriesError as error:
            case.notes.append(f"No DICOM-SEG was written, because {error}.")
    image = scan.resample_slices()
    images = draw_lesions(lesion_map, sitk.GetArrayViewFromImage(image).reshape(numbers.shape))
    instance_numbers = [scan.stack and _find_instance_number(scan.stack, p) for p in lesion_map.interior_points]
    write_page(
        case_directory / PAGE_NAME,
        "segmentation.html",
        case=name,
        notes=case.notes,
        settings=settings,
        burdens=lesion_map.burdens,
        rows=list(zip(lesion_map.lesions, lesion_map.segments, images, instance_numbers, strict=True)),
    )


def _find_instance_number(stack: SliceStack, point: np.ndarray) -> int | None:
    """The InstanceNumber, which viewers show, of the source slice nearest to an LPS point."""
    fraction = np.linalg.solve(stack.grid.affine, [*point, 1])[2] / (len(stack.slices) - 1)
    return stack.slices[np.abs(stack.offsets - fraction * stack.offsets[-1]).argmin()].instance_number
