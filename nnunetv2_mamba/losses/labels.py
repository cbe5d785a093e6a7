"""The encoding of nnU-Net's targets."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LabelScheme:
    """How nnU-Net encodes a target: one channel of labels, or one channel per region plus one for ignoring."""

    num_heads: int
    has_regions: bool = False
    ignore_label: int | None = None

    @property
    def foreground(self) -> slice:
        return slice(0 if self.has_regions else 1, self.num_heads)

    @property
    def num_foreground_heads(self) -> int:
        return self.num_heads - self.foreground.start

    def decode(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Boolean masks: (batch, heads, *patch), empty where ignored, and (batch, 1, *patch) of the valid voxels."""
        if not self.has_regions:  # nnU-Net's ignore label is the highest, so it matches no head
            labels = torch.arange(self.num_heads, device=target.device, dtype=target.dtype)
            return target == labels.view(-1, *[1] * (target.ndim - 2)), target < self.num_heads
        target = target.bool()
        valid = torch.ones_like(target[:, :1]) if self.ignore_label is None else ~target[:, -1:]
        return target[:, : self.num_heads] & valid, valid
