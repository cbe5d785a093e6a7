"""CUDA graph semantics on a CPU: a replay repeats the captured operators on the captured tensors, without Python."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        result = operator(*args, **(kwargs or {}))
        if operator.namespace != "profiler" and not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for static, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if static is not None:
                    static.copy_(new)


def emulate_cuda_graphs(monkeypatch):
    replacements = {
        "CUDAGraph": EmulatedGraph,
        "graph": lambda graph, **options: graph,
        "get_rng_state": torch.get_rng_state,
        "set_rng_state": torch.set_rng_state,
        **dict.fromkeys(["Stream", "current_stream"], mock.Mock),
        **dict.fromkeys(["device", "stream"], contextlib.nullcontext),
    }
    monkeypatch.setattr("nnunetv2_mamba.utils.cuda_graphs.cuda", mock.Mock(**replacements))
