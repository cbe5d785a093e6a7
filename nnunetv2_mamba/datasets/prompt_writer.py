"""Writes one case with its prompt channel. Worker processes import this module, so it imports no nnU-Net."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.datasets.alignment import align_mask
from nnunetv2_mamba.datasets.coarsening import coarsen_mask
from nnunetv2_mamba.datasets.ground_truth import LabelFingerprint, find_equal_ground_truth
from nnunetv2_mamba.datasets.organ_masks import OrganMask
from nnunetv2_mamba.io.discovery import RASTER_EXTENSIONS, split_extension
from nnunetv2_mamba.io.geometry import is_same_grid, make_image_like
from nnunetv2_mamba.io.images import read_channels, read_labels, write_image
from nnunetv2_mamba.utils.errors import InputError


@dataclass(frozen=True)
class PromptedCaseWriter:
    """The destination of the cases, and the ground truth that their masks must not equal."""

    image_directory: Path
    label_directory: Path | None
    extension: str  # empty keeps that of each case's first channel
    ground_truth: list[LabelFingerprint]

    def write(self, case: str, files: Mapping[int, Path], masks: list[OrganMask], label_path: Path | None) -> bool:
        """Write one case.

        Args:
            case: Its name.
            files: Its scan's files, by channel index.
            masks: The masks whose union is its organ.
            label_path: Its label file, if it has one.

        Returns:
            Whether its prompt has any foreground.
        """
        extension = self.extension or split_extension(files[0])[1]
        # nnU-Net cannot stack a colour file with a greyscale one, so each colour becomes a file of its own.
        first_images = read_channels(files[0])
        grid, channel = first_images[0], 0
        prompt = make_prompt(masks, grid, self.ground_truth)
        for index, path in sorted(files.items()):
            for image in read_channels(path) if index else first_images:
                if not is_same_grid(image, grid):
                    raise InputError(f"{path}: is on a different grid from {files[0]}; resample it onto that first")
                write_image(image, self.image_directory / f"{case}_{channel:04d}{extension}", template=path)
                channel += 1
        prompt_path = self.image_directory / f"{case}_{channel:04d}{extension}"
        write_image(make_image_like(prompt, grid), prompt_path, template=files[0])
        if label_path and self.label_directory:
            write_image(read_labels(label_path), self.label_directory / f"{case}{extension}", template=label_path)
        return bool(prompt.any())


def make_prompt(masks: Sequence[OrganMask], scan: sitk.Image, ground_truth: Sequence[LabelFingerprint]) -> np.ndarray:
    """Convert organ masks to a prompt channel.

    Args:
        masks: The masks whose union is the organ.
        scan: The case's first channel.
        ground_truth: The labels that the organ must not equal, before or after resampling.

    Returns:
        0 and 1 as uint8, in the shape of the scan's array.
    """
    organ, is_unchanged = np.zeros(scan.GetSize()[::-1], np.uint8), len(masks) == 1
    for mask in masks:
        image = mask.read()
        _check_not_ground_truth(image, mask.path, ground_truth)
        is_unchanged = is_unchanged and is_same_grid(image, scan)
        has_position = split_extension(mask.path)[1] not in RASTER_EXTENSIONS
        aligned = align_mask(image, scan, mask.path, "position" if has_position else "index", may_overhang=True)
        organ |= sitk.GetArrayViewFromImage(aligned)
    if not is_unchanged:
        _check_not_ground_truth(make_image_like(organ, scan), masks[0].path, ground_truth)
    return coarsen_mask(organ.view(bool), scan.GetSpacing()[::-1])


def _check_not_ground_truth(organ: sitk.Image, mask_path: Path, ground_truth: Sequence[LabelFingerprint]) -> None:
    if label_path := find_equal_ground_truth(organ, ground_truth):
        raise InputError(
            f"{mask_path} is the ground truth {label_path}, voxel for voxel. Use another model's masks or "
            "--out-of-fold; for an upper bound that is reported as one, use --oracle"
        )
