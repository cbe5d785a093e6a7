"""CenterMamba-SAM's module A: adapters that scan 3x3 regions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_mamba.layers.grids import from_windows, to_windows
from nnunetv2_mamba.layers.mamba import MambaMixer
from nnunetv2_mamba.layers.norms import LayerNorm

REGION_SHAPE = (3, 3)
# Positions in a region, numbered row by row. Eq. 1 rises from the corners over the axes to the centre.
SCAN_ORDERS = {
    "corner-axis-centre": (0, 2, 8, 6, 1, 5, 7, 3, 4),
    "centre-first": (4, 3, 7, 5, 1, 6, 8, 2, 0),
    "raster": (0, 1, 2, 3, 4, 5, 6, 7, 8),
}


class _PermuteSteps(torch.autograd.Function):
    """Reorders axis 1. The gradient is the inverse reordering, where `index_select` would add into zeros."""

    @staticmethod
    def forward(context: Any, sequences: Tensor, order: Tensor, inverse_order: Tensor) -> Tensor:
        context.save_for_backward(inverse_order)
        return sequences.index_select(1, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return gradient.index_select(1, context.saved_tensors[0]), None, None


class CenterScanAdapter(nn.Module):
    """A residual bottleneck on (slices, height, width, channels) that starts as the identity.

    `shift` moves the region grid down and right, so that successive adapters have other centres.
    """

    def __init__(self, channels: int, width: int, order: str, shift: int) -> None:
        super().__init__()
        self.shift = shift % REGION_SHAPE[0]
        self.order = nn.Buffer(torch.tensor(SCAN_ORDERS[order]), persistent=False)
        self.inverse_order = nn.Buffer(self.order.argsort(), persistent=False)
        self.down = nn.Linear(channels, width)
        self.norm = LayerNorm(width)
        self.mixer = MambaMixer(width)
        self.mixed_norm = LayerNorm(width)
        self.up = nn.Linear(width, channels)
        nn.init.zeros_(self.up.weight)
        nn.init.zeros_(self.up.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        narrow = self.norm(self.down(tokens))
        shifted = F.pad(narrow, (0, 0, self.shift, 0, self.shift, 0))
        regions = to_windows(shifted, REGION_SHAPE)  # (slices, rows, columns, 9, width)
        scanned = self.mixer(_PermuteSteps.apply(regions.flatten(0, 2), self.order, self.inverse_order))  # Eq. 2
        scanned = _PermuteSteps.apply(scanned, self.inverse_order, self.order)
        mixed = from_windows(scanned.reshape(regions.shape), REGION_SHAPE, shifted.shape[1:3])[
            :, self.shift :, self.shift :
        ]
        return tokens + self.up(self.mixed_norm(narrow + mixed))
