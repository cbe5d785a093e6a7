"""The GPU kernels, on contiguous (batch * length, channels). Weights are (channels, 1, kernel size), as in Conv1d."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from nnunetv2_mamba.utils.verification import require_same_gradients

BLOCK_ROWS, BLOCK_CHANNELS = 32, 64


@triton.jit
def _load_tap(
    source: tl.tensor, rows: tl.tensor, c: tl.tensor, mask: tl.tensor, length: tl.tensor,
    TAP: tl.constexpr, CHANNELS: tl.constexpr, KERNEL_SIZE: tl.constexpr, REVERSE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The inputs that weight TAP multiplies, with zeros beyond the ends of a sequence."""
    shift = KERNEL_SIZE - 1 - TAP if REVERSE else TAP + 1 - KERNEL_SIZE
    step = rows % length + shift
    pointers = source + (rows + shift).to(tl.int64) * CHANNELS + c
    return tl.load(pointers, mask=mask & (step >= 0) & (step < length), other=0.0).to(tl.float32)


@triton.jit
def causal_convolution_kernel(
    source: tl.tensor, weight: tl.tensor, bias: tl.tensor, output: tl.tensor,
    grad_output: tl.tensor, grad_parameters: tl.tensor, row_count: tl.tensor, length: tl.tensor,
    CHANNELS: tl.constexpr, KERNEL_SIZE: tl.constexpr, REVERSE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the bare convolution if `bias` is None, and otherwise its SiLU.

    With `grad_output` it writes the gradient at the SiLU's input instead, and this tile's part of the gradients of
    the weight and the bias to `grad_parameters`, (row blocks, kernel size + 1, channels).
    """
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    c = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    offsets, has_c = rows.to(tl.int64) * CHANNELS + c, c < CHANNELS
    mask = (rows < row_count) & has_c
    result = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    for tap in tl.static_range(KERNEL_SIZE):
        values = _load_tap(source, rows, c, mask, length, tap, CHANNELS, KERNEL_SIZE, REVERSE)
        result += values * tl.load(weight + c * KERNEL_SIZE + tap, mask=has_c, other=0.0)
    if bias is not None:
        result += tl.load(bias + c, mask=has_c, other=0.0)
        sigmoid = tl.sigmoid(result)
        if grad_output is None:
            result *= sigmoid
        else:
            result = tl.load(grad_output + offsets, mask=mask, other=0.0) * sigmoid * (1.0 + result * (1.0 - sigmoid))
            sums = grad_parameters + tl.program_id(0).to(tl.int64) * (KERNEL_SIZE + 1) * CHANNELS + c
            for tap in tl.static_range(KERNEL_SIZE):
                values = _load_tap(source, rows, c, mask, length, tap, CHANNELS, KERNEL_SIZE, REVERSE)
                tl.store(sums + tap * CHANNELS, tl.sum(result * values, 0, keep_dims=True), mask=has_c)
            tl.store(sums + KERNEL_SIZE * CHANNELS, tl.sum(result, 0, keep_dims=True), mask=has_c)
    tl.store(output + offsets, result, mask=mask)


def _launch_kernel(
    source: Tensor, weight: Tensor, bias: Tensor | None, reverse: bool,
    grad_output: Tensor | None = None, grad_parameters: Tensor | None = None,
) -> Tensor:  # fmt: skip
    (batch_size, length, channels), output = source.shape, torch.empty_like(source)
    grid = (triton.cdiv(batch_size * length, BLOCK_ROWS), triton.cdiv(channels, BLOCK_CHANNELS))
    with torch.cuda.device_of(source):
        causal_convolution_kernel[grid](
            source, weight, bias, output, grad_output, grad_parameters, batch_size * length, length,
            channels, weight.shape[2], reverse, BLOCK_ROWS, BLOCK_CHANNELS,
        )  # fmt: skip
    return output


class _CausalConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, u: Tensor, weight: Tensor, bias: Tensor, reverse: bool) -> Tensor:
        context.save_for_backward(u, weight, bias)
        context.reverse = reverse
        return _launch_kernel(u, weight, bias, reverse)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:  # type: ignore[override]
        (u, weight, bias), reverse = context.saved_tensors, context.reverse
        num_blocks = triton.cdiv(u.shape[0] * u.shape[1], BLOCK_ROWS)
        partial_sums = u.new_empty(num_blocks, weight.shape[2] + 1, len(bias), dtype=torch.float32)
        gradient = _launch_kernel(u, weight, bias, reverse, grad_output.contiguous(), partial_sums)
        sums = partial_sums.sum(0)
        # The adjoint of a causal convolution is the same convolution in the other direction.
        return _launch_kernel(gradient, weight, None, not reverse), sums[:-1].T[:, None], sums[-1], None


def convolve_and_activate(u: Tensor, weight: Tensor, bias: Tensor, reverse: bool) -> Tensor:
    """(batch, length, channels) -> the SiLU of its causal convolution, in the same shape and dtype."""
    return _CausalConvolution.apply(u.contiguous(), weight.contiguous(), bias, reverse)


def check_kernels(device: torch.device) -> None:
    """Raise unless both passes agree with PyTorch's operators."""

    def reference(u: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.conv1d(F.pad(u.mT, (3, 0)), weight, bias, groups=len(bias))).mT

    function = functools.partial(convolve_and_activate, reverse=False)
    require_same_gradients(function, reference, [(9, 9, 64), (64, 1, 4), (64,)], device)
