"""Convolutions whose dimension follows from the length of their kernel size."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_mamba.layers.forms import uses_gpu_form
from nnunetv2_mamba.layers.grids import PerAxis, crop, from_windows, to_features, to_tokens
from nnunetv2_mamba.layers.norms import GroupNorm
from nnunetv2_mamba.layers.onednn import Conv3d
from nnunetv2_mamba.utils.devices import get_compute_dtype

NEGATIVE_SLOPE = 0.01
TENSOR_CORE_ALIGNMENT = 8  # in half-precision elements


def build_convolution(
    in_channels: int, out_channels: int, kernel: PerAxis, stride: PerAxis | None = None, dilation: int = 1
) -> nn.Conv2d | nn.Conv3d:
    """Keeps the grid's size, or divides it by `stride` and rounds up."""
    layer: type = Conv3d if len(kernel) == 3 else nn.Conv2d
    padding = [dilation * (size // 2) for size in kernel]
    return layer(in_channels, out_channels, tuple(kernel), tuple(stride) if stride else 1, padding, dilation)


def apply_narrow_linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for many tokens and a small weight, whose sides need not suit tensor cores.

    The GPU form joins eight tokens into one row and multiplies by a block-diagonal weight, which aligns both sides.
    """
    count = TENSOR_CORE_ALIGNMENT
    if not uses_gpu_form("narrow_linear", tokens) or math.prod(tokens.shape[:-1]) % count:
        return F.linear(tokens, weight, bias)
    blocks = torch.eye(count, dtype=weight.dtype, device=weight.device)[:, None, :, None] * weight[:, None]
    rows = tokens.reshape(-1, count * tokens.shape[-1])
    rows = F.linear(rows, blocks.reshape(-1, rows.shape[1]), None if bias is None else bias.repeat(count))
    return rows.view(*tokens.shape[:-1], -1)


def uses_im2col(image: Tensor) -> bool:
    """cuDNN has no fast kernel for a single input channel."""
    return uses_gpu_form("im2col", image) and image.shape[1] == 1 and not image.requires_grad


def convolve_by_im2col(image: Tensor, weight: Tensor, bias: Tensor | None, stride: PerAxis, padding: PerAxis) -> Tensor:
    """Convolve (batch, 1, *grid) as a matrix product. The result has its channels last."""
    windows = F.pad(image[:, 0].to(get_compute_dtype(image)), [size for size in padding[::-1] for _ in range(2)])
    for axis, (size, step) in enumerate(zip(weight.shape[2:], stride, strict=True), 1):
        windows = windows.unfold(axis, size, step)
    return to_features(apply_narrow_linear(windows.flatten(-len(stride)), weight.flatten(1), bias))


class Pointwise(nn.Linear):
    """A 1x1 convolution, as a matrix product: its gradient keeps the channels last whatever layout arrives."""

    def forward(self, features: Tensor) -> Tensor:
        linear = apply_narrow_linear if self.out_features % TENSOR_CORE_ALIGNMENT else F.linear
        return to_features(linear(to_tokens(features), self.weight, self.bias))


def build_activation() -> nn.Module:
    return nn.LeakyReLU(NEGATIVE_SLOPE, inplace=True)


class ConvBlock(nn.Sequential):
    def __init__(self, in_channels: int, out_channels: int, kernel: PerAxis, stride: PerAxis | None = None) -> None:
        super().__init__(
            build_convolution(in_channels, out_channels, kernel, stride), GroupNorm(out_channels), build_activation()
        )


class UpMerge(nn.Module):
    """A transposed convolution onto the grid of a skip connection, which is added."""

    def __init__(self, in_channels: int, out_channels: int, stride: PerAxis) -> None:
        super().__init__()
        layer: type = nn.ConvTranspose3d if len(stride) == 3 else nn.ConvTranspose2d
        self.up = layer(in_channels, out_channels, tuple(stride), tuple(stride))
        nn.init.normal_(self.up.weight, std=in_channels**-0.5)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        if uses_gpu_form("transposed_convolution", coarse):  # kernel == stride: each token becomes one window
            weight = self.up.weight.movedim(1, -1).flatten(1)  # (in_channels, window * out_channels)
            windows = F.linear(to_tokens(coarse), weight.T, self.up.bias.repeat(math.prod(self.up.stride)))
            fine = from_windows(windows.unflatten(-1, (-1, skip.shape[1])), self.up.stride, skip.shape[2:])
            return to_features(F.leaky_relu(fine + to_tokens(skip), NEGATIVE_SLOPE, inplace=True))
        upsampled = self.up(coarse)
        # In place, because fresh full-resolution buffers cost more than the arithmetic; not through a crop,
        # whose backward pass would copy the whole buffer.
        merged = upsampled.add_(skip) if upsampled.shape == skip.shape else crop(upsampled, skip.shape[2:]) + skip
        return F.leaky_relu(merged, NEGATIVE_SLOPE, inplace=True)


class DetailStem(nn.Module):
    """The start of the detail path that carries small lesions past the encoder: full and half resolution."""

    def __init__(self, in_channels: int, widths: PerAxis, kernels: list[PerAxis], stride: PerAxis) -> None:
        super().__init__()
        first = build_convolution(in_channels, widths[0], kernels[0])
        nn.init.kaiming_normal_(first.weight)
        self.full = nn.Sequential(first, build_activation())  # no norm: it would cost more than the convolution
        self.halved = ConvBlock(widths[0], widths[1], kernels[1], stride)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        first: Any = self.full[0]
        if uses_im2col(image):
            full = convolve_by_im2col(image, first.weight, first.bias, first.stride, first.padding)
            full = F.leaky_relu(full, NEGATIVE_SLOPE)  # not in place: autograd would copy the base of this view
        else:
            full = self.full(image)
        return full, self.halved(full)
