"""What every scan back end receives and returns."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

CHUNK_SIZE = 16  # steps between saved states; backward recomputes the states inside a chunk


class Scan(NamedTuple):
    """The arguments of `selective_scan`, checked, with zeros for a missing `D` or `delta_bias`."""

    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor
    z: Tensor | None
    delta_bias: Tensor
    delta_softplus: bool
    reverse: bool

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.promote_types(self.u.dtype, torch.float32)

    def allocate_states(self, save: bool) -> Tensor:
        """An empty tensor for the states between chunks, in scan order: (batch, chunks - 1, state, channels)."""
        batch, length, channels = self.u.shape
        count = (length - 1) // CHUNK_SIZE if save else 0
        return self.u.new_empty((batch, count, self.A.shape[1], channels), dtype=self.state_dtype)


class Gradients(NamedTuple):
    """One per tensor of a `Scan`, in its shape, with any strides and floating type."""

    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor
    z: Tensor | None
    delta_bias: Tensor


class Backend(Protocol):
    def forward(self, scan: Scan, save_states: bool) -> tuple[Tensor, Tensor]:
        """The output, and `scan.allocate_states(save_states)` filled."""

    def backward(self, scan: Scan, states: Tensor, grad_output: Tensor) -> Gradients: ...


def make_columns_contiguous(tensor: Tensor) -> Tensor:
    """Kernels follow any row stride, so the halves of a projection need no copy, but read columns in blocks."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
