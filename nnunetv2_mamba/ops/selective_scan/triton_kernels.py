"""The GPU kernels.

A program holds a (state, channel block) tile in registers and steps through time. Long sequences are cut into
segments, so that a batch of two fills the GPU. `scan_segment_state_kernel` scans each segment from a zero state,
`scan_state_passing_kernel` chains the results, and the forward or backward kernel then scans each segment from its
true initial state. A short sequence is one segment, and needs only the last of these.

Sequences are (batch * length, width) with a row stride, and offsets are 64-bit. Few programs fit on a multiprocessor,
so each loop loads the next step's row before it computes the current one, to hide the memory latency.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NEGLIGIBLE_DECAY = tl.constexpr(2.0**-23)  # float32's precision


@triton.jit
def _get_tile_indices(channels, STATE: tl.constexpr, BLOCK_STATE: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    """This program's channels, its states, their offsets in a (state, channels) array, and a mask for each."""
    c = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    n = tl.arange(0, BLOCK_STATE)
    has_c, has_n = c < channels, n < STATE
    return c, n, n[:, None] * channels + c[None, :], has_c, has_n, has_n[:, None] & has_c[None, :]


@triton.jit
def _get_row(sequence, step, length, REVERSE: tl.constexpr):
    return sequence * length + (length - 1 - step if REVERSE else step)


@triton.jit
def _load_float(pointer, offsets, mask):
    return tl.load(pointer + offsets, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_row(pointer, stride, row, columns, mask):
    """In the stored dtype, because a conversion would wait for the load. Zeros if `pointer` is None."""
    if pointer is None:
        return tl.zeros(columns.shape, tl.float32)
    else:
        return tl.load(pointer + row * stride + columns, mask=mask, other=0.0)


@triton.jit
def _load_step(u, u_stride, delta, delta_stride, B, B_stride, C, C_stride, z, z_stride, row, c, n, has_c, has_n):
    return (
        _load_row(u, u_stride, row, c, has_c),
        _load_row(delta, delta_stride, row, c, has_c),
        _load_row(B, B_stride, row, n[:, None], has_n[:, None]),
        _load_row(C, C_stride, row, n[:, None], has_n[:, None]),
        _load_row(z, z_stride, row, c, has_c),
    )


@triton.jit
def _unpack_step(values, bias, SOFTPLUS: tl.constexpr):
    """The result of `_load_step` -> u, the step size, B, C and z in float32."""
    dt = values[1].to(tl.float32) + bias
    if SOFTPLUS:  # log(1 + e) would lose a small e, so use log1p(e) = 2 atanh(e / (2 + e))
        e = tl.exp2(-tl.abs(dt) * LOG2_E)
        s = e / (2.0 + e)
        q = s * s
        dt = tl.maximum(dt, 0.0) + s * (2.0 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11))))))
    return values[0].to(tl.float32), dt, values[2].to(tl.float32), values[3].to(tl.float32), values[4].to(tl.float32)


@triton.jit
def _apply_gate(value, gate, HAS_GATE: tl.constexpr):
    return value * gate * tl.sigmoid(gate) if HAS_GATE else value


@triton.jit
def scan_segment_state_kernel(
    source, source_stride, delta, delta_stride, vector, vector_stride, z, z_stride, A, delta_bias,
    final_states, step_size_sums, length, channels, num_segments, segment_length,
    ADJOINT: tl.constexpr, SOFTPLUS: tl.constexpr, REVERSE: tl.constexpr,
    STATE: tl.constexpr, BLOCK_STATE: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Each segment's final state from a zero initial state, and the sum of its step sizes.

    `source` and `vector` are u and B or, for the ADJOINT that runs against the scan, grad_output and C.
    """
    c, n, tile, has_c, has_n, has_tile = _get_tile_indices(channels, STATE, BLOCK_STATE, BLOCK_CHANNELS)
    rate, bias = _load_float(A, tile, has_tile) * LOG2_E, _load_float(delta_bias, c, has_c)
    segment = tl.program_id(0).to(tl.int64)
    sequence, first = segment // num_segments, tl.program_id(0) % num_segments * segment_length
    last = tl.minimum(first + segment_length, length) - 1
    h, step_size_sum = tl.zeros_like(rate), tl.zeros_like(bias)
    row = _get_row(sequence, last if ADJOINT else first, length, REVERSE)
    values = _load_step(source, source_stride, delta, delta_stride, vector, vector_stride, None, 0, z, z_stride,
                        row, c, n, has_c, has_n)  # fmt: skip
    for step in range(first, last + 1):
        x, dt, weights, _, gate = _unpack_step(values, bias, SOFTPLUS)
        next_step = tl.minimum(step + 1, last)
        row = _get_row(sequence, first + last - next_step if ADJOINT else next_step, length, REVERSE)
        values = _load_step(source, source_stride, delta, delta_stride, vector, vector_stride, None, 0, z, z_stride,
                            row, c, n, has_c, has_n)  # fmt: skip
        decay = tl.exp2(dt[None, :] * rate)
        if ADJOINT:
            h = decay * (h + _apply_gate(x, gate, z is not None)[None, :] * weights)
        else:
            h = decay * h + (dt * x)[None, :] * weights
        step_size_sum += dt
    tl.store(final_states + segment * STATE * channels + tile, h, mask=has_tile)
    tl.store(step_size_sums + segment * channels + c, step_size_sum, mask=has_c)


@triton.jit
def _compose_segments(first_decay, first_state, second_decay, second_state):
    return first_decay * second_decay, first_state * second_decay + second_state


@triton.jit
def scan_state_passing_kernel(
    A, final_states, step_size_sums, initial_states, channels, num_segments,
    ADJOINT: tl.constexpr, STATE: tl.constexpr, BLOCK_SEGMENTS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Each segment's initial state, by a parallel scan over blocks of segments. A program takes one state index."""
    c = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    tile, has_c = tl.program_id(2) * channels + c, c < channels
    rate = _load_float(A, tile, has_c) * LOG2_E
    h = tl.zeros_like(rate)
    for first in range(0, num_segments, BLOCK_SEGMENTS):
        index = first + tl.arange(0, BLOCK_SEGMENTS)[:, None]
        segment = tl.program_id(0).to(tl.int64) * num_segments + (num_segments - 1 - index if ADJOINT else index)
        previous, has_segment = segment + 1 if ADJOINT else segment - 1, has_c & (index < num_segments)
        decay = tl.exp2(_load_float(step_size_sums, previous * channels + c, has_segment & (index > 0)) * rate)
        state = _load_float(final_states, previous * STATE * channels + tile, has_segment & (index > 0))
        decay, state = tl.associative_scan((decay, state), 0, _compose_segments)
        state += decay * h
        tl.store(initial_states + segment * STATE * channels + tile, state, mask=has_segment)
        h = tl.sum(tl.where(index == first + BLOCK_SEGMENTS - 1, state, 0.0), 0, keep_dims=True)


@triton.jit
def scan_forward_kernel(
    u, u_stride, delta, delta_stride, B, B_stride, C, C_stride, z, z_stride, A, D, delta_bias,
    initial_states, output, states, length, channels, num_segments, segment_length,
    CHUNK_SIZE: tl.constexpr, SOFTPLUS: tl.constexpr, REVERSE: tl.constexpr,
    STATE: tl.constexpr, BLOCK_STATE: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    c, n, tile, has_c, has_n, has_tile = _get_tile_indices(channels, STATE, BLOCK_STATE, BLOCK_CHANNELS)
    rate = _load_float(A, tile, has_tile) * LOG2_E
    skip, bias = _load_float(D, c, has_c), _load_float(delta_bias, c, has_c)
    segment = tl.program_id(0).to(tl.int64)
    sequence, first = segment // num_segments, tl.program_id(0) % num_segments * segment_length
    last = tl.minimum(first + segment_length, length) - 1
    h = tl.zeros_like(rate)
    if initial_states is not None:
        h = _load_float(initial_states, segment * STATE * channels + tile, has_tile)
    values = _load_step(u, u_stride, delta, delta_stride, B, B_stride, C, C_stride, z, z_stride,
                        _get_row(sequence, first, length, REVERSE), c, n, has_c, has_n)  # fmt: skip
    for start in range(first, last + 1, CHUNK_SIZE):
        if states is not None:  # noqa: SIM102 (the outer test is resolved at compile time)
            if start > 0:
                saved = sequence * ((length - 1) // CHUNK_SIZE) + start // CHUNK_SIZE - 1
                tl.store(states + saved * STATE * channels + tile, h, mask=has_tile)
        for step in range(start, tl.minimum(start + CHUNK_SIZE, last + 1)):
            x, dt, B_t, C_t, gate = _unpack_step(values, bias, SOFTPLUS)
            next_row = _get_row(sequence, tl.minimum(step + 1, last), length, REVERSE)
            values = _load_step(u, u_stride, delta, delta_stride, B, B_stride, C, C_stride, z, z_stride,
                                next_row, c, n, has_c, has_n)  # fmt: skip
            h = tl.exp2(dt[None, :] * rate) * h + (dt * x)[None, :] * B_t
            y = _apply_gate(tl.sum(h * C_t, 0) + skip * x, gate, z is not None)
            tl.store(output + _get_row(sequence, step, length, REVERSE) * channels + c, y, mask=has_c)


@triton.jit
def scan_backward_kernel(
    u, u_stride, delta, delta_stride, B, B_stride, C, C_stride, z, z_stride, A, D, delta_bias,
    initial_adjoints, states, grad_output, grad_stride, scratch,
    grad_u, grad_delta, grad_z, grad_BC, grad_parameters,
    total_segments, length, channels: tl.constexpr, num_segments, segment_length,
    CHUNK_SIZE: tl.constexpr, SOFTPLUS: tl.constexpr, REVERSE: tl.constexpr,
    STATE: tl.constexpr, BLOCK_STATE: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Sweeps each chunk forwards with the state, then backwards with its adjoint, and keeps no history of either.

    Only the gradient e(t) of the exponent delta(t) * A needs both at once, and it telescopes:
    e(t) = e(t + 1) + grad_y(t) * C(t) * (the decayed state) - delta(t) * u(t) * B(t) * (the decayed adjoint).
    `prefix` sums the second term over the steps before t, and `suffix` is e(t) + `prefix`. After a negligible
    decay their difference is only rounding, which a large delta would magnify, so A's gradient leaves it out.

    There are no atomics. The caller sums `grad_BC`, (rows, channel blocks, 2, state), over the blocks, and
    `grad_parameters`, (programs, state + 2, channels) for A, D and delta_bias, over the programs.
    """
    c, n, tile, has_c, has_n, has_tile = _get_tile_indices(channels, STATE, BLOCK_STATE, BLOCK_CHANNELS)
    rate = _load_float(A, tile, has_tile) * LOG2_E
    skip, bias = _load_float(D, c, has_c), _load_float(delta_bias, c, has_c)
    sum_A, sum_D, sum_bias = tl.zeros_like(rate), tl.zeros_like(skip), tl.zeros_like(bias)
    scratch += tl.program_id(0).to(tl.int64) * CHUNK_SIZE * channels
    grad_BC += tl.program_id(1) * 2 * STATE + n
    BC_stride: tl.constexpr = (channels + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS * 2 * STATE
    for segment in range(tl.program_id(0), total_segments, tl.num_programs(0)):
        sequence, first = tl.cast(segment // num_segments, tl.int64), segment % num_segments * segment_length
        adjoint = tl.zeros_like(rate)
        if initial_adjoints is not None:
            adjoint = _load_float(initial_adjoints, tl.cast(segment, tl.int64) * STATE * channels + tile, has_tile)
        last_chunk = (tl.minimum(first + segment_length, length) - 1) // CHUNK_SIZE
        for chunks_done in range(last_chunk + 1 - first // CHUNK_SIZE):
            chunk = last_chunk - chunks_done
            start, last = chunk * CHUNK_SIZE, tl.minimum(chunk * CHUNK_SIZE + CHUNK_SIZE, length) - 1
            h, prefix = tl.zeros_like(rate), tl.zeros_like(rate)
            if states is not None:
                saved = sequence * ((length - 1) // CHUNK_SIZE) + chunk - 1
                is_saved = tl.broadcast_to(chunk, tile.shape) > 0  # Triton's interpreter broadcasts no scalar mask
                h = _load_float(states, saved * STATE * channels + tile, has_tile & is_saved)
            next_row = _get_row(sequence, start, length, REVERSE)
            values = _load_step(u, u_stride, delta, delta_stride, B, B_stride, C, C_stride, z, z_stride,
                                next_row, c, n, has_c, has_n)  # fmt: skip
            next_upstream = _load_row(grad_output, grad_stride, next_row, c, has_c)
            next_prefix_sum = tl.zeros_like(bias)
            for step in range(start, last + 1):
                x, dt, B_t, C_t, gate = _unpack_step(values, bias, SOFTPLUS)
                row, upstream = next_row, next_upstream.to(tl.float32)
                next_row = _get_row(sequence, tl.minimum(step + 1, last), length, REVERSE)
                values = _load_step(u, u_stride, delta, delta_stride, B, B_stride, C, C_stride, z, z_stride,
                                    next_row, c, n, has_c, has_n)  # fmt: skip
                next_upstream = _load_row(grad_output, grad_stride, next_row, c, has_c)
                grad_y = _apply_gate(upstream, gate, z is not None)
                decay = tl.exp2(dt[None, :] * rate)
                decayed = decay * h
                h = decayed + (dt * x)[None, :] * B_t
                if z is not None:
                    gate_sigmoid, y = tl.sigmoid(gate), tl.sum(h * C_t, 0) + skip * x
                    slope = gate_sigmoid * (1.0 + gate * (1.0 - gate_sigmoid))
                    tl.store(grad_z + row * channels + c, upstream * y * slope, mask=has_c)
                tl.store(grad_BC + row * BC_stride + STATE, tl.sum(h * grad_y[None, :], 1), mask=has_n)
                next_prefix_sum = tl.sum(prefix * rate, 0)
                tl.store(scratch + (step - start) * channels + c, next_prefix_sum, mask=has_c)
                sum_A = tl.where(decay < NEGLIGIBLE_DECAY, sum_A, sum_A - prefix * dt[None, :])
                prefix += grad_y[None, :] * C_t * decayed

            tl.debug_barrier()  # another thread may read what this one wrote to the scratch
            suffix = adjoint * h + prefix
            for steps_done in range(last + 1 - start):  # the prefetched values are the last step's
                x, dt, B_t, C_t, gate = _unpack_step(values, bias, SOFTPLUS)
                row, raw_dt, prefix_sum = next_row, values[1].to(tl.float32) + bias, next_prefix_sum
                grad_y = _apply_gate(next_upstream.to(tl.float32), gate, z is not None)
                next_step = tl.maximum(last - steps_done - 1, start)
                next_row = _get_row(sequence, next_step, length, REVERSE)
                values = _load_step(u, u_stride, delta, delta_stride, B, B_stride, C, C_stride, z, z_stride,
                                    next_row, c, n, has_c, has_n)  # fmt: skip
                next_upstream = _load_row(grad_output, grad_stride, next_row, c, has_c)
                next_prefix_sum = _load_row(scratch, channels, next_step - start, c, has_c)
                suffix -= (dt * x)[None, :] * B_t * adjoint
                adjoint += grad_y[None, :] * C_t
                grad_drive = tl.sum(adjoint * B_t, 0)
                grad_dt = grad_drive * x + (tl.sum(suffix * rate, 0) - prefix_sum) * (1 / LOG2_E)
                if SOFTPLUS:
                    grad_dt *= tl.sigmoid(raw_dt)
                tl.store(grad_BC + row * BC_stride, tl.sum(adjoint * (dt * x)[None, :], 1), mask=has_n)
                tl.store(grad_delta + row * channels + c, grad_dt, mask=has_c)
                tl.store(grad_u + row * channels + c, grad_drive * dt + grad_y * skip, mask=has_c)
                decay = tl.exp2(dt[None, :] * rate)
                adjoint *= decay
                sum_A = tl.where(decay < NEGLIGIBLE_DECAY, sum_A, sum_A + suffix * dt[None, :])
                sum_D += grad_y * x
                sum_bias += grad_dt
            tl.debug_barrier()
    grad_parameters += tl.program_id(0).to(tl.int64) * (STATE + 2) * channels
    tl.store(grad_parameters + tile, sum_A, mask=has_tile)
    tl.store(grad_parameters + STATE * channels + c, sum_D, mask=has_c)
    tl.store(grad_parameters + (STATE + 1) * channels + c, sum_bias, mask=has_c)
