"""Stacks a DICOM series into a volume. ITK's series reader would ignore gantry tilt and uneven slice spacing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from nnunetv2_mamba.io.dicom_series import DicomSlice
from nnunetv2_mamba.io.formats.errors import translate_read_errors
from nnunetv2_mamba.io.geometry import Grid, make_image_like
from nnunetv2_mamba.io.header import is_invertible, validate_size
from nnunetv2_mamba.io.images import require_finite
from nnunetv2_mamba.utils.errors import InputError

POSITION_TOLERANCE = 0.2  # of the slice spacing; one missing slice moves its neighbours by at least 0.25
MAX_GAP_RATIO = 4  # to the larger neighbouring gap; beyond it, interpolation would invent anatomy


@dataclass(frozen=True, eq=False)
class SliceStack:
    """The geometry of a series."""

    slices: Sequence[DicomSlice]  # sorted along the slice normal
    grid: Grid  # one plane per slice, spread evenly from the first to the last; sheared by gantry tilt
    offsets: np.ndarray  # (slices,): each slice's true distance from the first along the normal, in mm

    @property
    def is_evenly_spaced(self) -> bool:
        """Whether `grid` gives the true position of every slice."""
        expected = np.linspace(0, self.offsets[-1], len(self.offsets))
        return bool(np.abs(self.offsets - expected).max() <= POSITION_TOLERANCE * expected[1])

    def compute_even_grid(self) -> Grid:
        """Return `grid` if the slices are evenly spaced, otherwise one with the smallest gap that recurs."""
        if self.is_evenly_spaced:
            return self.grid
        gaps = np.sort(np.diff(self.offsets))
        recurring = gaps[:-1][np.isclose(gaps[:-1], gaps[1:], rtol=0.05)]
        spacing = recurring[0] if recurring.size else gaps[(len(gaps) - 1) // 2]
        spacing = np.median(gaps[np.isclose(gaps, spacing, rtol=0.05)])
        size = (*self.grid.size[:2], round(self.offsets[-1] / spacing) + 1)
        validate_size(size, self.slices[0].path.parent)
        return Grid(size, self.grid.affine * [1, 1, spacing / gaps.mean(), 1])


def stack_series(series: Sequence[DicomSlice]) -> SliceStack:
    """Sort the slices of a series by position, and verify that they form one volume.

    Args:
        series: A result of `select_series` or `find_series`.

    Returns:
        Its geometry. No pixel data is read.

    Raises:
        InputError: If a slice is missing, duplicated, or differs in size, pixel spacing or orientation.
    """
    directory, first = series[0].path.parent, series[0]
    planes = [_get_plane(header) for header in series]
    if len(series) < 2:
        raise InputError(f"{directory}: expected a DICOM series of two or more slices; found {len(series)}")
    validate_size((*first.size, len(series)), directory)
    axes = planes[0][1]
    for header, (_, other_axes) in zip(series, planes, strict=True):
        if header.size != first.size or not np.allclose(other_axes, axes, atol=1e-3):
            raise InputError(f"{header.path}: size, pixel spacing or orientation differs from {first.path.name}'s")
    normal = np.cross(*axes) / np.linalg.norm(np.cross(*axes))
    order = np.argsort([position @ normal for position, _ in planes])
    slices, positions = [series[index] for index in order], np.array([planes[index][0] for index in order])
    displacements = positions - positions[0]
    offsets = displacements @ normal
    _validate_gaps(slices, np.diff(offsets))

    pixel_size = np.linalg.norm(axes, axis=1).min()
    deviations = np.linalg.norm(displacements - np.outer(offsets / offsets[-1], displacements[-1]), axis=1)
    if deviations.max() > pixel_size:
        raise InputError(
            f"{slices[deviations.argmax()].path}: lies {deviations.max():.3g} mm off the line from the series' first "
            "slice to its last; the series may join two acquisitions"
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack([*axes, displacements[-1] / (len(slices) - 1), positions[0]])
    return SliceStack(slices, Grid((*first.size, len(slices)), affine), offsets)


def read_stack_voxels(stack: SliceStack) -> np.ndarray:
    """Decode the slices, each with its own rescale slope and intercept.

    Args:
        stack: The series.

    Returns:
        A (slices, rows, columns) array on `stack.grid`: int16 if that is exact, otherwise a wider type.
    """
    voxels = np.empty(stack.grid.size[::-1], np.int16)
    for index, header in enumerate(stack.slices):
        with translate_read_errors(header.path):
            image = sitk.ReadImage(str(header.path), imageIO="GDCMImageIO")  # pydicom cannot decode lossless JPEG
            plane = sitk.GetArrayViewFromImage(image).reshape(voxels.shape[1:])
        require_finite(plane, header.path)
        if voxels.dtype == np.int16 and (plane.dtype.kind == "f" or plane.min() < -(2**15) or plane.max() >= 2**15):
            previous, voxels = voxels[:index], np.empty(voxels.shape, np.float32)
            voxels[:index] = previous
        voxels[index] = plane
    return voxels


def resample_slices(image: sitk.Image, stack: SliceStack, *, is_mask: bool = False) -> sitk.Image:
    """Interpolate between unevenly spaced slices, onto `stack.compute_even_grid()`.

    Args:
        image: One plane per slice of `stack`.
        stack: The series.
        is_mask: Take the nearest slice instead of interpolating linearly.

    Returns:
        An image whose affine gives the true position of every voxel: `image` itself if the spacing is even.
    """
    if stack.is_evenly_spaced:
        return image
    grid = stack.compute_even_grid()
    offsets = _compute_plane_spacing(grid, stack) * np.arange(grid.size[2])
    indices = np.interp(offsets, stack.offsets, np.arange(len(stack.offsets)))
    source = sitk.GetArrayViewFromImage(image)
    if is_mask:  # ties always go to the same side, so that a slice keeps its volume
        return make_image_like(source[np.floor(indices + 0.499).astype(int)], grid)
    voxels = np.empty(grid.size[::-1], np.float32)
    for plane, index in zip(voxels, indices, strict=True):
        weight = np.float32(index % 1)
        plane[:] = (1 - weight) * source[int(index)] + weight * source[int(np.ceil(index))]
    return make_image_like(voxels, grid)


def select_source_planes(mask: np.ndarray, stack: SliceStack) -> np.ndarray:
    """Invert `resample_slices` for a mask.

    Args:
        mask: A (z, y, x) array on `stack.compute_even_grid()`.
        stack: The series.

    Returns:
        The plane nearest to each of `stack.slices`: `mask` itself if the spacing is even.
    """
    if stack.is_evenly_spaced:
        return mask
    indices = np.rint(stack.offsets / _compute_plane_spacing(stack.compute_even_grid(), stack)).astype(int)
    return mask[indices.clip(max=len(mask) - 1)]


def _compute_plane_spacing(even_grid: Grid, stack: SliceStack) -> float:
    """The distance between the planes of `even_grid` along the slice normal."""
    return even_grid.voxel_volume / stack.grid.voxel_volume * np.diff(stack.offsets).mean()


def _get_plane(header: DicomSlice) -> tuple[np.ndarray, np.ndarray]:
    """The slice's position (3,) and axes (2, 3)."""
    if not header.is_single_plane:
        raise InputError(f"{header.path}: colour or multi-frame DICOM; convert it first, for example with dcm2niix")
    if header.position is not None and header.axes is not None:
        affine = np.eye(4)
        affine[:3] = np.column_stack([*header.axes, np.cross(*header.axes), header.position])
        if is_invertible(affine):
            return header.position, header.axes
    raise InputError(f"{header.path}: ImagePositionPatient, ImageOrientationPatient or PixelSpacing is missing or 0")


def _validate_gaps(slices: Sequence[DicomSlice], gaps: np.ndarray) -> None:
    """Distinguish a change of slice spacing, which is resampled, from missing or duplicated slices."""
    numbers = np.array([header.instance_number for header in slices], float)  # NaN where there is none
    increments = np.diff(numbers)
    is_monotonic = (increments > 0).all() or (increments < 0).all()
    spans = np.abs(increments) / np.abs(increments).min() if is_monotonic else None
    for index, gap in enumerate(gaps):
        directory, names = slices[0].path.parent, f"{slices[index].path.name} and {slices[index + 1].path.name}"
        if gap < 1e-3:
            raise InputError(
                f"{directory}: {names} have the same position, as echoes or time points do; keep one volume per "
                "directory"
            )
        neighbours = [gaps[other] for other in (index - 1, index + 1) if 0 <= other < len(gaps)] or [gap]
        # Slices are missing if one gap is a multiple of the equal gaps around it, or matches skipped numbers.
        multiple = round(gap / max(*neighbours, 1e-3))
        is_missing = multiple > 1 and np.allclose(neighbours, gap / multiple, rtol=0.05)
        if spans is not None and spans[index] > 1.5:
            is_missing |= bool(np.isclose(gap / spans[index], gaps[spans == 1], rtol=0.1).any())
        if is_missing or gap > MAX_GAP_RATIO * max(neighbours) > 0.01:
            raise InputError(
                f"{directory}: {names} are {gap:g} mm apart, but the slices next to them {min(neighbours):g} mm; "
                "slices are missing between them"
            )
