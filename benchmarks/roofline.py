"""The roofline bound of a scan, from the GPU's measured rates of copying and of exponentials."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from benchmarks.timing import measure_median_seconds

BLOCK_SIZE = 1024


@triton.jit
def exponentials_kernel(values: tl.tensor, ROUNDS: tl.constexpr, BLOCK_SIZE: tl.constexpr) -> None:
    pointers = values + tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    x = tl.load(pointers)
    for _ in range(ROUNDS):  # in registers, so that memory plays no part
        x = tl.exp2(-x)
    tl.store(pointers, x)


class Roofline(NamedTuple):
    bytes_per_second: float
    exponentials_per_second: float

    def get_seconds(self, batch: int, length: int, channels: int, state: int, with_backward: bool) -> float:
        # Forward reads u, delta, B and C and writes y. Backward reads them and y's gradient, and writes four gradients.
        floats = 3 * channels + 2 * state + with_backward * (5 * channels + 4 * state)
        decays = channels * state * (1 + with_backward)
        return batch * length * max(4 * floats / self.bytes_per_second, decays / self.exponentials_per_second)


def measure_roofline(device: torch.device) -> Roofline:
    blocks, rounds = (2**18, 512) if device.type == "cuda" else (1, 2)  # on a CPU, Triton only interprets
    source, target = torch.rand(2, blocks * BLOCK_SIZE, device=device)
    probes = {
        "copy": lambda: target.copy_(source),
        "exponentials": lambda: exponentials_kernel[(blocks,)](target, rounds, BLOCK_SIZE),
    }
    seconds = measure_median_seconds(probes, device, repeats=5)
    return Roofline(2 * source.nbytes / seconds["copy"], rounds * len(source) / seconds["exponentials"])
