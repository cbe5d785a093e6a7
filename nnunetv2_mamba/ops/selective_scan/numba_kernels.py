"""The fused CPU kernels.

Sequences are (batch, length, width) with any batch and step strides, and channels come in blocks of LANES.
`A` is (blocks, state, LANES) and multiplied by log2(e). Each thread takes one row of `partitions`:
(first sequence, end sequence, first block, end block, index of that range of blocks).
"""

import numpy as np
from numba import njit, prange, types
from numpy import ndarray as Array

from nnunetv2_mamba.ops.selective_scan.interface import CHUNK_SIZE
from nnunetv2_mamba.ops.selective_scan.numba_lanes import (
    LANES,
    LOG2_E,
    Lanes,
    broadcast,
    exp2,
    load,
    reduce_sum,
    sigmoid,
    softplus,
    store,
)

Inputs = tuple[Array, Array, Array, Array, Array, Array, Array, Array, bool, bool, bool]


def _make_contiguous_type(dimensions: int) -> types.Array:
    return types.Array(types.float32, dimensions, "C")


# Declared types compile each kernel once, whatever the strides of its arguments.
_SEQUENCE = types.Array(types.float32, 3, "A", readonly=True)
_INPUTS = types.Tuple(
    [
        *[_SEQUENCE] * 5,
        _make_contiguous_type(3),
        _make_contiguous_type(1),
        _make_contiguous_type(1),
        *[types.boolean] * 3,
    ]
)
_FORWARD = (_INPUTS, _make_contiguous_type(3), _make_contiguous_type(4))
_GRADIENTS = types.Tuple(
    [*[_make_contiguous_type(3)] * 3, *[_make_contiguous_type(4)] * 3, *[_make_contiguous_type(2)] * 2]
)
_BACKWARD = (_INPUTS, _make_contiguous_type(4), _SEQUENCE, _GRADIENTS)


@njit(forceinline=True)
def _compute_step_size(raw: Lanes, delta_softplus: bool) -> Lanes:
    return softplus(raw) if delta_softplus else raw


@njit((types.int64[::1], *_FORWARD), cache=True, nogil=True)
def forward_partition(partition: Array, inputs: Inputs, output: Array, states: Array) -> None:
    u, delta, z, B, C, A, D, delta_bias, gated, delta_softplus, reverse = inputs
    length, state_size = B.shape[1:]
    h = np.empty_like(A)
    for sequence in range(partition[0], partition[1]):
        h.fill(0)
        for step in range(length):
            t = length - 1 - step if reverse else step
            saves_state = step > 0 and step % CHUNK_SIZE == 0 and states.shape[1] > 0
            for block in range(partition[2], partition[3]):
                channel = block * LANES
                if saves_state:
                    for n in range(state_size):
                        store(states, (sequence, step // CHUNK_SIZE - 1, n, channel), load(h, (block, n, 0)))
                index = (sequence, t, channel)
                dt = _compute_step_size(load(delta, index) + load(delta_bias, (channel,)), delta_softplus)
                drive = dt * load(u, index)
                y = load(D, (channel,)) * load(u, index)
                for n in range(state_size):
                    decay = exp2(dt * load(A, (block, n, 0)))
                    state = decay * load(h, (block, n, 0)) + drive * B[sequence, np.uintp(t), n]
                    store(h, (block, n, 0), state)
                    y = y + state * C[sequence, np.uintp(t), n]
                store(output, index, y * load(z, index) * sigmoid(load(z, index)) if gated else y)


@njit((types.int64[::1], types.int64, *_BACKWARD), cache=True, nogil=True)
def backward_partition(
    partition: Array, thread: int, inputs: Inputs, states: Array, grad_output: Array, gradients: tuple[Array, ...]
) -> None:
    """Parameter gradients are summed per thread, and those of B and C per range of blocks."""
    u, delta, z, B, C, A, D, delta_bias, gated, delta_softplus, reverse = inputs
    grad_u, grad_delta, grad_z, grad_B, grad_C, grad_A, grad_D, grad_bias = gradients
    length, state_size = B.shape[1:]
    adjoints = np.empty_like(A)
    history = np.empty((CHUNK_SIZE + 1, state_size, LANES), np.float32)
    decays = np.empty((CHUNK_SIZE, state_size, LANES), np.float32)
    step_sizes, upstreams = np.empty((CHUNK_SIZE, LANES), np.float32), np.empty((CHUNK_SIZE, LANES), np.float32)
    lanes_B, lanes_C = np.zeros_like(decays), np.zeros_like(decays)  # summed over lanes once per chunk
    zero = broadcast(0.0)

    for sequence in range(partition[0], partition[1]):
        adjoints.fill(0)
        for chunk in range((length - 1) // CHUNK_SIZE, -1, -1):
            steps = min(CHUNK_SIZE, length - chunk * CHUNK_SIZE)
            first, direction = (length - 1 - chunk * CHUNK_SIZE, -1) if reverse else (chunk * CHUNK_SIZE, 1)
            for block in range(partition[2], partition[3]):
                channel = block * LANES
                skip, bias = load(D, (channel,)), load(delta_bias, (channel,))
                for n in range(state_size):
                    store(history, (0, n, 0), load(states, (sequence, chunk - 1, n, channel)) if chunk else zero)
                # A loop of its own lets the strided reads of all steps overlap.
                for step in range(steps):
                    index = (sequence, first + direction * step, channel)
                    store(step_sizes, (step, 0), _compute_step_size(load(delta, index) + bias, delta_softplus))
                    upstream = load(grad_output, index)
                    gate = load(z, index)
                    store(upstreams, (step, 0), upstream * gate * sigmoid(gate) if gated else upstream)

                for step in range(steps):  # recompute the chunk's states
                    t = np.uintp(first + direction * step)
                    index = (sequence, t, channel)
                    dt, upstream = load(step_sizes, (step, 0)), load(upstreams, (step, 0))
                    drive, y = dt * load(u, index), skip * load(u, index)
                    for n in range(state_size):
                        decay = exp2(dt * load(A, (block, n, 0)))
                        state = decay * load(history, (step, n, 0)) + drive * B[sequence, t, n]
                        store(decays, (step, n, 0), decay)
                        store(history, (step + 1, n, 0), state)
                        store(lanes_C, (step, n, 0), load(lanes_C, (step, n, 0)) + state * upstream)
                        y = y + state * C[sequence, t, n]
                    if gated:
                        gate = load(z, index)
                        gate_sigmoid = sigmoid(gate)
                        slope = gate_sigmoid * (1.0 + gate * (1.0 - gate_sigmoid))
                        store(grad_z, index, load(grad_output, index) * y * slope)

                chunk_D, chunk_bias = zero, zero
                for step in range(steps - 1, -1, -1):
                    t = np.uintp(first + direction * step)
                    index = (sequence, t, channel)
                    dt, upstream, x = load(step_sizes, (step, 0)), load(upstreams, (step, 0)), load(u, index)
                    drive, grad_drive, grad_rate = dt * x, zero, zero
                    for n in range(state_size):
                        adjoint = load(adjoints, (block, n, 0)) + upstream * C[sequence, t, n]
                        store(lanes_B, (step, n, 0), load(lanes_B, (step, n, 0)) + adjoint * drive)
                        grad_drive = grad_drive + adjoint * B[sequence, t, n]
                        adjoint = adjoint * load(decays, (step, n, 0))
                        store(adjoints, (block, n, 0), adjoint)
                        grad_exponent = adjoint * load(history, (step, n, 0))
                        grad_rate = grad_rate + grad_exponent * load(A, (block, n, 0))
                        slot = (thread, block, n, 0)
                        store(grad_A, slot, load(grad_A, slot) + grad_exponent * dt)
                    grad_dt = grad_drive * x + grad_rate * (1 / LOG2_E)
                    if delta_softplus:
                        grad_dt = grad_dt * sigmoid(load(delta, index) + bias)
                    store(grad_delta, index, grad_dt)
                    store(grad_u, index, grad_drive * dt + upstream * skip)
                    chunk_D, chunk_bias = chunk_D + upstream * x, chunk_bias + grad_dt
                store(grad_D, (thread, channel), load(grad_D, (thread, channel)) + chunk_D)
                store(grad_bias, (thread, channel), load(grad_bias, (thread, channel)) + chunk_bias)

            for step in range(steps):
                t = np.uintp(first + direction * step)
                for n in range(state_size):
                    grad_B[partition[4], sequence, t, n] = reduce_sum(load(lanes_B, (step, n, 0)))
                    grad_C[partition[4], sequence, t, n] = reduce_sum(load(lanes_C, (step, n, 0)))
                    store(lanes_B, (step, n, 0), zero)
                    store(lanes_C, (step, n, 0), zero)


@njit((types.int64[:, ::1], *_FORWARD), cache=True, nogil=True, parallel=True)
def forward_partitions(partitions: Array, inputs: Inputs, output: Array, states: Array) -> None:
    for thread in prange(len(partitions)):
        forward_partition(partitions[thread], inputs, output, states)


@njit((types.int64[:, ::1], *_BACKWARD), cache=True, nogil=True, parallel=True)
def backward_partitions(
    partitions: Array, inputs: Inputs, states: Array, grad_output: Array, gradients: tuple[Array, ...]
) -> None:
    for thread in prange(len(partitions)):
        backward_partition(partitions[thread], thread, inputs, states, grad_output, gradients)
