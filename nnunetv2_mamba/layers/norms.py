"""Normalisation layers with PyTorch's parameters and results, and less memory traffic on a GPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_mamba.layers.forms import uses_gpu_form, uses_triton_kernel
from nnunetv2_mamba.layers.grids import to_features, to_tokens

CHANNELS_PER_GROUP = 4


class GroupNorm(nn.GroupNorm):
    """Per sample like nnU-Net's instance norm, but with the channels last, and defined on a 1x1 grid."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels // math.gcd(channels, CHANNELS_PER_GROUP), channels)

    def forward(self, features: Tensor) -> Tensor:
        if not uses_gpu_form("group_norm", features):
            return super().forward(features)
        # PyTorch's CUDA kernel would move the channels first, and give a whole group to one thread block.
        tokens = to_tokens(features)
        voxels = tokens.flatten(1, -2).float()
        variance, mean = (
            part.unflatten(2, (self.num_groups, -1)) for part in torch.var_mean(voxels, 1, correction=0, keepdim=True)
        )
        between, mean = torch.var_mean(mean, 3, correction=0, keepdim=True)
        scale = (variance.mean(3, keepdim=True) + between + self.eps).rsqrt() * self.weight.view(self.num_groups, -1)
        shift = self.bias - (mean * scale).flatten(2)
        return to_features(torch.addcmul(shift, voxels, scale.flatten(2)).to(tokens.dtype).view(tokens.shape))


def apply_layer_norm(layer: nn.LayerNorm, tokens: Tensor) -> Tensor:
    """`layer(tokens)`. The GPU form keeps half precision, where autocast would write two float32 copies."""
    weight, bias = layer.weight, layer.bias
    if uses_triton_kernel("layer_norm", tokens):
        from nnunetv2_mamba.ops.layer_norm import triton_backend

        return triton_backend.apply_layer_norm(tokens, weight, bias, layer.eps)
    if tokens.dtype == torch.float32 or not uses_gpu_form("layer_norm", tokens):
        return F.layer_norm(tokens, layer.normalized_shape, weight, bias, layer.eps)
    with torch.autocast(tokens.device.type, enabled=False):  # the kernel accumulates in float32
        return F.layer_norm(tokens, layer.normalized_shape, weight.to(tokens.dtype), bias.to(tokens.dtype), layer.eps)


class LayerNorm(nn.LayerNorm):
    def forward(self, tokens: Tensor) -> Tensor:
        return apply_layer_norm(self, tokens)
