"""Recognises a mask that is unedited ground truth by its voxels, whatever its name and directory."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.discovery import find_images
from nnunetv2_mamba.io.geometry import get_grid, reorient_to_reference
from nnunetv2_mamba.io.images import read_header, read_labels
from nnunetv2_mamba.io.model_directory import list_dataset_directories
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.parallel import map_cases


@dataclass(frozen=True)
class LabelFingerprint:
    """A summary of a label file that rules out most masks without reading the file again."""

    path: Path
    sorted_size: list[int]  # independent of the axis order
    voxel_counts: np.ndarray  # (labels,)
    sample_points: np.ndarray  # (labels, dimension + 1): one voxel of each label, in homogeneous LPS coordinates


def index_ground_truth(
    known_labels: Iterable[Path], inputs: Collection[Path], num_workers: int | None
) -> list[LabelFingerprint]:
    """Fingerprint the label files that some masks could be copies of.

    The files searched are those of every dataset in nnUNet_raw and nnUNet_preprocessed, and those in a `labelsTr` or
    `labelsTs` beside the directories of `inputs`. Only files with the size of an input are read.

    Args:
        known_labels: Label files to include wherever they are.
        inputs: The masks, and one file of each scan.
        num_workers: The number of processes, or None for the default.

    Returns:
        The fingerprints.
    """
    paths = {path.resolve() for path in known_labels}
    for directory in _find_label_directories({path.resolve().parent for path in inputs}):
        with suppress(InputError):  # the directory may be empty
            paths.update(path.resolve() for path in find_images(directory).values())
    sizes = {tuple(sorted(read_header(path).size)) for path in inputs}
    results = map_cases(_compute_fingerprint, [(path, sizes) for path in sorted(paths)], num_workers, "Indexing labels")
    return [fingerprint for fingerprint in results if fingerprint]


def find_equal_ground_truth(organ: sitk.Image, fingerprints: Sequence[LabelFingerprint]) -> Path | None:
    """Find a label file of which a mask is exactly one label or a union of labels, as no prediction is.

    Args:
        organ: A uint8 mask of 0 and 1, in any axis order.
        fingerprints: A result of `index_ground_truth`.

    Returns:
        The label file, or None.
    """
    grid, mask = get_grid(organ), sitk.GetArrayViewFromImage(organ).view(bool)
    voxel_count, patient_to_index = np.count_nonzero(mask), np.linalg.inv(grid.affine)
    for fingerprint in fingerprints:
        if not voxel_count or fingerprint.sorted_size != sorted(grid.size):
            continue
        indices = np.rint(fingerprint.sample_points @ patient_to_index[:-1].T).astype(int)
        if ((indices < 0) | (indices >= grid.size)).any():
            continue
        is_included = mask[tuple(indices.T[::-1])]
        if fingerprint.voxel_counts[is_included].sum() == voxel_count and _is_union_of_labels(organ, fingerprint.path):
            return fingerprint.path
    return None


def _find_label_directories(input_directories: set[Path]) -> set[Path]:
    raw_datasets = list_dataset_directories("nnUNet_raw")
    parents = {*raw_datasets, *(directory.parent for directory in input_directories)}
    directories = {parent / name for parent in parents for name in ("labelsTr", "labelsTs", "gt_segmentations")}
    directories |= {
        path.parent / path.name.replace("images", "labels") for path in input_directories if "images" in path.name
    }
    # gt_segmentations is a copy of labelsTr, so it matters only where that is gone.
    labelled = {dataset.name for dataset in raw_datasets if (dataset / "labelsTr").is_dir()}
    preprocessed = list_dataset_directories("nnUNet_preprocessed")
    directories |= {dataset / "gt_segmentations" for dataset in preprocessed if dataset.name not in labelled}
    # nnU-Net leaves plans.json with its predictions, which some users write to labelsTs.
    return {directory for directory in directories if directory.is_dir() and not (directory / "plans.json").exists()}


def _compute_fingerprint(path: Path, sorted_sizes: Collection[tuple[int, ...]]) -> LabelFingerprint | None:
    try:
        header = read_header(path)
        if tuple(sorted(header.size)) not in sorted_sizes:
            return None
        image = read_labels(path)
    except InputError:  # an unreadable file cannot equal a readable mask
        return None
    labels = sitk.GetArrayViewFromImage(image)
    foreground = np.flatnonzero(labels)
    _, first_voxels, voxel_counts = np.unique(labels.flat[foreground], return_index=True, return_counts=True)
    indices = np.column_stack(
        [*np.unravel_index(foreground[first_voxels], labels.shape)[::-1], np.ones(len(first_voxels))]
    )
    return LabelFingerprint(path, sorted(header.size), voxel_counts, indices @ header.affine.T)


def _is_union_of_labels(organ: sitk.Image, label_path: Path) -> bool:
    try:
        image = reorient_to_reference(read_labels(label_path), organ, label_path, label_path)
    except InputError:  # another grid
        return False
    labels, mask = sitk.GetArrayViewFromImage(image), sitk.GetArrayViewFromImage(organ).view(bool)
    values = np.unique(labels[mask])
    return bool(values.all() and np.array_equal(np.isin(labels, values, kind="sort"), mask))
