"""The CPU kernel. Labels vote among a voxel's eight neighbours, so their number does not matter."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from nnunetv2_mamba.ops.resample.torch_backend import OUTSIDE_LABEL


def resample_patch(image: Tensor, labels: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    num_axes = grid.shape[-1]
    coordinates = grid.movedim(-1, 0).flatten(1).contiguous().numpy()  # (axes, voxels)
    results = []
    for volume, padding_value in ((image, 0), (labels, OUTSIDE_LABEL)):
        # With a 2D grid, each slice is a channel. A border of padding spares the kernel all bounds checks.
        channels = volume.flatten(0, -num_axes - 1).numpy()
        padded = np.pad(channels, [(0, 0), *[(1, 2)] * num_axes], constant_values=padding_value)
        results.append((padded.reshape(len(padded), -1), np.empty((len(padded), coordinates.shape[1]), padded.dtype)))
    sizes = np.array(image.shape[: -num_axes - 1 : -1])
    _resample(*results[0], *results[1], coordinates, sizes)
    shape = (*image.shape[1:-num_axes], *grid.shape[:-1])
    return torch.from_numpy(results[0][1]).view(-1, *shape), torch.from_numpy(results[1][1]).view(-1, *shape)


@njit(cache=True, nogil=True, fastmath=True)
def _resample(
    image: np.ndarray, image_result: np.ndarray, labels: np.ndarray, label_result: np.ndarray,
    coordinates: np.ndarray, sizes: np.ndarray,
) -> None:  # fmt: skip
    """Inputs are (channels, padded voxels) and results (channels, voxels). `sizes` are unpadded, last axis first."""
    block_size, num_voxels = 1024, coordinates.shape[1]
    # The second voxel along each axis is this far from the first. With two axes, the third has no weight.
    dx, dy = np.uintp(1), np.uintp(sizes[0] + 3)
    dz = np.uintp((sizes[0] + 3) * (sizes[1] + 3) if len(sizes) == 3 else 0)
    origins, fractions = np.empty(block_size, np.uintp), np.zeros((3, block_size), np.float32)
    one = np.float32(1)
    for start in range(0, num_voxels, block_size):
        count = min(block_size, num_voxels - start)
        origins[:] = 0
        for axis in range(len(sizes)):
            stride, size, source = (dx, dy, dz)[axis], np.float32(sizes[axis]), coordinates[axis, start:]
            for i in range(count):
                position = min(max(((source[i] + one) * size + one) * np.float32(0.5), np.float32(0)), size + one)
                origins[i] += np.uintp(np.uint32(np.int32(position))) * stride
                fractions[axis, i] = position - np.float32(np.int32(position))

        for channel in range(len(image)):
            values, result = image[channel], image_result[channel, start:]
            for i in range(count):
                o, x, y, z = origins[i], fractions[0, i], fractions[1, i], fractions[2, i]
                near = _interpolate_plane(values, o, dx, dy, x, y)
                result[i] = near + z * (_interpolate_plane(values, o + dz, dx, dy, x, y) - near)

        for channel in range(len(labels)):
            row, winners = labels[channel], label_result[channel, start:]
            for i in range(count):
                o, p = origins[i], origins[i] + dz
                a, b, c, d = row[o], row[o + dx], row[o + dy], row[o + dx + dy]
                e, f, g, h = row[p], row[p + dx], row[p + dy], row[p + dx + dy]
                if (a ^ b) | (a ^ c) | (a ^ d) | (a ^ e) | (a ^ f) | (a ^ g) | (a ^ h):
                    winners[i] = _vote((a, b, c, d, e, f, g, h), fractions[0, i], fractions[1, i], fractions[2, i])
                else:
                    winners[i] = a


@njit(inline="always")
def _interpolate_plane(values: np.ndarray, origin: np.uintp, dx: np.uintp, dy: np.uintp, x: float, y: float) -> float:
    top = values[origin] + x * (values[origin + dx] - values[origin])
    bottom = values[origin + dy] + x * (values[origin + dy + dx] - values[origin + dy])
    return top + y * (bottom - top)


@njit(fastmath=True)
def _vote(corners: tuple[int, ...], x: float, y: float, z: float) -> int:
    """The label whose corners have the largest total weight. Bits 0, 1 and 2 of a corner's index are x, y and z."""
    best_label, best_score = corners[0], 0.0
    for candidate in corners:
        if best_score > 0.5:
            break
        score = 0.0
        for index in range(8):
            weight = (x if index & 1 else 1 - x) * (y if index & 2 else 1 - y) * (z if index & 4 else 1 - z)
            score += weight * (corners[index] == candidate)
        if score > best_score:
            best_label, best_score = candidate, score
    return best_label
