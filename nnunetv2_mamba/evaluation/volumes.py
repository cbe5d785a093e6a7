"""Arrays with their geometry in patient coordinates, and a run-length encoding of label maps."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy.optimize import linear_sum_assignment

from nnunetv2_mamba.io.geometry import get_grid
from nnunetv2_mamba.utils.errors import InputError

MAX_RUN_COUNT = 20_000_000  # a liver with its tumours has about 50,000

Box = tuple[slice, ...]


class Runs(NamedTuple):
    """The runs of equal non-zero values along the last axis. A typical mask has 1,000 times fewer runs than voxels."""

    starts: np.ndarray  # flat indices, ascending
    lengths: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Volume:
    """A 3D array and its affine, whose axes need not be orthogonal.

    Attributes:
        array: Shape (z, y, x). A 2D image is one slice, 1 mm thick.
        steps: Shape (3, 3). Row i is the LPS displacement, in mm, of one step along array axis i.
        origin: The LPS position of the first voxel.
        name: The file name, for error messages.
    """

    array: np.ndarray
    steps: np.ndarray
    origin: np.ndarray
    name: str = "volume"

    @classmethod
    def from_image(cls, image: sitk.Image, name: str = "volume") -> "Volume":
        """Copy a 2D or 3D scalar image."""
        grid, steps, origin = get_grid(image), np.eye(3), np.zeros(3)
        steps[: grid.dimension, : grid.dimension] = grid.affine[:-1, :-1].T
        origin[: grid.dimension] = grid.origin
        array = sitk.GetArrayFromImage(image)
        return cls(array.reshape(-1, *array.shape[-2:]), steps[::-1], origin, name)

    @classmethod
    def from_array(cls, array: np.ndarray, name: str = "volume") -> "Volume":
        """Wrap a 3D array with unit spacing, for operations that only count voxels."""
        return cls(array, np.eye(3), np.zeros(3), name)

    @property
    def spacing(self) -> np.ndarray:
        """The distance in mm between neighbouring voxels along each array axis."""
        return np.linalg.norm(self.steps, axis=1)

    @property
    def voxel_cm3(self) -> float:
        """The volume of one voxel. Under shear it is less than the product of the spacings."""
        return abs(float(np.linalg.det(self.steps))) / 1000

    @property
    def diagonal_mm(self) -> float:
        """The longest of the image's four diagonals, which differ under shear."""
        signs = np.array([[1, 1, 1], [1, 1, -1], [1, -1, 1], [1, -1, -1]])
        return float(np.linalg.norm(signs * self.array.shape @ self.steps, axis=1).max())

    def to_patient(self, indices: np.ndarray) -> np.ndarray:
        """Convert continuous array indices of shape (..., 3) to LPS mm."""
        return indices @ self.steps + self.origin

    def to_index(self, point: Iterable[float]) -> np.ndarray:
        """Convert an LPS point to the (z, y, x) index of the nearest voxel."""
        return np.linalg.solve(self.steps.T, np.array(point) - self.origin).round().astype(int)

    def unravel_indices(self, flat_indices: np.ndarray) -> np.ndarray:
        """Convert n flat indices to array indices of shape (n, 3)."""
        return np.column_stack(np.unravel_index(flat_indices, self.array.shape))

    def find_axial_axes(self) -> tuple[np.ndarray, np.ndarray]:
        """Find the array axes nearest to superior, posterior and left. A single slice keeps its axes.

        Returns:
            Those three axes, and 1 or -1 for whether each points that way or the opposite way.
        """
        if len(self.array) == 1:
            return np.arange(3), np.ones(3, int)
        cosines = (self.steps / self.spacing[:, None]).T[::-1]  # (patient axis, array axis)
        patient_axes, array_axes = linear_sum_assignment(np.abs(cosines), maximize=True)
        return array_axes, np.sign(cosines[patient_axes, array_axes]).astype(int)

    def to_axial(self) -> "Volume":
        """Permute and flip the axes to those of `find_axial_axes`. The result shares this volume's memory."""
        axes, signs = self.find_axial_axes()
        array = self.array.transpose(axes)[:: signs[0], :: signs[1], :: signs[2]]
        origin = self.origin + ((signs < 0) * (np.array(array.shape) - 1)) @ self.steps[axes]
        return Volume(array, self.steps[axes] * signs[:, None], origin, self.name)

    def encode_runs(self) -> Runs:
        """Run-length encode the non-zero voxels."""
        is_start = np.ones(self.array.shape, bool)
        np.not_equal(self.array[..., 1:], self.array[..., :-1], out=is_start[..., 1:])
        if np.count_nonzero(is_start) > MAX_RUN_COUNT:
            raise InputError(
                f"{self.name}: its values change more than {MAX_RUN_COUNT:,} times along the rows, "
                "so it is an image or noise, not a label map"
            )
        starts = np.flatnonzero(is_start)
        values = self.array.flat[starts]
        is_foreground = values != 0
        lengths = np.diff(starts, append=self.array.size)
        return Runs(starts[is_foreground], lengths[is_foreground], values[is_foreground])

    @cached_property
    def extents(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """The minimum and maximum (z, y, x) index of each non-zero value, from one pass over the voxels."""
        starts, lengths, values = self.encode_runs()
        order = np.argsort(values, kind="stable")
        labels, group_starts = np.unique(values[order], return_index=True)
        minima = np.minimum.reduceat(self.unravel_indices(starts[order]), group_starts)
        maxima = np.maximum.reduceat(self.unravel_indices((starts + lengths - 1)[order]), group_starts)
        return dict(zip(labels.tolist(), zip(minima, maxima, strict=True), strict=True))

    def extract_mask(self, values: Collection[int], box: Box) -> "Volume":
        """Crop a label map and binarise it.

        Args:
            values: The labels that form the foreground.
            box: The crop, as one slice with an explicit start per axis.

        Returns:
            A C-contiguous boolean volume.
        """
        crop = self.array[box]
        first, *others = values
        mask = np.equal(crop, first, order="C")
        for value in others:  # np.isin is several times slower for so few values
            mask |= crop == value
        return Volume(mask, self.steps, self.to_patient(np.array([axis.start for axis in box])), self.name)


def compute_bounding_box(values: Collection[int], *volumes: Volume) -> Box:
    """Compute the smallest box that contains some labels.

    Args:
        values: The labels.
        volumes: Label maps on one grid.

    Returns:
        The box around the labels in all the volumes, or the first voxel if they do not occur.
    """
    corners = [corner for volume in volumes for value in values for corner in volume.extents.get(value, ())]
    return tuple(slice(int(axis.min()), int(axis.max()) + 1) for axis in np.transpose(corners or [np.zeros(3)]))
