"""The scan on CUDA: sizes the launches of the Triton kernels and sums their partial gradients."""

from typing import Any

import torch
import triton
from torch import Tensor

from nnunetv2_mamba.ops.selective_scan import triton_kernels as kernels
from nnunetv2_mamba.ops.selective_scan.interface import CHUNK_SIZE, Gradients, Scan, make_columns_contiguous

NUM_PROGRAMS = 4096  # a few waves on the largest GPUs; fixed, so that sums have the same order on every GPU
BLOCK_CHANNELS = 32
TILE_PER_WARP = 512  # a state of 16 stays within one warp, so its sums need no shared memory
MAX_BLOCK_SEGMENTS = 128

Rows = tuple[Tensor | None, int]  # a sequence as (batch * length, width), and its row stride


def _flatten_rows(sequence: Tensor | None) -> Rows:
    if sequence is None:
        return None, 0
    rows = make_columns_contiguous(sequence.flatten(0, 1))
    return rows, rows.stride(0)


class _LaunchArguments:
    """The arguments that the kernels of one scan share."""

    def __init__(self, scan: Scan) -> None:
        self.batch_size, self.length, self.channels = scan.u.shape
        self.state_size = scan.A.shape[1]
        self.num_blocks = triton.cdiv(self.channels, BLOCK_CHANNELS)
        max_segments = triton.cdiv(NUM_PROGRAMS, self.batch_size * self.num_blocks)
        segment_length = triton.cdiv(self.length, max_segments * CHUNK_SIZE) * CHUNK_SIZE
        self.num_segments = triton.cdiv(self.length, segment_length)
        self.total_segments = self.batch_size * self.num_segments
        self.sizes = (self.length, self.channels, self.num_segments, segment_length)

        self.u, self.delta, self.B, self.C, self.z = map(_flatten_rows, (scan.u, scan.delta, scan.B, scan.C, scan.z))
        self.A, D, self.delta_bias = (part.contiguous() for part in (scan.A.T, scan.D, scan.delta_bias))
        self.inputs = (*self.u, *self.delta, *self.B, *self.C, *self.z, self.A, D, self.delta_bias)
        block_state = triton.next_power_of_2(self.state_size)
        self.options: dict[str, Any] = {
            "SOFTPLUS": scan.delta_softplus,
            "REVERSE": scan.reverse,
            "STATE": self.state_size,
            "BLOCK_STATE": block_state,
            "BLOCK_CHANNELS": BLOCK_CHANNELS,
            "num_warps": min(8, triton.cdiv(block_state * BLOCK_CHANNELS, TILE_PER_WARP)),
        }

    def allocate_floats(self, *shape: int) -> Tensor:
        return self.A.new_empty(shape, dtype=torch.float32)

    def compute_initial_states(self, source: Rows, vector: Rows, adjoint: bool) -> Tensor | None:
        """The state, or its adjoint, at the start of each segment: (total_segments, state, channels)."""
        if self.num_segments == 1:
            return None
        final_states, initial_states = self.allocate_floats(2, self.total_segments, self.state_size, self.channels)
        step_size_sums = self.allocate_floats(self.total_segments, self.channels)
        kernels.scan_segment_state_kernel[self.total_segments, self.num_blocks](
            *source, *self.delta, *vector, *(self.z if adjoint else (None, 0)), self.A, self.delta_bias,
            final_states, step_size_sums, *self.sizes, ADJOINT=adjoint, **self.options,
        )  # fmt: skip
        block_segments = min(triton.next_power_of_2(self.num_segments), MAX_BLOCK_SEGMENTS)
        kernels.scan_state_passing_kernel[self.batch_size, self.num_blocks, self.state_size](
            self.A, final_states, step_size_sums, initial_states, self.channels, self.num_segments,
            adjoint, self.state_size, block_segments, BLOCK_CHANNELS, num_warps=triton.cdiv(block_segments, 16),
        )  # fmt: skip
        return initial_states


def forward(scan: Scan, save_states: bool) -> tuple[Tensor, Tensor]:
    launch = _LaunchArguments(scan)
    output, states = scan.u.new_empty(scan.u.shape), scan.allocate_states(save_states)
    with torch.cuda.device_of(output):
        initial_states = launch.compute_initial_states(launch.u, launch.B, adjoint=False)
        kernels.scan_forward_kernel[launch.total_segments, launch.num_blocks](
            *launch.inputs, initial_states, output, states if states.numel() else None, *launch.sizes,
            CHUNK_SIZE=CHUNK_SIZE, **launch.options,
        )  # fmt: skip
    return output, states


def backward(scan: Scan, states: Tensor, grad_output: Tensor) -> Gradients:
    launch, upstream = _LaunchArguments(scan), _flatten_rows(grad_output)
    num_programs = min(launch.total_segments, triton.cdiv(2 * NUM_PROGRAMS, launch.num_blocks))
    u, delta = scan.u.new_empty(scan.u.shape), scan.delta.new_empty(scan.u.shape)
    z = None if scan.z is None else scan.z.new_empty(scan.u.shape)
    BC = launch.allocate_floats(launch.batch_size, launch.length, launch.num_blocks, 2, launch.state_size)
    parameters = launch.allocate_floats(num_programs, launch.state_size + 2, launch.channels)
    with torch.cuda.device_of(u):
        initial_adjoints = launch.compute_initial_states(upstream, launch.C, adjoint=True)
        kernels.scan_backward_kernel[num_programs, launch.num_blocks](
            *launch.inputs, initial_adjoints, states.contiguous() if states.numel() else None, *upstream,
            launch.allocate_floats(num_programs, CHUNK_SIZE, launch.channels),
            u, delta, z, BC, parameters, launch.total_segments, *launch.sizes,
            CHUNK_SIZE=CHUNK_SIZE, **launch.options,
        )  # fmt: skip
    (B, C), parameters = BC.sum(2).unbind(2), parameters.sum(0)
    # An operator's outputs must not share storage.
    A, D, delta_bias = parameters[:-2].T, parameters[-2].clone(), parameters[-1].clone()
    return Gradients(u, delta, A, B.to(scan.B.dtype, copy=True), C.to(scan.C.dtype, copy=True), D, z, delta_bias)
