"""Prompt-Mamba-AF. Equation numbers are the paper's; docs/prompt-mamba-af.md lists where we depart from it."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nnunetv2_mamba.layers.attention import ChannelAttention, SelfAttention, WindowAttention, build_mlp
from nnunetv2_mamba.layers.boundary_filter import BoundaryFilter
from nnunetv2_mamba.layers.convolutions import ConvBlock, DetailStem, Pointwise, UpMerge, build_activation
from nnunetv2_mamba.layers.grids import (
    PerAxis,
    average_pool,
    to_channels_last,
    to_features,
    to_tokens,
    to_windows,
    upsample,
)
from nnunetv2_mamba.layers.mamba import MambaMixer
from nnunetv2_mamba.layers.norms import GroupNorm, LayerNorm
from nnunetv2_mamba.layers.prompt import Hourglass, PromptGate, make_random_prompt
from nnunetv2_mamba.networks.base import FORMAT_VERSION, SegmentationNetwork

NUM_LEVELS = 6  # full resolution, half resolution, and the encoder's four stages
SPATIAL_WEIGHT, CHANNEL_WEIGHT = 0.6, 0.4  # lambda 1 and 2 of Eq. 11

GlobalMixer = Literal["mamba", "attention", "none"]
PromptSource = Literal["self", "supplied", "random", "none"]


class MultiDimensionBlock(nn.Module):
    """Eq. 8-11 on (batch, *grid, width), with a skip connection around the whole."""

    def __init__(
        self,
        width: int,
        global_mixer: GlobalMixer,
        window: PerAxis | None,
        channel_attention: bool,
        mamba_norm: bool = False,
    ) -> None:
        super().__init__()
        self.norm = LayerNorm(width)
        self.global_mixer: nn.Module | None = None
        if global_mixer == "mamba":
            self.global_mixer = MambaMixer(width, bidirectional=True, normalize=mamba_norm)
        elif global_mixer == "attention":
            self.global_mixer = SelfAttention(width)
        self.window_attention = WindowAttention(width, window) if window else None
        self.channel_attention = ChannelAttention(width) if channel_attention else None
        self.mlp = nn.Sequential(LayerNorm(width), build_mlp(width, 4 * width))

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.norm(tokens)
        sequence = normed.flatten(1, -2)
        mixed = SPATIAL_WEIGHT * normed
        if self.global_mixer is not None:
            mixed = mixed.add(self.global_mixer(sequence).view_as(tokens), alpha=SPATIAL_WEIGHT)  # Eq. 8
        if self.window_attention is not None:
            mixed = mixed + self.window_attention(normed)  # Eq. 9
        if self.channel_attention is not None:
            mixed = mixed.add(self.channel_attention(sequence).view_as(tokens), alpha=CHANNEL_WEIGHT)  # Eq. 10
        return tokens + self.mlp(mixed)  # Eq. 11


class PatchMerging(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: PerAxis) -> None:
        super().__init__()
        self.stride = stride
        self.projection = nn.Sequential(
            nn.Linear(in_channels * math.prod(stride), out_channels), LayerNorm(out_channels)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.projection(to_windows(tokens, self.stride).flatten(-2))


class Decoder(nn.Module):
    """An MLP fuses the four stages, Eq. 12 refines them, and the detail path restores full resolution."""

    def __init__(
        self,
        widths: PerAxis,
        detail_widths: PerAxis,
        kernel_sizes: list[PerAxis],
        strides: list[PerAxis],
        num_classes: int,
        boundary_filter: bool,
        deep_supervision: bool,
    ) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision  # nnU-Net sets it under this name
        self.stage_strides = strides[3:]
        (full_width, half_width), width = detail_widths, widths[0]
        self.laterals = nn.ModuleList(nn.Sequential(LayerNorm(each), nn.Linear(each, width)) for each in widths)
        self.fuse = nn.Sequential(GroupNorm(width), build_activation())
        self.filter = BoundaryFilter(width, kernel_sizes[2]) if boundary_filter else None
        self.to_half = UpMerge(width, half_width, strides[2])
        self.refine = ConvBlock(half_width, half_width, kernel_sizes[1])
        self.to_full = UpMerge(half_width, full_width, strides[1])
        # -pretrained_weights skips layers of this name, so the labels may differ.
        self.seg_layers = nn.ModuleList([Pointwise(full_width, num_classes)])

    def forward(self, stages: list[Tensor], half: Tensor, full: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and the boundary logits if there is a filter."""
        # Projecting each stage and adding equals concatenating them and projecting, at the coarse grids' cost.
        *finer, fused = (to_features(lateral(stage)) for lateral, stage in zip(self.laterals, stages, strict=True))
        for features, stride in zip(finer[::-1], self.stage_strides[::-1], strict=True):
            fused = features + upsample(fused, stride, features.shape[2:])
        fused, auxiliary = self.fuse(fused), []
        if self.filter is not None:
            fused, *auxiliary = self.filter(fused)
        return self.seg_layers[0](self.to_full(self.refine(self.to_half(fused, half)), full)), auxiliary


class PromptMambaAF(SegmentationNetwork):
    """A prompt-gated encoder of Mamba and attention blocks, with a boundary-aware decoder.

    Maps (batch, input_channels, *patch) to logits (batch, num_classes, *patch), for any 2D or 3D patch. With deep
    supervision it returns a list: the logits, then on the first stage's grid the boundary logits
    (if `boundary_filter`) and the organ logits (if `prompt` is "self").

    Args:
        input_channels: Of the image, with any prompt channels.
        num_classes: Output channels.
        strides: One per level, six in all, as in nnU-Net's plans. Their length sets the number of axes.
        kernel_sizes: One per level.
        windows: The attention window of each of the four stages, in tokens.
        widths: The channels of each stage.
        depths: The blocks of each stage.
        detail_widths: The channels at full and at half resolution.
        prompt: The source of the organ prompt.
        prompt_channels: A "supplied" prompt is the union of these channels.
        image_channels: The channels that enter the stem. Defaults to all.
        global_mixer: The mixer of Eq. 8.
        channel_attention: Enables Eq. 10.
        window_attention: Enables Eq. 9.
        boundary_filter: Enables Eq. 12.
        recomputed_stages: The stages whose activations the backward pass recomputes, to save memory.
        deep_supervision: Return the list of outputs.
        channel_names: For error messages.
        format_version: Of the stored arguments and weights.
        mamba_norm: Normalises the scan's output, which keeps Eq. 8 on the scale of the other terms of Eq. 11.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        strides: Sequence[PerAxis] = ((1, 1, 1), *[(2, 2, 2)] * 5),
        kernel_sizes: Sequence[PerAxis] | None = None,
        windows: Sequence[PerAxis] | None = None,
        widths: PerAxis = (64, 128, 320, 512),
        depths: PerAxis = (1, 2, 3, 3),
        detail_widths: PerAxis = (16, 32),
        prompt: PromptSource = "self",
        prompt_channels: Sequence[int] = (),
        image_channels: Sequence[int] | None = None,
        global_mixer: GlobalMixer = "mamba",
        channel_attention: bool = True,
        window_attention: bool = True,
        boundary_filter: bool = True,
        recomputed_stages: int = 0,
        deep_supervision: bool = False,
        channel_names: Sequence[str] | None = None,
        format_version: int = FORMAT_VERSION,
        mamba_norm: bool = False,
    ) -> None:
        axes = len(strides[0])
        super().__init__(input_channels, channel_names, axes, format_version)
        if len(strides) != NUM_LEVELS or (prompt == "supplied") != bool(prompt_channels):
            raise ValueError(
                f"Expected {NUM_LEVELS} strides, and prompt_channels with a supplied prompt only; "
                f"got {len(strides)} strides, prompt={prompt!r} and prompt_channels={prompt_channels}"
            )
        strides, kernels = list(strides), list(kernel_sizes or [[3] * axes] * NUM_LEVELS)
        windows = windows or [[4 if axes == 3 else 8] * axes] * 4
        self.prompt, self.prompt_channels = prompt, list(prompt_channels)
        self.image_channels = list(range(input_channels) if image_channels is None else image_channels)
        self.recomputed_stages = recomputed_stages
        self.token_stride = [first * second for first, second in zip(strides[1], strides[2], strict=True)]

        self.stem = DetailStem(len(self.image_channels), detail_widths, kernels, strides[1])
        self.embedding = ConvBlock(detail_widths[1], widths[0], kernels[2], strides[2])
        if prompt == "self":
            hourglass = Hourglass(widths[0], widths[0], kernels[3], strides[3:5])
            self.organ_head = nn.Sequential(hourglass, Pointwise(widths[0], 1))
        if prompt != "none":
            self.gate = PromptGate(widths[0], kernels[2], strides[3])
        self.stages = nn.ModuleList()
        for index, (width, depth, window) in enumerate(zip(widths, depths, windows, strict=True)):
            stage = nn.Sequential(*[PatchMerging(widths[index - 1], width, strides[index + 2])] if index else [])
            for _ in range(depth):
                stage.append(
                    MultiDimensionBlock(
                        width, global_mixer, window if window_attention else None, channel_attention, mamba_norm
                    )
                )
            self.stages.append(stage)
        self.decoder = Decoder(widths, detail_widths, kernels, strides, num_classes, boundary_filter, deep_supervision)

    def set_recomputed_stages(self, num_stages: int) -> None:
        self.recomputed_stages = num_stages

    def segment(self, image: Tensor) -> list[Tensor]:
        full, half = self.stem(to_channels_last(_select_channels(image, self.image_channels)))
        features, organ = self.embedding(half), []  # F_img
        if self.prompt == "self":
            organ = [self.organ_head(features)]
            features = self.gate(features, organ[0].sigmoid())
        elif self.prompt == "supplied":  # thresholded, because nnU-Net resamples it with cubic splines
            mask = _select_channels(image, self.prompt_channels).amax(1, keepdim=True) > 0.5
            features = self.gate(features, average_pool(mask.float(), self.token_stride).to(features.dtype))
        elif self.prompt == "random":
            features = self.gate(features, make_random_prompt(features, is_random=self.training))

        tokens, stages = to_tokens(features), []
        for index, stage in enumerate(self.stages):
            recompute = index < self.recomputed_stages and torch.is_grad_enabled()
            tokens = checkpoint(stage, tokens, use_reentrant=False) if recompute else stage(tokens)
            stages.append(tokens)
        logits, boundary = self.decoder(stages, half, full)
        return [logits, *boundary, *organ] if self.decoder.deep_supervision else [logits]


def _select_channels(image: Tensor, channels: list[int]) -> Tensor:
    """Indexing with the list would copy it to the GPU, and wait for that."""
    return torch.stack([image[:, channel] for channel in channels], 1)
