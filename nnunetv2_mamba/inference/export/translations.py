"""The PyTorch operators that the exporter cannot translate, or translates in a way that does not suit our networks."""

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18 as op

from nnunetv2_mamba.ops.selective_scan.onnx_translation import translate_scan_forward


def translate_split(tensor: Any, split_size: int, dim: int = 0) -> list[Any]:
    """As slices, because the optimiser does not fold a `Split` of a weight. `chunk` is decomposed into this."""
    return [op.Slice(tensor, [start], [start + split_size], [dim]) for start in range(0, tensor.shape[dim], split_size)]


def translate_group_norm(
    features: Any, group_count: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Any:
    """Averages one axis at a time. ONNX Runtime's own norm takes one float32 sum over a group's million elements,
    which is off by 1e-3 where a patch is nearly constant."""
    batch_size, channel_count, *grid = features.shape
    channel_shape = [group_count, channel_count // group_count]

    def compute_group_mean(values: Any) -> Any:
        for axis in range(2 + len(grid), 1, -1):
            values = op.ReduceMean(values, [axis])
        return values

    grouped = op.Reshape(features, [batch_size, *channel_shape, *grid])
    centered = op.Sub(grouped, compute_group_mean(grouped))
    scale = op.Reciprocal(op.Sqrt(op.Add(compute_group_mean(op.Mul(centered, centered)), op.Constant(value_float=eps))))
    if weight is not None:
        scale = op.Mul(scale, op.Reshape(weight, channel_shape + [1] * len(grid)))
    normalized = op.Reshape(op.Mul(centered, scale), list(features.shape))
    return normalized if bias is None else op.Add(normalized, op.Reshape(bias, [channel_count] + [1] * len(grid)))


TRANSLATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.ops.aten.group_norm.default: translate_group_norm,
    torch.ops.aten.split.Tensor: translate_split,
    torch.ops.nnunetv2_mamba.scan_forward.default: translate_scan_forward,
}
