"""`selective_scan` beside its peers: python -m benchmarks.scan [--device cuda]"""

import argparse
import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.timing import capture_graph, measure_median_seconds, print_header, print_row
from nnunetv2_mamba.ops import selective_scan
from nnunetv2_mamba.ops.selective_scan.backends import load_backend
from nnunetv2_mamba.ops.selective_scan.interface import Scan
from nnunetv2_mamba.utils.devices import describe_device

SHAPES = [(2, 32768, 128), (2, 4096, 256), (8192, 9, 64), (3, 5000, 200)]  # batch, length, channels
GPU_SHAPES = [(2, 262144, 128), (262144, 9, 64)]
STATE = 16


def scan_with_pytorch_loop(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor) -> Tensor:
    """A tuned loop: `unbind` keeps backward linear, and each step's temporaries stay in cache."""
    state, outputs = u.new_zeros(len(u), *A.shape), []
    steps = (delta[..., None], (delta * u)[..., None], B[:, :, None], C[..., None])
    for delta_t, drive_t, B_t, C_t in zip(*(part.unbind(1) for part in steps), strict=True):
        state = torch.addcmul(drive_t * B_t, torch.exp(delta_t * A), state)
        outputs.append(state @ C_t)
    return torch.stack(outputs, 1)[..., 0] + D * u


def scan_with_mambapy(*inputs: Tensor) -> Tensor:
    from mambapy.mamba import MambaBlock

    return MambaBlock.selective_scan(None, *inputs)


def run_function(function: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor | None) -> None:
    with torch.set_grad_enabled(upstream is not None):
        output = function(*inputs)
    if upstream is not None:
        torch.autograd.grad(output, inputs, upstream)


def run_backend(name: str, inputs: list[Tensor], upstream: Tensor | None) -> None:
    u, delta, A, B, C, D = (tensor.detach() for tensor in inputs)
    backend, scan = load_backend(name), Scan(u, delta, A, B, C, D, None, torch.zeros_like(D), False, False)
    _, states = backend.forward(scan, upstream is not None)
    if upstream is not None:
        backend.backward(scan, states, upstream)


def scan_with_mamba_ssm(*inputs: Tensor) -> Tensor:
    """With the changes of layout that a (batch, length, channels) caller pays for."""
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

    return selective_scan_fn(*(t.mT.contiguous() if t.ndim == 3 else t for t in inputs)).mT.contiguous()


def get_implementations(device: torch.device) -> dict[str, Callable[..., None]]:
    """Ours first. On CUDA that is the Triton back end, whichever `selective_scan` would choose."""
    if device.type == "cpu":
        functions: dict[str, Callable[..., Tensor]]
        functions = {"Ours": selective_scan, "PyTorch loop": scan_with_pytorch_loop, "mambapy": scan_with_mambapy}
        return {name: functools.partial(run_function, function) for name, function in functions.items()}
    runs: dict[str, Callable[..., None]] = {name: functools.partial(run_backend, name) for name in ("triton", "torch")}
    if importlib.util.find_spec("mamba_ssm"):
        runs["mamba-ssm"] = functools.partial(run_function, scan_with_mamba_ssm)
    return runs


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--shape", type=int, nargs=3, action="append", metavar=("BATCH", "LENGTH", "CHANNELS"))
    arguments = parser.parse_args(argv)
    device = arguments.device
    runs = get_implementations(device)
    columns, roofline = [*(f"{name} (ms)" for name in runs), "Over the best peer"], None
    if "triton" in runs:
        from benchmarks.roofline import measure_roofline

        columns, roofline = [*columns, "Over the roofline bound"], measure_roofline(device)
    print(describe_device(device))
    print_header("Batch, length, channels", "Pass", *columns)
    for batch, length, channels in arguments.shape or SHAPES + (GPU_SHAPES if device.type == "cuda" else []):
        u, delta, upstream = (torch.randn(batch, length, channels, device=device) for _ in range(3))
        B, C = (torch.randn(batch, length, STATE, device=device) for _ in "BC")
        A = -torch.arange(1.0, STATE + 1, device=device).repeat(channels, 1)
        inputs = [t.requires_grad_() for t in (u, delta.abs() * 0.05, A, B, C, torch.ones_like(A[:, 0]))]
        candidates: dict[str, Callable[[], object]]
        for name, gradient in (("forward", None), ("forward + backward", upstream)):
            candidates = {key: functools.partial(run, inputs, gradient) for key, run in runs.items()}
            if device.type == "cuda":  # as in a training step; Python launches these kernels more slowly than they run
                candidates = {key: capture_graph(run) for key, run in candidates.items()}
            own_seconds, *peer_seconds = seconds = list(
                measure_median_seconds(candidates, device, arguments.repeats).values()
            )
            cells = [*(f"{1000 * value:.3f}" for value in seconds), f"{min(peer_seconds) / own_seconds:.1f}x"]
            if roofline:
                cells.append(
                    f"{own_seconds / roofline.get_seconds(batch, length, channels, STATE, gradient is not None):.1f}"
                )
            print_row(f"{batch}, {length}, {channels}", name, *cells)


if __name__ == "__main__":
    main()
