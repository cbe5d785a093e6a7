"""The scan on CPU: lays tensors out for the Numba kernels and divides the work among torch's threads."""

import contextlib
import itertools
import math
import os
import threading
from collections.abc import Iterator

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nnunetv2_mamba.ops.selective_scan.interface import Gradients, Scan, make_columns_contiguous
from nnunetv2_mamba.ops.selective_scan.numba_lanes import LANES, LOG2_E

# Loading a parallel kernel starts Numba's pool, which resets the OpenMP thread count that torch shares.
_torch_threads = torch.get_num_threads()
from nnunetv2_mamba.ops.selective_scan import numba_kernels as kernels  # noqa: E402

torch.set_num_threads(_torch_threads)

_POOL_PROCESS_ID = os.getpid()  # GNU OpenMP's threads do not survive fork, so a child works on its own thread
_pool_lock = threading.Lock()  # where Numba finds no OpenMP, its own pool takes one caller at a time


def _partition_work(batch: int, num_blocks: int) -> np.ndarray:
    """One row per thread. Channels are split only as far as the sequences do not divide evenly."""
    num_threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    num_threads = num_threads if os.getpid() == _POOL_PROCESS_ID else 1

    def get_max_load(num_ranges: int) -> int:
        return math.ceil(batch / (num_threads // num_ranges)) * math.ceil(num_blocks / num_ranges)

    num_ranges = min(range(1, min(num_threads, num_blocks) + 1), key=get_max_load)
    sequence_edges = np.linspace(0, batch, min(num_threads // num_ranges, batch) + 1).round()
    block_edges = np.linspace(0, num_blocks, num_ranges + 1).round()
    rows = itertools.product(itertools.pairwise(sequence_edges), enumerate(itertools.pairwise(block_edges)))
    return np.array([(*sequences, *block_range, index) for sequences, (index, block_range) in rows], np.int64)


@contextlib.contextmanager
def _use_threads(num_threads: int) -> Iterator[None]:
    with _pool_lock:
        previous = numba.get_num_threads()
        numba.set_num_threads(num_threads)
        try:
            yield
        finally:
            numba.set_num_threads(previous)


def _pad_channels(tensor: Tensor) -> Tensor:
    """Float32, with the channels on the last axis padded to a multiple of LANES."""
    padding = -tensor.shape[-1] % LANES
    tensor = tensor.detach().float()
    return make_columns_contiguous(F.pad(tensor, (0, padding)) if padding else tensor)


def _convert_inputs(scan: Scan) -> kernels.Inputs:
    u, delta = _pad_channels(scan.u).numpy(), _pad_channels(scan.delta).numpy()
    A = _pad_channels(scan.A.T).unflatten(1, (-1, LANES)).transpose(0, 1) * LOG2_E
    return (
        u,
        delta,
        u if scan.z is None else _pad_channels(scan.z).numpy(),
        scan.B.detach().float().numpy(),
        scan.C.detach().float().numpy(),
        A.contiguous().numpy(),
        _pad_channels(scan.D).numpy(),
        _pad_channels(scan.delta_bias).numpy(),
        scan.z is not None,
        scan.delta_softplus,
        scan.reverse,
    )


def _allocate_aligned(*shape: int) -> np.ndarray:
    """NumPy asks for huge pages, which halves the time of a kernel's first pass over a large output."""
    size = math.prod(shape)
    buffer = np.empty(size + LANES, np.float32)
    first = -buffer.ctypes.data % (4 * LANES) // 4  # whole cache lines for each block of channels
    return buffer[first : first + size].reshape(shape)


def forward(scan: Scan, save_states: bool) -> tuple[Tensor, Tensor]:
    inputs, channels = _convert_inputs(scan), scan.u.shape[2]
    batch, length, padded = inputs[0].shape
    output, states = (
        _allocate_aligned(batch, length, padded),
        _allocate_aligned(*scan.allocate_states(save_states).shape[:3], padded),
    )
    partitions = _partition_work(batch, padded // LANES)
    if len(partitions) == 1:
        kernels.forward_partition(partitions[0], inputs, output, states)
    else:
        with _use_threads(len(partitions)):
            kernels.forward_partitions(partitions, inputs, output, states)
    return torch.from_numpy(output)[..., :channels], torch.from_numpy(states)[..., :channels]


def backward(scan: Scan, states: Tensor, grad_output: Tensor) -> Gradients:
    inputs, channels = _convert_inputs(scan), scan.u.shape[2]
    batch, length, padded = inputs[0].shape
    partitions = _partition_work(batch, padded // LANES)
    gradients = (
        *(_allocate_aligned(batch, length if needed else 0, padded) for needed in (True, True, scan.z is not None)),
        *(_allocate_aligned(partitions[-1, 4] + 1, *scan.B.shape) for _ in "BC"),
        *(np.zeros((len(partitions), *parameter.shape), np.float32) for parameter in inputs[5:8]),
    )
    arguments = (
        inputs,
        _pad_channels(states).contiguous().numpy(),
        _pad_channels(grad_output).numpy(),
        gradients,
    )
    if len(partitions) == 1:
        kernels.backward_partition(partitions[0], 0, *arguments)
    else:
        with _use_threads(len(partitions)):
            kernels.backward_partitions(partitions, *arguments)
    u, delta, z = (torch.from_numpy(gradient)[..., :channels] for gradient in gradients[:3])
    B, C, A, D, bias = (torch.from_numpy(parts[0] if len(parts) == 1 else parts.sum(0)) for parts in gradients[3:])
    A = A.transpose(1, 2).flatten(0, 1)
    return Gradients(u, delta, A[:channels], B, C, D[:channels], None if scan.z is None else z, bias[:channels])
