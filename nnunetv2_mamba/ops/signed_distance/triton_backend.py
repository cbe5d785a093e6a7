"""The GPU kernel. See torch_backend.py for the definition."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 1024


@triton.jit
def distance_transform_kernel(
    squared: tl.tensor, result: tl.tensor, element_count: tl.tensor, step: tl.tensor,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, RADIUS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    position = (index // STRIDE % SIZE).to(tl.int32)
    minimum = tl.full([BLOCK_SIZE], 1.0, tl.float32)
    for offset in tl.static_range(-RADIUS, RADIUS + 1):
        mask = (index < element_count) & (position + offset >= 0) & (position + offset < SIZE)
        neighbor = tl.load(squared + index + offset * STRIDE, mask=mask, other=1.0).to(tl.float32)
        minimum = tl.minimum(minimum, neighbor + offset * offset * step * step)
    tl.store(result + index, minimum, mask=index < element_count)


def transform_axis(squared: Tensor, step: float) -> Tensor:
    result, (_, size, stride) = torch.empty_like(squared), squared.shape
    with torch.cuda.device_of(squared):
        distance_transform_kernel[(triton.cdiv(squared.numel(), BLOCK_SIZE),)](
            squared, result, squared.numel(), step, size, stride, int(1 / step), BLOCK_SIZE
        )
    return result
