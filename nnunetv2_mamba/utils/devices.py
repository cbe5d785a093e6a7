"""Device capabilities, and transfers that do not block the host."""

import contextlib
import platform
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor


def describe_device(device: torch.device) -> str:
    """Describe the hardware and the PyTorch version."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{platform.machine()} {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def supports_bfloat16(device: torch.device) -> bool:
    """Whether `device` is a GPU with bfloat16 tensor cores."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product of `tensor` runs: autocast's if that is enabled."""
    if tensor.is_meta or not torch.is_autocast_enabled(tensor.device.type):  # the meta device has no autocast
        return tensor.dtype
    return torch.get_autocast_dtype(tensor.device.type)


@contextlib.contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Make any call that would wait for a CUDA device raise RuntimeError, in every thread."""
    if not torch.cuda.is_available():
        yield
        return
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy asynchronously. From pageable memory, the host would wait for all queued kernels."""
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
