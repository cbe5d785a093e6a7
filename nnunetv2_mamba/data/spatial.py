"""Cropping, rotation, scaling and elastic deformation of a patch, in a single resampling of the case.

Cases are (channels, depth, height, width). A 2D patch has a depth of 1 and is transformed in plane.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from nnunetv2_mamba.ops.resample import OUTSIDE_LABEL, resample_patch
from nnunetv2_mamba.utils.devices import copy_to_device

SCALING_RANGE = (0.7, 1.4)  # nnU-Net's
NUM_CONTROL_POINTS = 5  # along each axis
ELASTIC_MAGNITUDE = 0.1  # the standard deviation of a control point's displacement, over the distance between two

Box = tuple[slice, ...]


@dataclass(frozen=True)
class SpatialAugmentation:
    """The distribution of the transform. The default probabilities are nnU-Net's.

    Args:
        angle_range: In radians, about each axis.
        in_plane: Transform each slice along the first axis alike, without mixing slices.
        elastic_probability: Among the patches that are rotated or scaled.
    """

    angle_range: tuple[float, float]
    in_plane: bool = False
    elastic_probability: float = 0.0
    rotation_probability: float = 0.2
    scaling_probability: float = 0.2

    def sample_control_points(self, patch_size: Sequence[int]) -> np.ndarray | None:
        """Draw the arguments of `compute_control_points`, or None for a plain crop."""
        rotates, scales = np.random.uniform(size=2) < (self.rotation_probability, self.scaling_probability)
        if not (rotates or scales):
            return None
        angles = np.random.uniform(*self.angle_range, 3) * rotates
        scale = np.random.uniform(*SCALING_RANGE) if scales else 1.0
        size = patch_size[1:] if self.in_plane else patch_size
        points = compute_control_points(size, angles, scale)
        return points + sample_displacements(size) if np.random.uniform() < self.elastic_probability else points


def compute_control_points(size: Sequence[int], angles: Sequence[float], scale: float) -> np.ndarray:
    """Where a regular lattice over the patch lies in the case, in voxels from the patch's centre: (axes, 5, ..., 5).

    Linear interpolation of these points is exact for an affine transform, and also carries an elastic one.
    With two axes, `angles[0]` is the rotation.
    """
    if len(size) == 3:
        rotation = Rotation.from_euler("xyz", angles).as_matrix()
    else:
        rotation = Rotation.from_euler("x", angles[0]).as_matrix()[1:, 1:]
    lattice = np.meshgrid(*(np.linspace(-0.5, 0.5, NUM_CONTROL_POINTS) * (side - 1) for side in size), indexing="ij")
    return np.tensordot(scale * rotation, np.stack(lattice), 1)


def sample_displacements(size: Sequence[int]) -> np.ndarray:
    """Random elastic displacements of the control points, in voxels: (axes, 5, ..., 5)."""
    deviations = ELASTIC_MAGNITUDE * np.divide(size, NUM_CONTROL_POINTS - 1)
    return np.stack([np.random.normal(0, each, [NUM_CONTROL_POINTS] * len(size)) for each in deviations])


def interpolate_grid(points: np.ndarray, size: Sequence[int], device: torch.device) -> Tensor:
    """Control points (axes, 5, ..., 5) -> (*size, axes), with the last axis's coordinate first as in `grid_sample`."""
    grid = copy_to_device(torch.from_numpy(points[::-1].astype(np.float32)), device)
    mode = "trilinear" if len(size) == 3 else "bilinear"
    grid = F.interpolate(grid[None], (*size[:-1], NUM_CONTROL_POINTS), mode=mode, align_corners=True)[0]
    # Along the last axis, which makes nearly all the elements, a matrix product is several times faster.
    weights = F.interpolate(
        torch.eye(NUM_CONTROL_POINTS, device=device)[None], size[-1], mode="linear", align_corners=True
    )
    return (grid @ weights[0]).movedim(0, -1)


class PatchTransform:
    """The voxels of a case that one patch needs, and how they become the patch.

    Args:
        start: The index in the case of the untransformed patch's first voxel. It may lie outside the case.
        patch_size: (depth, height, width).
        case_shape: Likewise.
        control_points: From `compute_control_points`, or None for a plain crop.

    Attributes:
        box: The part of the case that `apply` takes.
    """

    def __init__(
        self,
        start: Sequence[int],
        patch_size: Sequence[int],
        case_shape: Sequence[int],
        control_points: np.ndarray | None = None,
    ) -> None:
        self.patch_size = tuple(patch_size)
        lower, upper = np.array(start), np.add(start, patch_size)
        self.num_resampled_axes = axes = 0 if control_points is None else len(control_points)
        if control_points is not None:
            points = np.moveaxis(control_points, 0, -1) + (lower + upper - 1)[-axes:] / 2  # (5, ..., 5, axes)
            lower[-axes:] = np.floor(points.reshape(-1, axes).min(0))
            upper[-axes:] = np.ceil(points.reshape(-1, axes).max(0)) + 1
        first = np.clip(lower, 0, np.subtract(case_shape, 1))
        last = np.clip(upper, first + 1, case_shape)
        self.box: Box = tuple(map(slice, first.tolist(), last.tolist()))
        margins = np.stack([first - lower, upper - last], 1)
        if control_points is not None:
            margins[-axes:] = 0  # grid_sample pads these axes
            self.normalized_points = np.moveaxis((2 * (points - first[-axes:]) + 1) / (last - first)[-axes:] - 1, -1, 0)
        self.padding = margins[::-1].flatten().tolist()

    def apply(self, image: Tensor, labels: Tensor, label_values: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The image and labels in `box`, as `resample_patch` takes them -> new tensors (channels, *patch_size)."""
        if self.num_resampled_axes:
            grid = interpolate_grid(self.normalized_points, self.patch_size[-self.num_resampled_axes :], image.device)
            image, labels = resample_patch(image, labels, grid, label_values)
            if not any(self.padding):
                return image, labels
        return F.pad(image, self.padding), F.pad(labels, self.padding, value=OUTSIDE_LABEL)
