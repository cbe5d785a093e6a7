"""Counts the bytes of live tensors. On the meta device this traces a network's memory without using any."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemoryTracker(TorchDispatchMode):
    """`peak` is the most bytes held at once by tensors made inside the `with` block. Kernels' scratch is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        input_storages = _collect_storages((args, kwargs))  # views and in-place results add nothing
        for key, storage in _collect_storages(result).items():
            if key not in input_storages:
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live_bytes)
        return result

    def _release(self, size: int) -> None:
        self.live_bytes -= size


def _collect_storages(tree: Any) -> dict[int, torch.UntypedStorage]:
    storages = [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return {id(storage): storage for storage in storages}


def count_resident_bytes(network: torch.nn.Module) -> int:
    """The weights, and Adam's two moments for those that train."""
    return sum(weight.nbytes * (3 if weight.requires_grad else 1) for weight in network.parameters())
