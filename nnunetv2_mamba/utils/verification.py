"""The check that a GPU path passes on first use: its compiler or driver may differ from the tested ones."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

logger = logging.getLogger(__name__)


def passes_check(path_name: str, device: torch.device, check: Callable[[], None]) -> bool:
    """Whether `check` returns. If it raises, log the reason, since the caller falls back to a plain path."""
    try:
        check()
    except Exception as error:  # whatever a compiler or driver raises must not end a training run
        logger.warning("Not using the %s on %s: %s: %s", path_name, device, type(error).__name__, error)
        return False
    return True


def require_close(name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise ArithmeticError unless the relative L2 error is below `tolerance`."""
    error = float((actual.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30))
    if not error < tolerance:
        raise ArithmeticError(f"{name} differs from the plain path's by {error:.1e}")


def require_same_gradients(
    function: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    shapes: Sequence[Sequence[int]],
    device: torch.device,
) -> None:
    """Raise ArithmeticError unless both functions give the same output and gradients on random float32 inputs."""
    generator = torch.Generator().manual_seed(0)  # leaves the caller's random stream alone
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),  # hides this from a checkpoint
    ):
        inputs = [torch.randn(shape, generator=generator, device="cpu").to(device).requires_grad_() for shape in shapes]
        outputs = function(*inputs), reference(*inputs)
        actual, expected = ([each.detach(), *torch.autograd.grad(each.sin().sum(), inputs)] for each in outputs)
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        require_close(f"the gradient of input {index - 1}" if index else "the output", *pair, tolerance=0.01)
