"""CenterMamba-SAM's module B."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_mamba.layers.attention import CrossAttention, SelfAttention, attend, build_mlp, get_num_heads
from nnunetv2_mamba.layers.norms import LayerNorm


class PrototypeMemory(nn.Module):
    """Eq. 5 on (batch, slices, prototypes, width): each slice reads the slices within `reach` of it.

    The memory is built from the call's own input, so no patient or tile leaves a trace for the next.
    """

    def __init__(self, width: int, reach: int) -> None:
        super().__init__()
        self.reach, self.num_heads = reach, get_num_heads(width)
        self.qkv = nn.Sequential(LayerNorm(width), nn.Linear(width, 3 * width))
        # Keys carry their slice's distance, without a sign: a mirrored volume is as good as the original.
        self.distance = nn.Parameter(0.2 * torch.randn(reach + 1, 1, width))

    def forward(self, candidates: Tensor) -> Tensor:
        batch, slices, prototypes, _ = candidates.shape
        query, key, value = self.qkv(candidates).chunk(3, -1)
        offsets = torch.arange(-self.reach, self.reach + 1, device=candidates.device)
        neighbors = torch.arange(slices, device=candidates.device)[:, None] + offsets  # (slices, 2 * reach + 1)
        clamped = neighbors.clamp(0, slices - 1)
        key = (key[:, clamped] + self.distance[offsets.abs()].to(key.dtype)).flatten(2, 3)
        mask = (clamped == neighbors).float().log().repeat_interleave(prototypes, 1).repeat(batch, 1)[:, None, None]
        return attend(query, key, value[:, clamped].flatten(2, 3), self.num_heads, mask)


class StructuralPriorSynthesis(nn.Module):
    """Eq. 3-6 on (batch, slices, tokens, width)."""

    def __init__(self, width: int, anchors: int, reach: int) -> None:
        super().__init__()
        self.anchors = nn.Parameter(torch.randn(1, anchors, width))
        self.anchor_interaction = nn.Sequential(SelfAttention(width), build_mlp(width, 2 * width), LayerNorm(width))
        self.alignment = CrossAttention(width, width)
        self.memory = PrototypeMemory(width, reach)
        self.projector = build_mlp(width, 2 * width)
        self.lookup = CrossAttention(width, width)
        self.gate = nn.Linear(2 * width, width)

    def compute_prior(self, features: Tensor) -> Tensor:
        """Z_mem, (batch, slices, anchors, width)."""
        slices = features.flatten(0, 1)
        anchors = self.anchors + self.anchor_interaction(self.anchors)  # Eq. 3
        candidates = anchors + self.alignment(anchors.expand(len(slices), -1, -1), slices)  # Eq. 4
        return self.memory(candidates.unflatten(0, features.shape[:2]))  # Eq. 5

    def forward(self, features: Tensor) -> Tensor:
        slices = features.flatten(0, 1)
        guide = self.lookup(slices, self.projector(self.compute_prior(features)).flatten(0, 1))
        weights = 2 * F.sigmoid(self.gate(torch.cat([guide, slices], -1)))  # near 1 at the start
        return features * weights.view_as(features)  # Eq. 6
