"""CenterMamba-SAM. Equation numbers are the paper's; docs/centermamba-sam.md lists where we depart from it.

Inside, every patch is a volume (batch, channels, slices, height, width). A 2D patch is a volume of one slice.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nnunetv2_mamba.layers.center_scan import CenterScanAdapter
from nnunetv2_mamba.layers.context_memory import ContextMemory
from nnunetv2_mamba.layers.convolutions import ConvBlock, DetailStem, Pointwise, UpMerge
from nnunetv2_mamba.layers.grids import (
    PerAxis,
    crop,
    pad_tokens,
    resize,
    to_channels_last,
    to_features,
    to_tokens,
    upsample,
)
from nnunetv2_mamba.layers.norms import LayerNorm
from nnunetv2_mamba.layers.prior_synthesis import StructuralPriorSynthesis
from nnunetv2_mamba.layers.sam_encoders import ENCODERS, SIZE_MULTIPLE
from nnunetv2_mamba.networks.base import FORMAT_VERSION, SegmentationNetwork

IN_PLANE = (1, 2, 2)
CPU_GROUP_PIXELS = 2**18  # groups of slices this small stay in cache and reuse their buffers
DEEPEST_LEVEL = 4  # level k has stride 2^k within the slice


class AdaptedEncoder(nn.Module):
    """The frozen backbone, with module A after each block: (slices, channels, height, width) -> four token maps."""

    def __init__(
        self, backbone_config: dict[str, Any], adapter_width: int | None, scan_order: str, recomputed_stages: int
    ) -> None:
        super().__init__()
        self.recomputed_stages = recomputed_stages
        self.backbone = ENCODERS[backbone_config["model_type"]](backbone_config)
        self.adapters = nn.ModuleList(
            CenterScanAdapter(channels, adapter_width, scan_order, shift=index) if adapter_width else nn.Identity()
            for index, channels in enumerate(self.backbone.block_widths)
        )

    def run_adapted_block(self, index: int, tokens: Tensor) -> Tensor:
        return self.adapters[index](self.backbone.run_block(index, tokens))

    def forward(self, slices: Tensor, to_color: nn.Linear) -> list[Tensor]:
        if not slices.is_cpu or torch.compiler.is_compiling():
            return self.encode(slices, to_color)
        groups = slices.chunk(math.ceil(slices[:, 0].numel() / CPU_GROUP_PIXELS))
        return [torch.cat(parts) for parts in zip(*(self.encode(group, to_color) for group in groups), strict=True)]

    def encode(self, slices: Tensor, to_color: nn.Linear) -> list[Tensor]:
        tokens = self.backbone.embed(slices, to_color)
        stages: list[Tensor] = []
        for index in range(len(self.adapters)):
            if len(stages) < self.recomputed_stages and torch.is_grad_enabled():
                tokens = checkpoint(self.run_adapted_block, index, tokens, use_reentrant=False)
            else:
                tokens = self.run_adapted_block(index, tokens)
            if index in self.backbone.stage_ends:
                stages.append(tokens)
        return stages


class Decoder(nn.Module):
    """Four transposed convolutions from stride 16 to full resolution.

    With `memory_slots` it is module C: every level exchanges with a context memory that is carried on to the
    next, and adds a correction to the prediction of the level before.
    """

    def __init__(
        self,
        widths: PerAxis,
        kernels: list[PerAxis],
        num_classes: int,
        memory_slots: int | None,
        deep_supervision: bool,
    ) -> None:
        super().__init__()
        self.deep_supervision = deep_supervision  # nnU-Net sets it under this name
        levels = range(DEEPEST_LEVEL - 1, -1, -1)
        self.ups = nn.ModuleList(UpMerge(widths[level + 1], widths[level], IN_PLANE) for level in levels)
        self.refinements = nn.ModuleList(
            ConvBlock(widths[level], widths[level], kernels[level]) if level else nn.Identity() for level in levels
        )
        # -pretrained_weights skips layers of this name, so the labels may differ.
        self.seg_layers = nn.ModuleList(
            Pointwise(widths[level], num_classes) for level in (levels if memory_slots else [0])
        )
        self.memory = nn.Parameter(torch.randn(1, memory_slots, widths[2])) if memory_slots else None
        if memory_slots:
            self.exchanges = nn.ModuleList(ContextMemory(widths[level + 1], widths[2]) for level in levels)

    def forward(self, skips: list[Tensor]) -> list[Tensor]:
        """One feature map per level -> the predictions, finest first."""
        features = skips[DEEPEST_LEVEL]
        if self.memory is None:
            for up, refine, skip in zip(self.ups, self.refinements, skips[-2::-1], strict=True):
                features = refine(up(features, skip))
            return [self.seg_layers[0](features)]

        memory = self.memory.expand(features.shape[0] * features.shape[2], -1, -1)
        predictions: list[Tensor] = []
        for step, skip in enumerate(skips[-2::-1]):
            tokens = to_tokens(features)
            exchanged, memory = self.exchanges[step](tokens.flatten(2, 3).flatten(0, 1), memory)
            features = self.refinements[step](self.ups[step](to_features(exchanged.reshape_as(tokens)), skip))
            logits = self.seg_layers[step](features)
            predictions.append(logits + _upsample_slices(predictions[-1], 2, logits.shape[3:]) if step else logits)
        return predictions[::-1]


def _upsample_slices(volume: Tensor, stride: int, size: PerAxis) -> Tensor:
    return upsample(volume.flatten(1, 2), (stride, stride), size).unflatten(1, volume.shape[1:3])


class CenterMambaSAM(SegmentationNetwork):
    """A frozen SAM encoder on each slice, with Mamba adapters, a structural prior and a decoder with memory.

    Maps (batch, input_channels, *patch) to logits (batch, num_classes, *patch). With deep supervision it returns a
    list of such predictions, finest first: four with `memory_decoder`, otherwise one.

    Args:
        input_channels: Of the image.
        num_classes: Output channels.
        backbone_config: From `fetch_encoder_config`. The backbone is random until
            `encoder.backbone.load_pretrained` or a checkpoint fills it.
        slice_axis: The axis of a 3D patch along which slices are taken, or None for 2D patches.
        first_3d_level: The decoder's convolutions span slices from this level on.
        slice_upscaling: 1, 2 or 4: enlarges the slices for the encoder.
        widths: The decoder's channels at strides 1 to 16.
        adapters: Enables module A.
        adapter_width: The channels of module A's bottleneck.
        scan_order: A key of `SCAN_ORDERS`.
        prior_synthesis: Enables module B.
        anchors: Module B's prototypes per slice.
        memory_reach: The slices on each side that module B reads.
        memory_decoder: Enables module C.
        memory_slots: The size of module C's memory.
        recomputed_stages: The encoder stages whose activations the backward pass recomputes, to save memory.
        deep_supervision: Return the list of predictions.
        channel_names: For error messages.
        format_version: Of the stored arguments and weights.
        slice_stride: The encoder and module B read one slice in this many, whose features serve its neighbours too.
    """

    def __init__(
        self,
        input_channels: int,
        num_classes: int,
        backbone_config: dict[str, Any],
        slice_axis: int | None = 0,
        first_3d_level: int = 0,
        slice_upscaling: int = 1,
        widths: PerAxis = (16, 32, 48, 96, 128),
        adapters: bool = True,
        adapter_width: int = 32,
        scan_order: str = "corner-axis-centre",
        prior_synthesis: bool = True,
        anchors: int = 8,
        memory_reach: int = 2,
        memory_decoder: bool = True,
        memory_slots: int = 8,
        recomputed_stages: int = 0,
        deep_supervision: bool = False,
        channel_names: Sequence[str] | None = None,
        format_version: int = FORMAT_VERSION,
        slice_stride: int = 1,
    ) -> None:
        super().__init__(input_channels, channel_names, 2 if slice_axis is None else 3, format_version)
        if slice_upscaling not in (1, 2, 4):
            raise ValueError(f"slice_upscaling must be 1, 2 or 4; got {slice_upscaling}")
        self.slice_axis, self.slice_upscaling, self.slice_stride = slice_axis, slice_upscaling, slice_stride
        kernels: list[PerAxis] = [
            (3 if slice_axis is not None and level >= first_3d_level else 1, 3, 3) for level in range(DEEPEST_LEVEL)
        ]
        self.stem = DetailStem(input_channels, widths, [kernels[0], (1, 3, 3)], IN_PLANE)
        self.to_colour = nn.Linear(input_channels, 3)  # starts as grey; z-scores are on the scale that SAM expects
        nn.init.constant_(self.to_colour.weight, 1 / input_channels)
        nn.init.zeros_(self.to_colour.bias)
        self.encoder = AdaptedEncoder(
            backbone_config, adapter_width if adapters else None, scan_order, recomputed_stages
        )

        # Stages have strides 4 to 32, or 2 to 16 when upscaled, and each joins the nearest level.
        self.stage_levels = (2, 3, 4, 4) if slice_upscaling == 1 else (1, 2, 3, 4)
        stage_widths = [self.encoder.backbone.block_widths[end] for end in self.encoder.backbone.stage_ends]
        self.laterals = nn.ModuleList(
            nn.Sequential(LayerNorm(width), nn.Linear(width, widths[level]))
            for width, level in zip(stage_widths, self.stage_levels, strict=True)
        )
        self.prior = StructuralPriorSynthesis(widths[DEEPEST_LEVEL], anchors, memory_reach) if prior_synthesis else None
        self.decoder = Decoder(widths, kernels, num_classes, memory_slots if memory_decoder else None, deep_supervision)

    def set_recomputed_stages(self, num_stages: int) -> None:
        self.encoder.recomputed_stages = num_stages

    def cast_frozen_weights(self, dtype: torch.dtype) -> None:
        self.encoder.backbone.cast_linear_layers(dtype)

    def segment(self, image: Tensor) -> list[Tensor]:
        volume = self._to_volume(image)
        slices = to_tokens(volume)[:, self.select_encoded_slices(volume.shape[2])].flatten(0, 1)
        return self.segment_encoded(image, *self.encode_slices(to_features(slices)))

    def select_encoded_slices(self, num_slices: int) -> slice:
        """Index one slice of each group of `slice_stride`: the middle one, unless the last group is incomplete."""
        last_group_size = (num_slices - 1) % self.slice_stride + 1
        return slice(last_group_size // 2, num_slices, self.slice_stride)

    def encode_slices(self, slices: Tensor) -> list[Tensor]:
        """All that depends on one slice only, so that a predictor can share it between tiles and mirrored copies.

        (slices, channels, height, width) -> per stage, tokens (slices, *grid, channels) on the grid of its level.
        """
        images = to_features(pad_tokens(to_tokens(to_channels_last(slices)), [SIZE_MULTIPLE] * 2))
        padded = images.shape[2:]
        stages = self.encoder(resize(images, [side * self.slice_upscaling for side in padded]), self.to_colour)
        outputs = []
        for stage, lateral, level in zip(stages, self.laterals, self.stage_levels, strict=True):
            maps = resize(to_features(lateral(stage)), [side >> level for side in padded])
            outputs.append(to_tokens(crop(maps, [-(-side // 2**level) for side in slices.shape[2:]])))
        return outputs

    def segment_encoded(self, image: Tensor, *stages: Tensor) -> list[Tensor]:
        """`segment`, given `encode_slices` of the selected slices of `image`, sample after sample."""
        volume = to_channels_last(self._to_volume(image))
        predictions = self.decoder(self.compute_skips(volume, stages))
        outputs = []
        for level, prediction in enumerate(predictions if self.decoder.deep_supervision else predictions[:1]):
            logits = _upsample_slices(prediction, 2**level, volume.shape[3:])
            outputs.append(logits.squeeze(2) if self.slice_axis is None else logits.movedim(2, 2 + self.slice_axis))
        return outputs

    def _to_volume(self, image: Tensor) -> Tensor:
        return image.unsqueeze(2) if self.slice_axis is None else image.movedim(2 + self.slice_axis, 2)

    def compute_skips(self, volume: Tensor, stages: Sequence[Tensor]) -> list[Tensor]:
        """One feature map per level."""
        encoded: dict[int, Tensor] = {}  # per level, (batch, encoded slices, height, width, channels)
        for stage, level in zip(stages, self.stage_levels, strict=True):
            tokens = stage.unflatten(0, (len(volume), -1))
            encoded[level] = encoded[level] + tokens if level in encoded else tokens
        if self.prior is not None:
            deepest = encoded[DEEPEST_LEVEL]
            encoded[DEEPEST_LEVEL] = self.prior(deepest.flatten(2, 3)).view_as(deepest)
        skips = dict(enumerate(self.stem(volume)))
        for level, tokens in encoded.items():
            repeated = tokens.unsqueeze(2).expand(-1, -1, self.slice_stride, -1, -1, -1).flatten(1, 2)
            features = crop(to_features(repeated), (volume.shape[2], *tokens.shape[2:4]))
            skips[level] = skips[level] + features if level in skips else features
        return [skips[level] for level in range(DEEPEST_LEVEL + 1)]
