"""The GPU kernels. A program normalises a tile of rows, and the backward pass recomputes their statistics."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nnunetv2_mamba.utils.verification import require_same_gradients

TILE_SIZE = 2048
MAX_PROGRAMS = 1024  # of the backward kernel; each writes one partial gradient of the weight and the bias


@triton.jit
def _load_normalized(tokens: tl.tensor, mask: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    values = tl.load(tokens, mask=mask, other=0.0).to(tl.float32)
    centered = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(centered * centered, 1, keep_dims=True) / WIDTH + eps)
    return centered * scale, scale


@triton.jit
def layer_norm_forward_kernel(
    tokens: tl.tensor, weight: tl.tensor, bias: tl.tensor, output: tl.tensor, row_count: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    offsets, has_column = rows * WIDTH + columns, columns < WIDTH
    mask = (rows < row_count) & has_column
    normalized, _ = _load_normalized(tokens + offsets, mask, eps, WIDTH)
    result = normalized * tl.load(weight + columns, mask=has_column) + tl.load(bias + columns, mask=has_column)
    tl.store(output + offsets, result, mask=mask)


@triton.jit
def layer_norm_backward_kernel(
    tokens: tl.tensor, weight: tl.tensor, grad_output: tl.tensor, grad_tokens: tl.tensor, grad_parameters: tl.tensor,
    row_count: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`grad_parameters` is (programs, 2, width), for the weight and the bias."""
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    has_column = columns < WIDTH
    gain = tl.load(weight + columns, mask=has_column, other=0.0).to(tl.float32)
    sum_weight = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    sum_bias = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(row_count, BLOCK_ROWS), tl.num_programs(0)):
        rows = tl.cast(block, tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        offsets, mask = rows * WIDTH + columns, (rows < row_count) & has_column
        upstream = tl.load(grad_output + offsets, mask=mask, other=0.0).to(tl.float32)
        normalized, scale = _load_normalized(tokens + offsets, mask, eps, WIDTH)
        gradient = upstream * gain
        mean = tl.sum(gradient, 1, keep_dims=True) / WIDTH
        projection = tl.sum(gradient * normalized, 1, keep_dims=True) / WIDTH
        tl.store(grad_tokens + offsets, scale * (gradient - mean - normalized * projection), mask=mask)
        sum_weight += upstream * normalized
        sum_bias += upstream
    grad_parameters += tl.program_id(0) * 2 * WIDTH + columns
    tl.store(grad_parameters, tl.sum(sum_weight, 0, keep_dims=True), mask=has_column)
    tl.store(grad_parameters + WIDTH, tl.sum(sum_bias, 0, keep_dims=True), mask=has_column)


def _get_tiling(tokens: Tensor) -> tuple[int, int, tuple[int, int, int]]:
    """The number of rows, the number of tiles, and the kernels' constants."""
    width = tokens.shape[-1]
    row_count, block_width = tokens.numel() // width, triton.next_power_of_2(width)
    block_rows = triton.cdiv(TILE_SIZE, block_width)
    return row_count, triton.cdiv(row_count, block_rows), (width, block_rows, block_width)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tokens: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        context.save_for_backward(tokens, weight)
        context.eps, output = eps, torch.empty_like(tokens)
        row_count, num_tiles, constants = _get_tiling(tokens)
        with torch.cuda.device_of(tokens):
            layer_norm_forward_kernel[(num_tiles,)](tokens, weight, bias, output, row_count, eps, *constants)
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        tokens, weight = context.saved_tensors
        row_count, num_tiles, constants = _get_tiling(tokens)
        grad_tokens = torch.empty_like(tokens)
        partial_sums = weight.new_empty(min(num_tiles, MAX_PROGRAMS), 2, len(weight), dtype=torch.float32)
        layer_norm_backward_kernel[(len(partial_sums),)](
            tokens, weight, grad_output.contiguous(), grad_tokens, partial_sums, row_count, context.eps, *constants
        )
        return grad_tokens, *(partial_sums.sum(0) if any(context.needs_input_grad[1:]) else (None, None)), None


def apply_layer_norm(tokens: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalise the last axis in float32. The result has the dtype of `tokens`."""
    return _LayerNorm.apply(tokens.contiguous(), weight, bias, eps)


def check_kernels(device: torch.device) -> None:
    """Raise unless both passes agree with PyTorch's operators."""

    def reference(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(tokens, weight.shape, weight, bias, 1e-5)

    require_same_gradients(functools.partial(apply_layer_norm, eps=1e-5), reference, [(70, 96), (96,), (96,)], device)
