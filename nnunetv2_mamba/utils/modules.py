"""Access to a module inside PyTorch's wrappers."""

from typing import Any

from torch import nn


def unwrap_module(module: nn.Module) -> Any:
    """Remove the wrappers of DDP and torch.compile, which nnU-Net applies in this order from the outside."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        module = module.module
    return getattr(module, "_orig_mod", module)
