"""`selective_scan` as a custom operator, so that torch.compile sees one opaque node in each direction."""

from typing import Any

import torch
from torch import Tensor

from nnunetv2_mamba.ops.selective_scan.backends import select_backend
from nnunetv2_mamba.ops.selective_scan.interface import Scan

MAX_STATE_SIZE = 256  # the GPU kernels hold a state in registers

_SCAN_SCHEMA = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor D, Tensor? z, Tensor delta_bias, "
    "bool delta_softplus, bool reverse"
)


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    reverse: bool = False,
) -> Tensor:
    """Mamba's recurrence `h = exp(delta * A) * h + delta * B * u`, `y = (C . h + D * u) * silu(z)`.

    `u`, `delta` and `z` are (batch, length, channels), `A` is (channels, state), `B` and `C` are
    (batch, length, state), `D` and `delta_bias` are (channels,). `delta_bias` is added to `delta` before the
    optional softplus. `reverse` scans from the last step to the first.

    The state is float32 (float64 for a float64 `u`) and the output has the type of `u`. Outputs can exceed
    float16's range: pass a float32 `u` beside half-precision others if they may.
    """
    _check_arguments(u, A, delta=delta, B=B, C=C, D=D, z=z, delta_bias=delta_bias)
    D = A.new_zeros(A.shape[0]) if D is None else D
    delta_bias = A.new_zeros(A.shape[0]) if delta_bias is None else delta_bias
    tensors = (u, delta, A, B, C, D, z, delta_bias)
    save_states = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    return scan_forward(*tensors, delta_softplus, reverse, save_states)[0]


def _check_arguments(u: Tensor, A: Tensor, **others: Tensor | None) -> None:
    """The kernels do no bounds checking of their own."""
    if u.ndim != 3 or A.ndim != 2 or u.numel() == 0 or not 0 < A.shape[1] <= MAX_STATE_SIZE:
        raise ValueError(
            f"u must be a non-empty (batch, length, channels) and A (channels, state) with a state of 1 to "
            f"{MAX_STATE_SIZE}; got {tuple(u.shape)} and {tuple(A.shape)}"
        )
    (batch, length, channels), state = u.shape, A.shape[1]
    shapes = {"A": (channels, state), "B": (batch, length, state), "C": (batch, length, state)}
    shapes.update({"D": (channels,), "delta_bias": (channels,)})
    for name, tensor in {"u": u, "A": A, **others}.items():
        if tensor is None:
            continue
        shape = shapes.get(name, (batch, length, channels))
        if tensor.shape != shape or tensor.device != u.device or not tensor.is_floating_point():
            raise ValueError(
                f"{name} must be a floating-point tensor of shape {shape} on {u.device}; "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
            )


@torch.library.custom_op(
    "nnunetv2_mamba::scan_forward",
    mutates_args=(),
    schema=f"({_SCAN_SCHEMA}, bool save_states) -> (Tensor, Tensor)",
)
def scan_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    scan = Scan(*arguments[:-1])
    output, states = select_backend(scan.u.device, scan.u.dtype).forward(scan, arguments[-1])
    return output.to(scan.u.dtype).contiguous(), states.contiguous()


@torch.library.custom_op(
    "nnunetv2_mamba::scan_backward",
    mutates_args=(),
    schema=f"(Tensor states, Tensor grad_output, {_SCAN_SCHEMA}) -> Tensor[]",
)
def scan_backward(states: Tensor, grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    """The gradients of the tensors that are present, in order."""
    scan = Scan(*arguments)
    gradients = select_backend(scan.u.device, scan.u.dtype).backward(scan, states, grad_output)
    pairs = zip(gradients, arguments, strict=False)
    return [gradient.to(tensor.dtype).contiguous() for gradient, tensor in pairs if gradient is not None]


@scan_forward.register_fake
def _infer_forward_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    scan = Scan(*arguments[:-1])
    return scan.u.new_empty(scan.u.shape), scan.allocate_states(arguments[-1])


@scan_backward.register_fake
def _infer_backward_outputs(states: Tensor, grad_output: Tensor, *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments if isinstance(tensor, Tensor)]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.delta_softplus, ctx.reverse, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *tensors)


def _compute_gradients(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    states, *tensors = ctx.saved_tensors
    grad_output = torch.zeros_like(tensors[0]) if grad_output is None else grad_output
    gradients = iter(scan_backward(states, grad_output, *tensors, ctx.delta_softplus, ctx.reverse))
    return *(None if tensor is None else next(gradients) for tensor in tensors), None, None, None


scan_forward.register_autograd(_compute_gradients, setup_context=_save_for_backward)
