"""The scan in plain PyTorch, for any device.

All chunks advance side by side, so a sequence of any length takes CHUNK_SIZE steps plus a logarithmic scan.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nnunetv2_mamba.ops.selective_scan.interface import CHUNK_SIZE, Gradients, Scan

HISTORY_ELEMENTS = 2**26  # bounds the recomputed states that backward holds at once


class _Chunks:
    """A scan's sequences in scan order, cut into (batch * chunks, steps, width)."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.batch, self.length, _ = scan.u.shape
        self.steps = min(CHUNK_SIZE, self.length)
        self.raw_delta = scan.delta.to(scan.state_dtype) + scan.delta_bias
        # The last chunk is padded with delta = 0, which leaves the state as it is.
        self.delta = self.split_sequence(F.softplus(self.raw_delta) if scan.delta_softplus else self.raw_delta)
        self.u, self.B, self.C = self.split_sequence(scan.u), self.split_sequence(scan.B), self.split_sequence(scan.C)
        self.A = scan.A.T.to(scan.state_dtype)  # (state, channels)

    def split_sequence(self, sequence: Tensor) -> Tensor:
        sequence = sequence.flip(1) if self.scan.reverse else sequence
        padded = F.pad(sequence.to(self.scan.state_dtype), (0, 0, 0, -self.length % self.steps))
        return padded.reshape(-1, self.steps, sequence.shape[-1])

    def join_chunks(self, chunks: Tensor) -> Tensor:
        sequence = chunks.reshape(self.batch, -1, chunks.shape[-1])[:, : self.length]
        return sequence.flip(1) if self.scan.reverse else sequence

    def make_zero_states(self) -> Tensor:
        return self.u.new_zeros(len(self.u), *self.A.shape)

    def compute_decay(self, step: int, rows: slice = slice(None)) -> Tensor:
        return torch.exp(self.delta[rows, step, None] * self.A)

    def advance_state(self, state: Tensor, step: int, rows: slice = slice(None)) -> Tensor:
        drive = (self.delta[rows, step] * self.u[rows, step])[:, None] * self.B[rows, step, :, None]
        return torch.addcmul(drive, self.compute_decay(step, rows), state)

    def pass_states(self, local: Tensor, backwards: bool) -> Tensor:
        """Each chunk's initial state, given its final state from a zero initial state."""
        decay = torch.exp(self.delta.sum(1, keepdim=True) * self.A)
        total, decay = (part.unflatten(0, (self.batch, -1)) for part in (local, decay))
        if backwards:
            total, decay = total.flip(1), decay.flip(1)
        offset = 1
        while offset < total.shape[1]:
            total[:, offset:] += decay[:, offset:] * total[:, :-offset]
            decay[:, offset:] = decay[:, offset:] * decay[:, :-offset]
            offset *= 2
        initial_states = _prepend_zero_state(total[:, :-1])
        return (initial_states.flip(1) if backwards else initial_states).flatten(0, 1)


def _prepend_zero_state(states: Tensor) -> Tensor:
    return torch.cat([states.new_zeros(len(states), 1, *states.shape[2:]), states], 1)


def forward(scan: Scan, save_states: bool) -> tuple[Tensor, Tensor]:
    chunks = _Chunks(scan)
    state = chunks.make_zero_states()
    if chunks.length > CHUNK_SIZE:
        for step in range(CHUNK_SIZE):
            state = chunks.advance_state(state, step)
        state = chunks.pass_states(state, backwards=False)
    states = scan.allocate_states(save_states)
    if save_states:
        states.copy_(state.unflatten(0, (chunks.batch, -1))[:, 1:])
    output = chunks.u * scan.D
    for step in range(chunks.steps):
        state = chunks.advance_state(state, step)
        output[:, step] += (state * chunks.C[:, step, :, None]).sum(1)
    output = chunks.join_chunks(output)
    return output if scan.z is None else output * F.silu(scan.z.to(output.dtype)), states


def backward(scan: Scan, states: Tensor, grad_output: Tensor) -> Gradients:
    chunks = _Chunks(scan)
    z = None if scan.z is None else scan.z.to(scan.state_dtype)
    grad_y = chunks.split_sequence(grad_output if z is None else grad_output * F.silu(z))

    adjoints = chunks.make_zero_states()  # the loss's gradient with respect to the state that leaves each chunk
    if chunks.length > CHUNK_SIZE:
        for step in reversed(range(CHUNK_SIZE)):
            adjoints = (adjoints + grad_y[:, step, None] * chunks.C[:, step, :, None]) * chunks.compute_decay(step)
        adjoints = chunks.pass_states(adjoints, backwards=True)

    initial_states = _prepend_zero_state(states).flatten(0, 1)
    y, grad_u, grad_delta = chunks.u * scan.D, grad_y * scan.D, torch.empty_like(grad_y)
    grad_A, grad_B, grad_C = (torch.zeros_like(part) for part in (chunks.A, chunks.B, chunks.C))
    rows_per_group = max(1, HISTORY_ELEMENTS // (chunks.steps * chunks.A.numel()))
    for first in range(0, len(initial_states), rows_per_group):
        rows = slice(first, first + rows_per_group)
        history = [initial_states[rows]]
        for step in range(chunks.steps):
            history.append(chunks.advance_state(history[-1], step, rows))
        adjoint = adjoints[rows]
        for step in reversed(range(chunks.steps)):
            delta, u, upstream = (part[rows, step, None] for part in (chunks.delta, chunks.u, grad_y))
            B, C = chunks.B[rows, step, :, None], chunks.C[rows, step, :, None]
            state = history.pop()
            y[rows, step] += (state * C).sum(1)
            grad_C[rows, step] = (state * upstream).sum(2)
            adjoint = adjoint + upstream * C
            grad_B[rows, step] = (adjoint * (delta * u)).sum(2)
            grad_drive = (adjoint * B).sum(1)
            adjoint = adjoint * chunks.compute_decay(step, rows)
            grad_exponent = adjoint * history[-1]
            grad_A += (grad_exponent * delta).sum(0)
            grad_u[rows, step] += grad_drive * delta[:, 0]
            grad_delta[rows, step] = grad_drive * u[:, 0] + (grad_exponent * chunks.A).sum(1)

    grad_delta = chunks.join_chunks(grad_delta)
    if scan.delta_softplus:
        grad_delta = grad_delta * chunks.raw_delta.sigmoid()
    return Gradients(
        u=chunks.join_chunks(grad_u),
        delta=grad_delta,
        A=grad_A.T,
        B=chunks.join_chunks(grad_B),
        C=chunks.join_chunks(grad_C),
        D=(grad_y * chunks.u).sum((0, 1)),
        z=None if z is None else grad_output * chunks.join_chunks(y) * z.sigmoid() * (1 + z - F.silu(z)),
        delta_bias=grad_delta.sum((0, 1)),
    )
