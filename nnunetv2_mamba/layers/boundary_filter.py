import torch
from torch import Tensor, nn

from nnunetv2_mamba.layers.convolutions import Pointwise, build_activation, build_convolution
from nnunetv2_mamba.layers.grids import PerAxis
from nnunetv2_mamba.layers.norms import GroupNorm


class BoundaryFilter(nn.Module):
    """Prompt-Mamba-AF's structure-aware filter (Eq. 12): a convolution whose kernel depends on a boundary map.

    Each voxel's kernel is `(1 - p) * interior + p * edge`. Convolution is linear in the kernel, so mixing
    the two experts' outputs gives the same result without ever forming a kernel per voxel.
    """

    def __init__(self, width: int, kernel: PerAxis) -> None:
        super().__init__()
        inner = width // 2
        self.reduce = nn.Sequential(Pointwise(width, inner), build_activation())
        self.boundary = nn.Sequential(
            build_convolution(inner, inner // 2, kernel), build_activation(), Pointwise(inner // 2, 1)
        )
        self.experts = build_convolution(inner, 2 * inner, kernel)
        self.expand = nn.Sequential(GroupNorm(inner), build_activation(), Pointwise(inner, width))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The refined features and the boundary logits."""
        reduced = self.reduce(features)
        boundary = self.boundary(reduced)
        interior, edge = self.experts(reduced).chunk(2, 1)
        return features + self.expand(torch.addcmul(interior, edge - interior, boundary.sigmoid())), boundary
