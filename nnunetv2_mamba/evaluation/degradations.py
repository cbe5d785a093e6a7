"""Noise, motion blur and masking. Each modifies a float32 volume of axial slices in place."""

import numpy as np
from scipy import ndimage

from nnunetv2_mamba.evaluation.volumes import Volume

NUM_MOTION_SAMPLES = 1000


def add_noise(volume: Volume, sigma: float, rng: np.random.Generator) -> None:
    """Add Gaussian noise.

    Args:
        volume: The scan.
        sigma: The standard deviation, in the scan's units.
        rng: The source of the noise.
    """
    for plane in volume.array:
        plane += sigma * rng.standard_normal(plane.shape, np.float32)


def apply_motion_blur(volume: Volume, length_mm: float) -> None:
    """Average over a uniform movement across the slices, as in breathing, or across the rows of a single slice.

    Args:
        volume: The scan.
        length_mm: The length of the movement.
    """
    axis = 0 if len(volume.array) > 1 else 1
    radius = length_mm / 2 / volume.spacing[axis]
    taps = np.arange(-np.ceil(radius), np.ceil(radius) + 1)
    # Each shift is interpolated linearly, so slices thicker than the movement are blurred too.
    shifts = (np.arange(NUM_MOTION_SAMPLES) + 0.5) / (NUM_MOTION_SAMPLES / 2) * radius - radius
    weights = np.clip(1 - np.abs(taps[:, None] - shifts), 0, None).mean(axis=1)
    ndimage.correlate1d(volume.array, weights, axis, output=volume.array, mode="nearest")


def mask_boxes(volume: Volume, count: int, side_fraction: float, fill_value: float, rng: np.random.Generator) -> None:
    """Overwrite boxes at random positions.

    Args:
        volume: The scan.
        count: The number of boxes.
        side_fraction: The side of a box, as a fraction of the scan's size along that axis.
        fill_value: The intensity that the boxes get.
        rng: The source of the positions.
    """
    shape = np.array(volume.array.shape)
    sides = np.maximum(1, np.rint(side_fraction * shape)).astype(int)
    for corner in (rng.random((count, 3)) * (shape - sides + 1)).astype(int):
        volume.array[tuple(slice(*bounds) for bounds in zip(corner, corner + sides, strict=True))] = fill_value
