"""Resampling of an image with its labels: one operator, and one module per back end."""

from nnunetv2_mamba.ops.resample.operator import resample_patch
from nnunetv2_mamba.ops.resample.torch_backend import OUTSIDE_LABEL

__all__ = ["OUTSIDE_LABEL", "resample_patch"]
