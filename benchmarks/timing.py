"""Side-by-side timing."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def measure_median_seconds(
    candidates: Mapping[str, Callable[[], object]],
    device: torch.device,
    repeats: int,
    warm: bool = False,
    num_calls: int = 1,
) -> dict[str, float]:
    """Runs the candidates in turn, so that drift affects all alike. Unless `warm`, an untimed round comes first.

    Each sample is the mean of `num_calls` consecutive calls, between which the host does not wait for the device.
    """
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(repeats + (not warm)):
        for name, run in candidates.items():
            start = time.perf_counter()
            for _ in range(num_calls):
                run()
            if device.type == "cuda":
                torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) / num_calls)
    return {name: statistics.median(values[-repeats:]) for name, values in seconds.items()}


def capture_graph(run: Callable[[], object]) -> Callable[[], object]:
    """Capture `run` as a CUDA graph, and return the function that replays it."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))
