"""The CPU kernel, on the bounding box of each mask. Squared distances are 16-bit fixed point, to fill SIMD lanes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numba import njit
from torch import Tensor

BLOCK_SIZE = 4096  # a block of the result stays in the L1 cache while every offset is applied to it
ONE = 2**14
HALF_PRECISION_ROOTS = np.sqrt(np.arange(ONE + 1) / ONE).astype(np.float16).view(np.uint16)
SIGN_BIT = 2**15


def transform_masks(inside: Tensor, outside: Tensor, steps: Sequence[float]) -> Tensor:
    distances = np.full(inside.shape, HALF_PRECISION_ROOTS[ONE])
    for index, (mask, complement) in enumerate(zip(inside.numpy(), outside.numpy(), strict=True)):
        axes = set(range(mask.ndim))
        extents = [mask.any(tuple(axes - {axis})).nonzero()[0] for axis in sorted(axes)]
        if not extents[0].size:
            continue
        radii = [int(1 / step) for step in steps]
        box = tuple(
            slice(max(each[0] - radius, 0), each[-1] + radius + 1) for each, radius in zip(extents, radii, strict=True)
        )
        squared = np.multiply(~np.stack([mask[box], complement[box]]), ONE, dtype=np.int16, order="C")
        shape, result = squared.shape, np.empty_like(squared)
        for axis, step in enumerate(steps, 1):
            row_length = math.prod(shape[axis:])
            _transform_rows(
                squared.reshape(-1, row_length), result.reshape(-1, row_length), row_length // shape[axis], step
            )
            squared, result = result, squared
        distances[index][box] = _take_signed_roots(
            squared[0].ravel(), squared[1].ravel(), HALF_PRECISION_ROOTS
        ).reshape(shape[1:])
    return torch.from_numpy(distances.view(np.float16))


@njit(cache=True, nogil=True)
def _transform_rows(rows: np.ndarray, result: np.ndarray, stride: int, step: float) -> None:
    """`torch_backend.transform_axis`. A voxel along the axis is `stride` elements of a row, so it vectorises."""
    row_length, radius = rows.shape[1], int(1 / step)
    costs = np.minimum((np.arange(radius + 1) * step) ** 2 * ONE + 0.5, ONE - 1).astype(np.int16)  # sums stay in int16
    result.fill(ONE)
    for start in range(0, row_length, BLOCK_SIZE):
        stop = min(start + BLOCK_SIZE, row_length)
        for row in range(len(rows)):
            for offset in range(-radius, radius + 1):
                cost, shift = costs[abs(offset)], offset * stride
                first, last = max(start, -shift), min(stop, row_length - shift)
                if first < last:
                    target, source = result[row, first:last], rows[row, first + shift : last + shift]
                    for index in range(last - first):
                        target[index] = min(target[index], np.int16(source[index] + cost))


@njit(cache=True, nogil=True)
def _take_signed_roots(to_inside: np.ndarray, to_outside: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """The bits of float16 distances."""
    bits = np.empty(len(to_inside), np.uint16)
    for index in range(len(bits)):
        is_inside = to_inside[index] == 0
        bits[index] = roots[np.uint16(to_outside[index] if is_inside else to_inside[index])] | SIGN_BIT * is_inside
    return bits
