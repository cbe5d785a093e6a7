"""The selective scan: one public function, one file per back end."""

from nnunetv2_mamba.ops.selective_scan.operator import selective_scan

__all__ = ["selective_scan"]
