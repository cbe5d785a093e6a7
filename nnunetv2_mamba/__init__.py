"""Prompt-Mamba-AF and CenterMamba-SAM for stock nnU-Net v2."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nnunetv2_mamba.inference.segmentation.pipeline import segment

__all__ = ["segment"]


def __getattr__(name: str) -> object:
    """Import `segment` on first use, because every module and worker process imports this package."""
    if name == "segment":
        from nnunetv2_mamba.inference.segmentation.pipeline import segment

        return segment
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
