"""Finds and reads the organ masks that prompts are made from."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.dataset_json import Regions
from nnunetv2_mamba.io.discovery import RASTER_EXTENSIONS, find_images, split_extension
from nnunetv2_mamba.io.geometry import make_image_like
from nnunetv2_mamba.io.images import read_labels
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list

MAX_LABELS_PER_ORGAN = 3  # an organ and its lesions; more indicate an atlas, whose union is the whole body


@dataclass(frozen=True)
class OrganMask:
    """A file that contains an organ, or one structure of it."""

    path: Path
    values: tuple[int, ...] = ()  # the organ's labels; empty means all the foreground

    def read(self) -> sitk.Image:
        """Read the organ as 0 and 1, on the file's own grid."""
        image = read_labels(self.path)
        labels = sitk.GetArrayViewFromImage(image)
        if not self.values and (count := len(np.unique(labels[labels != 0]))) > MAX_LABELS_PER_ORGAN:
            raise InputError(f"{self.path}: contains {count} labels; give the organ's value with --organ")
        organ = np.isin(labels, self.values, kind="sort") if self.values else labels != 0
        return make_image_like(organ.view(np.uint8), image)


def find_organ_masks(directory: Path, cases: Collection[str], organs: Sequence[str]) -> dict[str, list[OrganMask]]:
    """Find another tool's masks.

    Args:
        directory: Contains `<case>.nii.gz`, or `<case>/<structure>.nii.gz` as TotalSegmentator writes.
        cases: The case names.
        organs: The organ's values in a case's file, or the names of its structures. Empty selects all the foreground.

    Returns:
        The files whose union is each case's organ.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    candidates = list_mask_candidates(directory, cases)
    if missing := [case for case, paths in candidates.items() if not paths]:
        raise InputError(
            f"{directory}: no mask for {format_truncated_list(missing)}; expected a file or directory per case"
        )
    return {case: select_organ_masks(paths, organs) for case, paths in candidates.items()}


def list_mask_candidates(directory: Path, cases: Collection[str]) -> dict[str, list[Path]]:
    """List, for each of `cases`, the image files and subdirectories of `directory` that are named after it."""
    entries: dict[str, list[Path]] = {}
    for path in sorted(directory.iterdir()):
        stem, extension = split_extension(path)
        if extension or path.is_dir():
            entries.setdefault(stem, []).append(path)
    return {case: entries.get(case) or entries.get(f"{case}_0000", []) for case in cases}


def select_organ_masks(candidates: Sequence[Path], organs: Sequence[str]) -> list[OrganMask]:
    """Resolve one case's non-empty entry of `list_mask_candidates` to the files whose union is its organ."""
    # A PNG beside a volume of the same name is its preview.
    path, *others = [path for path in candidates if split_extension(path)[1] not in RASTER_EXTENSIONS] or candidates
    if others:
        raise InputError(f"{path} and {others[0]} are both masks of one case; remove one")
    return _find_structures(path, organs) if path.is_dir() else [select_organ(path, organs, {})]


def select_organ(path: Path, organs: Sequence[str], regions: Regions) -> OrganMask:
    """Resolve `--organ` to label values.

    Args:
        path: A label map.
        organs: Label values, or names in `regions`. Empty selects all of `regions`, or else all the foreground.
        regions: The label map's named labels, if a dataset.json describes it.

    Returns:
        The file and the organ's values in it.
    """
    values: set[int] = set()
    for organ in organs or regions:
        if organ not in regions and not (organ.isdecimal() and int(organ) > 0):
            names = f", or one of {format_truncated_list([*regions], 12)}" if regions else ""
            raise InputError(f"{path}: --organ must be the organ's value in this file{names}; not {organ}")
        values.update(regions.get(organ) or [int(organ)])
    return OrganMask(path, tuple(sorted(values)))


def _find_structures(case_directory: Path, organs: Sequence[str]) -> list[OrganMask]:
    subdirectory = case_directory / "segmentations"
    images = find_images(subdirectory if subdirectory.is_dir() else case_directory)
    paths = {name.lower(): path for name, path in images.items()}
    requested = [organ.lower() for organ in organs] or list(paths)
    if not paths.keys() >= set(requested) or (not organs and len(paths) > 1):
        raise InputError(
            f"{case_directory}: select among its {len(paths)} structures with --organ: "
            f"{format_truncated_list([*paths], 12)}"
        )
    return [OrganMask(paths[name]) for name in requested]
