"""The switch between two forms of a layer that compute the same function from the same weights.

The plain form calls PyTorch's operator, and suits a CPU. The GPU form replaces an operator that has a slow CUDA
kernel for our shapes with matrix products and elementwise operations, which use tensor cores and fuse,
or with a Triton kernel.
"""

import contextlib
import functools
import importlib
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Literal

import torch
from torch import Tensor

from nnunetv2_mamba.ops.selective_scan.backends import select_backend_name
from nnunetv2_mamba.utils.verification import passes_check, require_close

Form = Literal[
    "causal_convolution",
    "channel_attention",
    "group_norm",
    "im2col",
    "layer_norm",
    "low_rank_projection",
    "narrow_linear",
    "resize",
    "small_attention",
    "transposed_convolution",
]
ALL_FORMS: tuple[Form, ...] = typing.get_args(Form)
_forced_forms: frozenset[str] | None = None
TOLERANCE = 0.1  # of a network's output. It must allow for bfloat16, and a faulty kernel is far above it.


def uses_gpu_form(form: Form, tensor: Tensor) -> bool:
    if _forced_forms is not None:
        return form in _forced_forms
    return tensor.is_cuda


def uses_triton_kernel(form: Form, tensor: Tensor) -> bool:
    """Whether a form runs as our own kernel. torch.compile fuses the layer by itself, and Triton may be missing."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cuda
        and uses_gpu_form(form, tensor)
        and _has_working_kernels(form, tensor.device)
    )


@functools.cache
def _has_working_kernels(form: Form, device: torch.device) -> bool:
    def check_kernels() -> None:
        importlib.import_module(f"nnunetv2_mamba.ops.{form}.triton_backend").check_kernels(device)

    has_triton = select_backend_name(device, torch.float32) == "triton"
    return has_triton and passes_check(f"Triton {form} kernels", device, check_kernels)


@contextlib.contextmanager
def force_gpu_forms(forms: Collection[Form] = ALL_FORMS) -> Iterator[None]:
    """Use exactly these GPU forms on every device, to test or time them."""
    global _forced_forms
    previous, _forced_forms = _forced_forms, frozenset(forms)
    try:
        yield
    finally:
        _forced_forms = previous


def verify_gpu_forms(predict: Callable[[], Tensor], device: torch.device) -> None:
    """Disable the GPU forms in this process, with a logged reason, unless `predict` gives the same without them."""
    global _forced_forms
    if _forced_forms is not None:
        return
    with force_gpu_forms(()):
        expected = predict()

    def compare_outputs() -> None:
        with force_gpu_forms():
            require_close("the network's output", predict(), expected, TOLERANCE)

    if expected.isfinite().all() and not passes_check("GPU forms of the layers", device, compare_outputs):
        _forced_forms = frozenset()
