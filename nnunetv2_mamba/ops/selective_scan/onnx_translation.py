"""The scan in standard ONNX operators, for `torch.onnx.export`. The number of nodes is independent of the length.

ONNX Runtime has a fixed cost per node and iteration, and is bound by memory once a tensor leaves the cache. So each
iteration advances about STEP_ELEMENTS state elements: long sequences are cut into segments that advance side by side,
and a large batch is processed in groups. A row is one segment of one sequence.

The functions under `script` are compiled to ONNX, not executed. Their unannotated arguments are tensors. The exporter
counts their outputs by the return annotation, which onnxscript would confuse with that of a nested function.
"""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs

import math
from collections.abc import Sequence
from typing import Any

from onnxscript import FLOAT, graph, script
from onnxscript import opset18 as op

STEP_ELEMENTS = 2**16
MIN_SEGMENT_COUNT = 16  # segments need a second pass over the sequence, which fewer of them do not repay


def translate_scan_forward(
    u: Any,
    delta: Any,
    A: Any,
    B: Any,
    C: Any,
    D: Any,
    z: Any,
    delta_bias: Any,
    delta_softplus: bool,
    reverse: bool,
    save_states: bool,
) -> tuple[Any, Any]:
    """Record `scan_forward` for float32 tensors of static shapes. It saves no states: ONNX has no backward pass."""
    (batch_size, length, channel_count), state_size = u.shape, A.shape[1]
    max_row_count = max(1, STEP_ELEMENTS // (channel_count * state_size))
    segment_count = min(max_row_count // batch_size, math.isqrt(length))
    segment_count = segment_count if segment_count >= MIN_SEGMENT_COUNT else 1
    group_count = math.ceil(batch_size / max_row_count)
    group_size, step_count = math.ceil(batch_size / group_count), math.ceil(length / segment_count)
    row_count, direction = group_size * segment_count, int(reverse)
    padded_shape = [group_count * group_size, segment_count * step_count, channel_count]
    padding = [0, 0, 0, padded_shape[0] - batch_size, padded_shape[1] - length, 0]

    def split_sequence(sequence: Any, *step_shape: int) -> Any:
        """(batch, length, width) -> (groups, steps, rows, *step_shape). A padded delta of 0 keeps the state."""
        padded = op.Pad(sequence, padding) if any(padding) else sequence
        rows = op.Reshape(padded, [group_count, row_count, step_count, -1])
        return op.Reshape(op.Transpose(rows, perm=[0, 2, 1, 3]), [group_count, step_count, row_count, *step_shape])

    delta = op.Add(delta, delta_bias)
    delta = op.Softplus(delta) if delta_softplus else delta
    A = op.Transpose(A, perm=[1, 0])  # (state, channels)
    deltas, drives = split_sequence(delta, 1, channel_count), split_sequence(op.Mul(delta, u), 1, channel_count)
    B, C = split_sequence(B, state_size, 1), split_sequence(C, 1, state_size)
    states = op.ConstantOfShape([row_count, state_size, channel_count])
    if segment_count > 1:  # there is one group then
        steps = [op.Squeeze(part, [0]) for part in (deltas, drives, B)]
        final_states = _compute_final_states(states, A, *steps, directions=[direction] * 3)
        decays = op.Exp(op.Mul(op.ReduceSum(steps[0], [0], keepdims=0), A))
        segments = [op.Reshape(part, [batch_size, segment_count, -1]) for part in (decays, final_states)]
        zero_states = op.ConstantOfShape([batch_size, state_size * channel_count])
        states = _pass_states(zero_states, *segments, input_directions=[direction] * 2, output_directions=[direction])
        states = op.Reshape(states, [row_count, state_size, channel_count])
    y = _compute_outputs(
        states, A, deltas, drives, B, C, input_directions=[direction] * 4, output_directions=[direction]
    )
    y = op.Reshape(op.Transpose(op.Squeeze(y, [3]), perm=[0, 2, 1, 3]), padded_shape)
    y = op.Slice(y, [0, 0], [batch_size, length], [0, 1]) if any(padding) else y
    y = op.Add(y, op.Mul(u, D))
    y = y if z is None else op.Mul(y, op.Mul(z, op.Sigmoid(z)))
    return y, op.ConstantOfShape([batch_size, 0, state_size, channel_count])


@script()
def _compute_final_states(initial_states, A, deltas, drives, Bs, directions: Sequence[int]) -> FLOAT:
    """Each row's state after its last step, (rows, state, channels)."""

    @graph()
    def advance_state(state, delta, drive, B):
        return op.Exp(delta * A) * state + B * drive

    return op.Scan(
        initial_states, deltas, drives, Bs, body=advance_state, num_scan_inputs=3, scan_input_directions=directions
    )


@script()
def _pass_states(
    zero_states,
    decays,
    final_states,
    input_directions: Sequence[int],
    output_directions: Sequence[int],
) -> FLOAT:
    """Each segment's initial state, given its final state from a zero initial state. Axis 1 indexes segments."""

    @graph()
    def advance_segment(state, decay, final_state):
        return decay * state + final_state, op.Identity(state)

    _, initial_states = op.Scan(
        zero_states,
        decays,
        final_states,
        body=advance_segment,
        num_scan_inputs=2,
        scan_input_axes=[1, 1],
        scan_output_axes=[1],
        scan_input_directions=input_directions,
        scan_output_directions=output_directions,
    )
    return initial_states


@script()
def _compute_outputs(
    initial_states,
    A,
    grouped_deltas,
    grouped_drives,
    grouped_Bs,
    grouped_Cs,
    input_directions: Sequence[int],
    output_directions: Sequence[int],
) -> FLOAT:
    """`C . h` at every step, (groups, steps, rows, 1, channels). All groups start from `initial_states`."""

    @graph()
    def scan_group(deltas, drives, Bs, Cs):
        @graph()
        def advance_state(state, delta, drive, B, C):
            next_state = op.Exp(delta * A) * state + B * drive
            return next_state, C @ next_state

        _, outputs = op.Scan(
            initial_states,
            deltas,
            drives,
            Bs,
            Cs,
            body=advance_state,
            num_scan_inputs=4,
            scan_input_directions=input_directions,
            scan_output_directions=output_directions,
        )
        return outputs

    return op.Scan(grouped_deltas, grouped_drives, grouped_Bs, grouped_Cs, body=scan_group, num_scan_inputs=4)
