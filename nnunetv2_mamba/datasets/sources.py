"""Reads a source scan, a file or a DICOM directory, and puts it on a regular grid that nnU-Net can read."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.datasets.alignment import align_channel
from nnunetv2_mamba.datasets.channels import has_hounsfield_air
from nnunetv2_mamba.io.dicom import SliceStack, read_stack_voxels, resample_slices, stack_series
from nnunetv2_mamba.io.dicom_series import Series, select_series
from nnunetv2_mamba.io.geometry import Grid, get_grid, is_same_grid, make_image_like, set_geometry
from nnunetv2_mamba.io.images import read_image
from nnunetv2_mamba.io.resampling import make_orthogonal_grid, resample_image, resample_labels


@dataclass(frozen=True)
class SourceScan:
    """A scan as it is stored: possibly sheared, or with unevenly spaced slices."""

    image: sitk.Image
    stack: SliceStack | None = None  # for DICOM

    @cached_property
    def even_grid(self) -> Grid:
        """The grid of `resample_slices`: the scan's own, unless its slices are unevenly spaced."""
        return self.stack.compute_even_grid() if self.stack else get_grid(self.image)

    @cached_property
    def regular_grid(self) -> Grid:
        """An orthogonal, evenly spaced grid that covers the scan."""
        return make_orthogonal_grid(self.even_grid)

    @property
    def is_ct(self) -> bool:
        """Whether the DICOM modality or the intensities are those of a CT."""
        has_ct_header = self.stack is not None and self.stack.slices[0].modality == "CT"
        return has_ct_header or has_hounsfield_air(sitk.GetArrayViewFromImage(self.image))

    @property
    def is_regular(self) -> bool:
        """Whether `regular_grid` has the scan's own voxels, so that nothing is interpolated."""
        return self.regular_grid.size == self.image.GetSize() and (not self.stack or self.stack.is_evenly_spaced)

    def resample_slices(self) -> sitk.Image:
        """Return the scan with evenly spaced slices, so that its affine is exact. It can still be sheared."""
        return resample_slices(self.image, self.stack) if self.stack else self.image

    def regularize_image(self) -> sitk.Image:
        """Return the scan on `regular_grid`: `image` itself if it is on that grid, which saves a copy."""
        if self.is_regular and is_same_grid(self.image, self.regular_grid, tolerance=1e-6):
            return self.image
        if self.is_regular:
            return set_geometry(sitk.Image(self.image), self.regular_grid)
        return resample_image(self.resample_slices(), self.regular_grid)

    def regularize_mask(self, mask: sitk.Image) -> sitk.Image:
        """Move a mask that has the scan's voxel indices to `regular_grid`, as `regularize_image` moves the scan."""
        if self.is_regular:
            return set_geometry(mask, self.regular_grid)
        mask = set_geometry(mask, get_grid(self.image))
        return resample_labels(
            resample_slices(mask, self.stack, is_mask=True) if self.stack else mask, self.regular_grid
        )

    def prepare_channel(self, grid: Grid | None, path: Path, window: tuple[float, float] | None) -> sitk.Image:
        """Make the scan a channel of a case, identically for training and prediction.

        Args:
            grid: The first channel's `regular_grid`, or None if this is the first channel.
            path: The scan's file or directory, for error messages.
            window: The range to which intensities are clipped.

        Returns:
            The intensities on the case's grid.
        """
        image = self.regularize_image() if grid is None else align_channel(self.resample_slices(), grid, path)
        return sitk.Clamp(image, sitk.sitkFloat32, *window) if window else image

    def restore_voxels(self, voxels: np.ndarray) -> np.ndarray:
        """Move a (z, y, x) array from `regular_grid` to `even_grid`, by nearest neighbour."""
        if self.regular_grid.size == self.even_grid.size:
            return voxels
        return sitk.GetArrayFromImage(resample_labels(make_image_like(voxels, self.regular_grid), self.even_grid))


def read_source_scan(source: Path | Series) -> SourceScan:
    """Read one channel of a case.

    Args:
        source: An image file, a directory with one DICOM series, or a series.

    Returns:
        The scan, not yet resampled.
    """
    if isinstance(source, Path) and not source.is_dir():
        return SourceScan(read_image(source))
    stack = stack_series(select_series(source) if isinstance(source, Path) else source)
    return SourceScan(make_image_like(read_stack_voxels(stack), stack.grid), stack)
