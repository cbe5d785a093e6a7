import multiprocessing
import subprocess
import sys
import types

import pytest
import torch

from nnunetv2_mamba.ops import selective_scan
from nnunetv2_mamba.ops.selective_scan import backends, torch_backend
from nnunetv2_mamba.ops.selective_scan import operator as scan
from nnunetv2_mamba.utils.errors import InputError
from tests.ops.reference import (
    compute_output_and_gradients,
    compute_relative_error,
    make_random_inputs,
    run_reference_scan,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float64: 1e-10}


@pytest.fixture(params=["numba", "torch", "triton", "mamba_ssm"])
def device(request, monkeypatch):
    """Forces one back end, poisons fresh buffers with NaN, and gives the device to run it on."""
    if request.param != "torch":
        pytest.importorskip(request.param)
    monkeypatch.setattr(scan, "select_backend", lambda *_: backends.load_backend(request.param))
    torch.use_deterministic_algorithms(True, warn_only=True)  # also fills torch.empty with NaN
    yield "cpu" if request.param == "numba" else DEVICE
    torch.use_deterministic_algorithms(False)


def assert_matches_reference(inputs, **options):
    u = inputs["u"]
    upstream = torch.randn_like(u)
    actual = compute_output_and_gradients(selective_scan, inputs, upstream, **options)
    exact_inputs = {name: tensor.double().cpu() for name, tensor in inputs.items()}
    expected = compute_output_and_gradients(run_reference_scan, exact_inputs, upstream.double().cpu(), **options)
    assert actual["output"].dtype == u.dtype
    for name, value in expected.items():
        assert compute_relative_error(actual[name], value) < TOLERANCE[u.dtype], name


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (3, 9, 20, 16), (1, 16, 16, 4), (2, 17, 5, 3), (1, 70, 33, 16)])
def test_output_and_gradients_at_awkward_sizes(device, shape, reverse):
    assert_matches_reference(make_random_inputs(*shape, device=device), delta_softplus=True, reverse=reverse)


def test_without_the_optional_arguments(device):
    assert_matches_reference(make_random_inputs(2, 37, 7, 8, device=device, plain=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(device, dtype):
    assert_matches_reference(make_random_inputs(1, 45, 16, 16, dtype, device), delta_softplus=True)


def test_strided_inputs(device):
    inputs = make_random_inputs(2, 35, 16, 4, device=device)
    inputs["u"], inputs["z"] = torch.cat([inputs["u"], inputs["z"]], 2).chunk(2, 2)
    inputs["delta"] = inputs["delta"].mT.contiguous().mT
    inputs["B"] = inputs["B"].repeat_interleave(2, 1)[:, ::2]
    inputs["C"] = inputs["C"][:1].expand(2, -1, -1)
    inputs["D"] = inputs["D"].repeat_interleave(2)[::2]
    assert_matches_reference(inputs, delta_softplus=True, reverse=True)


def test_extreme_step_sizes_and_gates(device):
    inputs = make_random_inputs(1, 20, 16, 4, device=device)
    inputs["delta"] *= 100
    inputs["z"] *= 100
    assert_matches_reference(inputs, delta_softplus=True)


def test_nan_is_passed_on_and_stays_in_its_sequence(device):
    inputs = make_random_inputs(2, 20, 4, 4, device=device)
    inputs["delta"][0, 3, 1] = torch.nan
    output = selective_scan(**inputs, delta_softplus=True)
    assert output[0, 3:, 1].isnan().all()
    assert output.isnan().sum() == 17


def test_a_long_sequence_on_the_default_back_end():
    assert_matches_reference(make_random_inputs(2, 4099, 40, 16, device=DEVICE), delta_softplus=True)


def test_262144_half_precision_steps_reach_the_closed_form():
    length, rate, step = 2**18, 2.0**-4, 2.0**-9
    ones = torch.ones(1, length, 1, dtype=torch.float16, device=DEVICE)
    A = torch.full((1, 1), -rate, device=DEVICE)
    output = selective_scan(ones.float() * 1e5, ones * step, A, ones, ones)
    exponent = torch.tensor(-rate * step, dtype=torch.float64)
    expected = 1e5 * step * torch.expm1(exponent * torch.arange(1, length + 1)) / torch.expm1(exponent)
    assert expected[-1] > 1e6
    assert compute_relative_error(output.flatten(), expected) < 2e-3


def test_float64_is_computed_in_float64():
    inputs = {name: tensor.double() for name, tensor in make_random_inputs(2, 40, 3, 2).items()}
    assert_matches_reference(inputs, delta_softplus=True)


@pytest.mark.parametrize("device", ["torch"], indirect=True)
def test_torch_backward_in_several_groups(device, monkeypatch):
    monkeypatch.setattr(torch_backend, "HISTORY_ELEMENTS", 16 * 12 * 3)
    assert_matches_reference(make_random_inputs(2, 70, 3, 4, device=device), delta_softplus=True)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_triton_programs_that_take_several_sequences(device, monkeypatch):
    monkeypatch.setattr(backends.load_backend("triton"), "NUM_PROGRAMS", 1)
    assert_matches_reference(make_random_inputs(5, 9, 3, 4, device=device), delta_softplus=True)
    assert_matches_reference(make_random_inputs(1, 70, 3, 4, device=device), delta_softplus=True)


def test_gradients_repeat_exactly():
    inputs = make_random_inputs(2, 300, 48, 16, device=DEVICE)
    upstream = torch.randn_like(inputs["u"])
    first, second = (compute_output_and_gradients(selective_scan, inputs, upstream, delta_softplus=True) for _ in "12")
    exact = backends.select_backend_name(inputs["u"].device) != "mamba_ssm"  # which sums with atomics
    torch.testing.assert_close(first, second, rtol=0 if exact else 1e-4, atol=0 if exact else 1e-4)


@pytest.mark.parametrize("length", [9, 40])
@pytest.mark.parametrize("gated", [False, True])
def test_opcheck(length, gated):
    inputs = {name: t.requires_grad_() for name, t in make_random_inputs(2, length, 20, 4, device=DEVICE).items()}
    inputs["z"] = inputs["z"] if gated else None
    tensors = [inputs[name] for name in ("u", "delta", "A", "B", "C", "D", "z", "delta_bias")]
    results = torch.library.opcheck(scan.scan_forward, (*tensors, True, gated, True))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("name", "shape"), [("B", (2, 8, 4)), ("A", (5, 4)), ("D", (7,)), ("z", (2, 9, 1))])
def test_a_wrong_shape_is_named(name, shape):
    with pytest.raises(ValueError, match=f"^{name} must be .* got torch.float32 of shape"):
        selective_scan(**make_random_inputs(2, 9, 6, 4) | {name: torch.zeros(shape)})


def _scan_in_child(inputs, expected):
    torch.set_num_threads(1)  # as nnU-Net's workers do
    sys.exit(0 if torch.equal(selective_scan(**inputs), expected) else 1)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks workers")
def test_the_cpu_kernel_survives_fork():
    pytest.importorskip("numba")
    inputs = make_random_inputs(4, 50, 32, 4, plain=True)
    child = multiprocessing.get_context("fork").Process(target=_scan_in_child, args=(inputs, selective_scan(**inputs)))
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_imports_are_light_and_the_thread_count_is_left_alone():
    pytest.importorskip("numba")
    program = """
import sys, torch, nnunetv2_mamba.ops
assert not {"numba", "transformers", "triton"} & set(sys.modules)
torch.set_num_threads(1)
x = torch.ones(2, 3, 1)
nnunetv2_mamba.ops.selective_scan(x, x, -x[0, :1], x, x)
print(torch.get_num_threads())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "1"


def test_triton_state_passing_over_several_blocks_of_segments(monkeypatch):
    pytest.importorskip("triton")
    backend = backends.load_backend("triton")
    monkeypatch.setattr(scan, "select_backend", lambda *_: backend)
    monkeypatch.setattr(backend, "MAX_BLOCK_SEGMENTS", 2)
    assert_matches_reference(make_random_inputs(1, 70, 3, 2, device=DEVICE), delta_softplus=True)


@pytest.fixture
def select_with_faulty_triton(monkeypatch):
    """Selects a back end as on a GPU whose Triton kernel gives a wrong gradient."""

    def backward(*arguments):
        gradients = torch_backend.backward(*arguments)
        return gradients._replace(B=gradients.B * 1.01)

    faulty_backend = types.SimpleNamespace(forward=torch_backend.forward, backward=backward)
    monkeypatch.setitem(sys.modules, f"{backends.__package__}.triton_backend", faulty_backend)
    monkeypatch.setitem(sys.modules, "mamba_ssm", None)
    monkeypatch.setitem(backends.BACKENDS, "cpu", backends.BACKENDS["cuda"])
    return lambda: backends.select_backend_name.__wrapped__(torch.device("cpu"))


def test_a_faulty_default_back_end_falls_back_with_a_reason(select_with_faulty_triton, caplog):
    assert select_with_faulty_triton() == "torch"
    assert "B differs" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"), [("triton", "B differs"), ("mamba_ssm", "ModuleNotFoundError"), ("cuda", "Use triton or")]
)
def test_an_explicit_back_end_never_falls_back(select_with_faulty_triton, monkeypatch, name, message):
    monkeypatch.setenv("nnUNet_mamba_scan_backend", name)
    with pytest.raises(InputError, match=message):
        select_with_faulty_triton()


def test_an_explicit_back_end_overrides_the_default(monkeypatch):
    select_backend_name = backends.select_backend_name.__wrapped__
    assert select_backend_name(torch.device("cpu")) == "numba"
    monkeypatch.setenv("nnUNet_mamba_scan_backend", "torch")
    assert select_backend_name(torch.device("cpu")) == "torch"


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_cuda_does_not_fall_back(dtype):
    assert backends.select_backend_name(torch.device("cuda", 0), dtype) == "triton"


class ChannelsFirstScan(torch.autograd.Function):
    """Stands in for mamba-ssm's function, with its argument order and its (batch, width, length) layout."""

    @staticmethod
    def run(*tensors):
        return run_reference_scan(*(t.mT if t.ndim == 3 else t for t in tensors), delta_softplus=True).mT

    @staticmethod
    def forward(ctx, *tensors):
        assert all(tensor.stride(-1) == 1 for tensor in tensors)
        ctx.save_for_backward(*tensors)
        return ChannelsFirstScan.run(*tensors)

    @staticmethod
    def backward(ctx, upstream):
        return torch.func.vjp(ChannelsFirstScan.run, *ctx.saved_tensors)[1](upstream)


def test_the_mamba_ssm_adapter_converts_layout_and_direction(monkeypatch):
    def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
        return ChannelsFirstScan.apply(u, delta, A, B, C, D, z, delta_bias)

    interface = types.SimpleNamespace(selective_scan_fn=selective_scan_fn)
    monkeypatch.setitem(sys.modules, "mamba_ssm.ops.selective_scan_interface", interface)
    monkeypatch.delitem(sys.modules, "nnunetv2_mamba.ops.selective_scan.mamba_ssm_backend", raising=False)
    adapter = backends.load_backend("mamba_ssm")
    del sys.modules[adapter.__name__]
    monkeypatch.setattr(scan, "select_backend", lambda *_: adapter)
    assert_matches_reference(make_random_inputs(2, 21, 6, 4), delta_softplus=True, reverse=True)
