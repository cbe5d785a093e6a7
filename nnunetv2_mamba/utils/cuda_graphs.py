"""CUDA graphs, for functions of many small kernels that Python launches more slowly than the GPU runs them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, cuda

from nnunetv2_mamba.utils.verification import passes_check, require_close

OUTPUT_TOLERANCE = 0.05
STATE_TOLERANCE = 0.5  # of an update, in which an optimiser amplifies the rounding of small gradients


class CudaGraphRunner:
    """Runs a function of CUDA tensors eagerly on the first call, captures it on the second, and then replays it.

    A graph accesses every tensor besides its inputs, such as a weight, by address. Its first replay is compared with
    an eager call. If they differ, or capture fails because the function synchronises with the host, the reason is
    logged and the function keeps running eagerly.

    Args:
        get_state: Returns the tensors that the function updates in place.
    """

    def __init__(self, get_state: Callable[[], list[Tensor]] = list) -> None:
        self._get_state = get_state
        self._stream: cuda.Stream | None = None
        self._is_capturable = True
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the runner's owner has tensors at other addresses, so the copy starts without a graph."""
        return CudaGraphRunner, (self._get_state,)

    def reset(self) -> None:
        """Free the graph and its memory pool."""
        self._cache_key: object = None
        self._graph: cuda.CUDAGraph | None = None
        self._static_inputs: list[Tensor] = []
        self._static_outputs: list[Tensor] = []

    def __call__(
        self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], cache_key: object = None
    ) -> list[Tensor]:
        """Return `function(*inputs)`, in tensors that later calls do not overwrite.

        `cache_key` stands for everything that the kernels depend on besides the shapes and dtypes of `inputs`.
        When it changes, the function is captured again.
        """
        if not self._is_capturable:
            return function(*inputs)
        cache_key = (cache_key, [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs])
        with cuda.device(inputs[0].device):
            if cache_key != self._cache_key:
                self.reset()
                outputs = self._warm_up(function, inputs)
                self._cache_key = cache_key
                return outputs
            if self._graph is None:
                return self._capture_and_verify(function, inputs)
            return self._replay(self._graph, inputs)

    def _replay(self, graph: cuda.CUDAGraph, inputs: Sequence[Tensor]) -> list[Tensor]:
        for static_input, tensor in zip(self._static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return [output.clone() for output in self._static_outputs]

    def _warm_up(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Compile and autotune, which capture forbids. Autograd and cuBLAS keep state per stream, so this
        runs on the stream that will capture."""
        current_stream, self._stream = cuda.current_stream(), cuda.Stream()
        self._stream.wait_stream(current_stream)
        with cuda.stream(self._stream):
            outputs = function(*inputs)
        current_stream.wait_stream(self._stream)
        return outputs

    def _capture_and_verify(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the outputs of an eager call, and leave the state as that call does."""
        state, initial_state = self._get_state(), self._copy_state_to_host()
        random_state = cuda.get_rng_state()
        outputs, expected_state = function(*inputs), self._copy_state_to_host()
        if not all(output.isfinite().all() for output in outputs):
            return outputs  # there is nothing to compare, so the next call tries again

        def restore_state(values: list[Tensor]) -> None:
            for tensor, value in zip(state, values, strict=True):
                tensor.detach().copy_(value)

        def compare_replay() -> None:
            graph = self._capture(function, inputs)
            restore_state(initial_state)
            cuda.set_rng_state(random_state)
            for actual, expected in zip(self._replay(graph, inputs), outputs, strict=True):
                require_close("an output", actual, expected, OUTPUT_TOLERANCE)
            if state:
                updates = (
                    torch.cat([(new - old).flatten() for new, old in zip(values, initial_state, strict=True)])
                    for values in (self._copy_state_to_host(), expected_state)
                )
                require_close("the update of the state", next(updates), next(updates), STATE_TOLERANCE)
            self._graph = graph

        if not passes_check("CUDA graph", inputs[0].device, compare_replay):
            self._is_capturable = False
            self.reset()
        restore_state(expected_state)
        return outputs

    def _copy_state_to_host(self) -> list[Tensor]:
        return [tensor.detach().to("cpu", copy=True) for tensor in self._get_state()]

    def _capture(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> cuda.CUDAGraph:
        graph, self._static_inputs = cuda.CUDAGraph(), [torch.empty_like(tensor) for tensor in inputs]
        with (
            cuda.stream(cuda.current_stream()),  # a failed capture does not restore the stream
            # Cached casts of the weights would go stale, and other threads keep using the GPU.
            torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False),
            cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            self._static_outputs = function(*self._static_inputs)
        return graph
