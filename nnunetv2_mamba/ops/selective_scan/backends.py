"""Which back end runs on a device, and the check that a GPU back end passes before it is trusted."""

import functools
import importlib
import os
from typing import cast

import torch

from nnunetv2_mamba.ops.selective_scan.interface import CHUNK_SIZE, Backend, Scan
from nnunetv2_mamba.utils.errors import InputError
from nnunetv2_mamba.utils.verification import passes_check, require_close

BACKEND_VARIABLE = "nnUNet_mamba_scan_backend"
# Numba's kernels take CPU tensors only. The first of each list is the default.
BACKENDS = {"cpu": ("numba", "torch"), "cuda": ("triton", "mamba_ssm", "torch")}


def load_backend(name: str) -> Backend:
    """Imported on demand: Numba and Triton are slow to import, and mamba-ssm is optional."""
    return cast(Backend, importlib.import_module(f"{__package__}.{name}_backend"))


def select_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    return load_backend(select_backend_name(device, dtype))


@functools.cache
def select_backend_name(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """The back end that BACKEND_VARIABLE names, which must work, or else the device's default, which may fall back."""
    names = ("torch",) if dtype == torch.float64 else BACKENDS.get(device.type, ("torch",))
    if name := os.environ.get(BACKEND_VARIABLE):
        if name not in names:
            raise InputError(f"{BACKEND_VARIABLE}={name!r} cannot scan {dtype} on {device}. Use {' or '.join(names)}.")
        try:
            check_backend(name, device, dtype)
        except Exception as error:
            raise InputError(
                f"{BACKEND_VARIABLE}={name!r} fails on {device}: {type(error).__name__}: {error}"
            ) from error
        return name
    if names[0] == "triton" and not passes_check("Triton scan", device, lambda: check_backend("triton", device, dtype)):
        return "torch"
    return names[0]


def check_backend(name: str, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
    """Raise unless a short and a long scan, forward and backward, agree with the PyTorch back end."""
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random stream alone
    tolerance = max(1e-3, 8 * torch.finfo(dtype).eps)

    def sample_normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        for length, reverse in ((9, False), (4 * CHUNK_SIZE + 3, True)):
            u, delta, z, grad_output = sample_normal(4, 2, length, 24).to(dtype)
            B, C = sample_normal(2, 2, length, 16).to(dtype)
            A, D, delta_bias = -sample_normal(24, 16).exp(), sample_normal(24), sample_normal(24) - 2
            scan = Scan(u, delta, A, B, C, D, z, delta_bias, True, reverse)
            results = []
            for backend in (load_backend(name), load_backend("torch")):
                output, states = backend.forward(scan, True)
                results.append({"output": output, **backend.backward(scan, states, grad_output)._asdict()})
            for key, expected in results[1].items():
                require_close(key, results[0][key], expected, tolerance)
