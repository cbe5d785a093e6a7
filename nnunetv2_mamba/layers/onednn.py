"""Two cases in which PyTorch's choice of CPU kernel is slow and oneDNN's, which it ships, is not."""

from typing import Any

import torch
from torch import Tensor, nn

MIN_ROWS = 512  # below this, repacking the weights costs more than oneDNN saves


def _can_use_onednn(tensor: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
    )


def apply_frozen_linear(layer: nn.Linear, tokens: Tensor) -> Tensor:
    """`layer(tokens)`. MKL's matrix product runs at under half of oneDNN's speed on AMD processors."""
    if not _can_use_onednn(tokens) or tokens.numel() < MIN_ROWS * layer.in_features or layer.weight.requires_grad:
        return layer(tokens)
    return _FrozenLinear.apply(tokens, layer.weight, layer.bias)


class _FrozenLinear(torch.autograd.Function):
    """A convolution's own backward pass would keep the input, which only the weights' gradient needs."""

    @staticmethod
    def forward(context: Any, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return _multiply_with_onednn(tokens, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _multiply_with_onednn(gradient, context.weight.T.contiguous(), None), None, None


def _multiply_with_onednn(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = tokens.contiguous().view(1, -1, 1, tokens.shape[-1]).movedim(-1, 1)
    product = torch.mkldnn_convolution(rows, weight[..., None, None], bias, (0, 0), (1, 1), (1, 1), 1)
    return product.movedim(1, -1).reshape(*tokens.shape[:-1], -1)


class Conv3d(nn.Conv3d):
    """With a batch of one and few channels, as in prediction, PyTorch would unfold the whole volume."""

    def forward(self, features: Tensor) -> Tensor:
        if features.is_cpu and features.shape[2] == 2 and torch.is_autocast_enabled("cpu"):
            # At this depth, oneDNN's bfloat16 kernel leaves part of the weights' gradient unwritten.
            with torch.autocast("cpu", enabled=False):
                return self.forward(features.float())
        if not _can_use_onednn(features):
            return super().forward(features)
        padding: tuple[int, ...] = self.padding  # type: ignore[assignment]
        return torch.mkldnn_convolution(
            features, self.weight, self.bias, padding, self.stride, self.dilation, self.groups
        )
