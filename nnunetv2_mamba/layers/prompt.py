"""Prompt-Mamba-AF's organ prompt: where it comes from, and how it gates the image features."""

import torch
from torch import Tensor, nn

from nnunetv2_mamba.layers.convolutions import ConvBlock, Pointwise, UpMerge, build_activation, build_convolution
from nnunetv2_mamba.layers.grids import PerAxis, to_channels_last, upsample

RANDOM_PROMPT_CELL = 4  # tokens along each side of a random prompt's blocks


class Hourglass(nn.Module):
    """Down by each of `strides` and back up, with skip connections."""

    def __init__(self, in_channels: int, width: int, kernel: PerAxis, strides: list[PerAxis]) -> None:
        super().__init__()
        widths = [in_channels, *[width] * len(strides)]
        self.down = nn.ModuleList(ConvBlock(widths[i], width, kernel, stride) for i, stride in enumerate(strides))
        self.waist = ConvBlock(width, width, kernel)
        self.up = nn.ModuleList(UpMerge(width, widths[i], stride) for i, stride in enumerate(strides))

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(features)
            features = down(features)
        features = self.waist(features)
        for up in self.up[::-1]:
            features = up(features, skips.pop())
        return features


class PromptGate(nn.Module):
    """Eq. 4-5. The gate is per channel, because the layer norm that follows would cancel a scalar one."""

    def __init__(self, width: int, kernel: PerAxis, stride: PerAxis, branch_width: int = 8) -> None:
        super().__init__()
        self.dilated = nn.ModuleList(build_convolution(1, branch_width, kernel, dilation=rate) for rate in (1, 2, 3))
        self.hourglass = nn.Sequential(
            build_activation(),
            Hourglass(3 * branch_width, 4 * branch_width, kernel, [stride]),
            Pointwise(3 * branch_width, width),
        )

    def forward(self, features: Tensor, prompt: Tensor) -> Tensor:
        prompt = to_channels_last(prompt)
        attention = self.hourglass(torch.cat([branch(prompt) for branch in self.dilated], 1))  # Eq. 4
        return torch.addcmul(features, features, attention.sigmoid())  # Eq. 5


def make_random_prompt(features: Tensor, is_random: bool) -> Tensor:
    """Blocks that say nothing about the image: new ones if `is_random`, otherwise always the same."""
    grid = features.shape[2:]
    cells = features.new_empty([len(features), 1, *(-(-size // RANDOM_PROMPT_CELL) for size in grid)])
    if is_random:
        noise = torch.rand_like(cells)
    else:  # a quadratic hash of the cell's index, so that predictions repeat
        index = torch.arange(cells[0].numel(), device=cells.device).view_as(cells[:1])
        noise = ((index * index * 7919 + index * 104729) % 1009 / 1009).expand_as(cells)
    return (upsample(noise, [RANDOM_PROMPT_CELL] * len(grid), grid) > 0.5).to(features.dtype)
