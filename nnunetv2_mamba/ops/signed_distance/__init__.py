"""Truncated signed distance maps: one operator, and one module per back end."""

from nnunetv2_mamba.ops.signed_distance.operator import compute_signed_distances

__all__ = ["compute_signed_distances"]
