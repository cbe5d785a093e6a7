"""The Triton kernels of uncompiled layers against PyTorch's operators in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.ops.reference import compute_output_and_gradients, compute_relative_error
from tests.tiny import DEVICE

pytest.importorskip("triton")
from nnunetv2_mamba.ops.causal_convolution import triton_backend as causal_convolution
from nnunetv2_mamba.ops.layer_norm import triton_backend as layer_norm

for_each_dtype = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])


def assert_matches_reference(function, reference, inputs, tolerance, **options):
    upstream = torch.randn_like(next(iter(inputs.values())))
    expected = compute_output_and_gradients(
        reference, {key: value.double() for key, value in inputs.items()}, upstream.double(), **options
    )
    inputs = {name: tensor.to(DEVICE) for name, tensor in inputs.items()}
    actual = compute_output_and_gradients(function, inputs, upstream.to(DEVICE), **options)
    assert actual["output"].dtype == upstream.dtype
    for name, value in expected.items():
        assert compute_relative_error(actual[name], value) < tolerance, name


@for_each_dtype
@pytest.mark.parametrize("shape", [(3, 67, 32), (50, 96), (1, 5), (2, 2500)])
def test_layer_norm(shape, dtype, tolerance, monkeypatch):
    def reference(tokens, weight, bias, eps):
        return F.layer_norm(tokens, weight.shape, weight, bias, eps)

    monkeypatch.setattr(layer_norm, "MAX_PROGRAMS", 2)  # so that a program takes several tiles
    tokens = (5 + torch.randn(shape)).to(dtype).mT.contiguous().mT
    inputs = {"tokens": tokens, "weight": torch.randn(shape[-1]), "bias": torch.randn(shape[-1])}
    assert_matches_reference(layer_norm.apply_layer_norm, reference, inputs, tolerance, eps=0.01)


@for_each_dtype
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(11, 9, 64), (2, 45, 70), (3, 1, 5)])
def test_causal_convolution(shape, reverse, dtype, tolerance):
    def reference(u, weight, bias, reverse):
        flipped_axes = [1] * reverse
        result = F.conv1d(F.pad(u.flip(flipped_axes).mT, (3, 0)), weight, bias, groups=len(bias))
        return F.silu(result).mT.flip(flipped_axes)

    inputs = {"u": torch.randn(shape).to(dtype), "weight": torch.randn(shape[2], 1, 4), "bias": torch.randn(shape[2])}
    assert_matches_reference(causal_convolution.convolve_and_activate, reference, inputs, tolerance, reverse=reverse)


@pytest.mark.parametrize(("backend", "name"), [(layer_norm, "_LayerNorm"), (causal_convolution, "_CausalConvolution")])
def test_the_first_use_check_runs_in_any_mode_and_rejects_a_faulty_gradient(backend, name, monkeypatch):
    device, tensor = torch.device(DEVICE), torch.ones((), requires_grad=True)
    with torch.inference_mode():
        backend.check_kernels(device)
    pending_checks = [backend.check_kernels]

    def check_once_and_square(value):
        while pending_checks:
            pending_checks.pop()(device)
        return value.square()

    checkpoint(check_once_and_square, tensor, use_reentrant=False).backward()
    assert tensor.grad == 2

    backward = getattr(backend, name).backward

    def compute_faulty_gradients(*arguments):
        first, *others = backward(*arguments)
        return 1.1 * first, *others

    monkeypatch.setattr(getattr(backend, name), "backward", staticmethod(compute_faulty_gradients))
    with pytest.raises(ArithmeticError, match="gradient of input 0"):
        backend.check_kernels(device)
