"""Imports the independent implementations that benchmarks and tests compare against."""

import importlib
from types import ModuleType
from unittest import mock

import torch


def import_monai() -> ModuleType:
    """Import MONAI, including `monai.metrics` and `monai.losses`.

    MONAI 1.6 decorates two classes of its DiNTS network with `torch.jit.interface`, which torch 2.16 removed. The
    decorator matters only to TorchScript, so an identity function replaces it for the duration of the import.

    Returns:
        The `monai` package.
    """
    with mock.patch.object(torch.jit, "interface", lambda cls: cls, create=True):
        return importlib.import_module("monai")
