"""The scan on mamba-ssm's CUDA kernel, which takes the length last and only scans forwards."""

import torch
from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from torch import Tensor

from nnunetv2_mamba.ops.selective_scan.interface import Gradients, Scan


def _to_length_last(tensor: Tensor, scan: Scan) -> Tensor:
    if tensor.ndim < 3:
        return tensor.float().contiguous()
    return (tensor.flip(1) if scan.reverse else tensor).to(scan.u.dtype).transpose(1, 2).contiguous()


def _to_channels_last(tensor: Tensor, scan: Scan) -> Tensor:
    if tensor.ndim < 3:
        return tensor
    return (tensor.flip(2) if scan.reverse else tensor).transpose(1, 2)


def _convert_inputs(scan: Scan) -> dict[str, Tensor]:
    return {name: _to_length_last(t, scan) for name, t in scan._asdict().items() if isinstance(t, Tensor)}


def forward(scan: Scan, save_states: bool) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        output = selective_scan_fn(**_convert_inputs(scan), delta_softplus=scan.delta_softplus)
    return _to_channels_last(output, scan), scan.allocate_states(save_states).zero_()


def backward(scan: Scan, states: Tensor, grad_output: Tensor) -> Gradients:
    # Its saved states are private to its autograd function, so the forward pass runs again here.
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in _convert_inputs(scan).items()}
    with torch.enable_grad():
        output = selective_scan_fn(**leaves, delta_softplus=scan.delta_softplus)
    gradients = torch.autograd.grad(output, list(leaves.values()), _to_length_last(grad_output, scan))
    converted = {name: _to_channels_last(gradient, scan) for name, gradient in zip(leaves, gradients, strict=True)}
    return Gradients(z=converted.pop("z", None), **converted)
