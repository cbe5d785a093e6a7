"""SAM's image encoders in transformers' format, frozen, and run block by block on slices of any size."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_mamba.layers.attention import attend
from nnunetv2_mamba.layers.convolutions import convolve_by_im2col, uses_im2col
from nnunetv2_mamba.layers.grids import from_windows, to_features, to_tokens, to_windows
from nnunetv2_mamba.layers.hiera import HieraConfig, HieraWeights
from nnunetv2_mamba.layers.norms import apply_layer_norm
from nnunetv2_mamba.layers.onednn import apply_frozen_linear
from nnunetv2_mamba.utils.errors import InputError

SIZE_MULTIPLE = 32  # Hiera's coarsest stride, and the period of its position embedding


class FrozenEncoder(nn.Module):
    """Tokens are (slices, height, width, channels). The blocks in `stage_ends` give the four feature maps."""

    model: Any
    block_widths: list[int]
    stage_ends: list[int]
    has_weights: Tensor

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model.requires_grad_(False).eval()
        self.register_buffer("has_weights", torch.tensor(False))  # false until pretrained ones are loaded

    def train(self, mode: bool = True) -> "FrozenEncoder":
        return super().train(False)

    def get_position_embedding(self, grid: Sequence[int]) -> Tensor:
        """(1, *grid, channels)."""
        raise NotImplementedError

    def embed(self, slices: Tensor, to_color: nn.Linear) -> Tensor:
        """The patch embedding of `to_color` applied to (slices, channels, height, width).

        Both are linear, so `to_color` is folded into the kernel. Its gradient then needs none for the pixels.
        """
        projection = self.model.patch_embed.projection
        geometry: Any = (projection.stride, projection.padding)
        weight = (projection.weight[:, :, None] * to_color.weight[:, :, None, None]).sum(1)
        features = (convolve_by_im2col if uses_im2col(slices) else F.conv2d)(slices, weight, None, *geometry)
        # The bias gives a map, not a constant, because the projection pads with zeros.
        bias_weight = (projection.weight * to_color.bias[:, None, None]).sum(1, keepdim=True)
        bias = F.conv2d(torch.ones_like(slices[:1, :1]), bias_weight, projection.bias, *geometry)
        offset = to_tokens(bias) + self.get_position_embedding(features.shape[2:])
        return (to_tokens(features) + offset.to(features.dtype)).contiguous()

    def cast_linear_layers(self, dtype: torch.dtype) -> None:
        """Store the weight matrices in the dtype to which autocast would otherwise convert them on every step."""
        for module in self.model.modules():
            if isinstance(module, nn.Linear):
                module.to(dtype)

    def run_block(self, index: int, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def read_weights(self, source: str) -> dict[str, Tensor]:
        raise NotImplementedError

    def load_pretrained(self, source: str) -> None:
        published = _read_backbone(source, self.read_weights)
        missing = self.model.load_state_dict(published, strict=False).missing_keys
        if missing:
            raise InputError(f"The backbone {source!r} lacks {len(missing)} encoder weights, such as {missing[0]}.")
        self.has_weights.fill_(True)


class HieraEncoder(FrozenEncoder):
    """SAM 2's encoder, with stages at strides 4, 8, 16 and 32."""

    def __init__(self, config: dict[str, Any]) -> None:
        parsed_config = HieraConfig.model_validate(config)
        super().__init__(HieraWeights(parsed_config))
        self.block_widths = [block.out_channels for block in self.model.blocks]
        self.stage_ends = [end - 1 for end in itertools.accumulate(parsed_config.blocks_per_stage)]

    def read_weights(self, source: str) -> dict[str, Tensor]:
        from transformers import Sam2Model

        return _load_published_weights(Sam2Model, source, "vision_encoder.backbone.")

    def get_position_embedding(self, grid: Sequence[int]) -> Tensor:
        window = self.model.pos_embed_window
        repeats = [side // window_side for side, window_side in zip(grid, window.shape[2:], strict=True)]
        return to_tokens(
            F.interpolate(self.model.pos_embed, tuple(grid), mode="bicubic") + window.repeat(1, 1, *repeats)
        )

    def run_block(self, index: int, tokens: Tensor) -> Tensor:
        """What `Sam2MultiScaleBlock` computes, without its work on padding: at a 128-pixel slice, two thirds
        of the third stage's window is padding."""
        block = self.model.blocks[index]
        normed = apply_layer_norm(block.layer_norm1, tokens)
        if block.proj is not None:
            tokens = _apply_max_pool(apply_frozen_linear(block.proj, normed), block.query_stride)
        tokens = tokens + apply_frozen_linear(block.attn.proj, _apply_hiera_attention(block, normed))
        hidden = block.activation(apply_frozen_linear(block.mlp.proj_in, apply_layer_norm(block.layer_norm2, tokens)))
        return tokens + apply_frozen_linear(block.mlp.proj_out, hidden)


def _apply_max_pool(tokens: Tensor, stride: Sequence[int] | None) -> Tensor:
    return tokens if stride is None else to_tokens(F.max_pool2d(to_features(tokens), list(stride)))


def _apply_hiera_attention(block: Any, tokens: Tensor) -> Tensor:
    """Windows shrink to the grid. Padding is zero before `qkv`, so all that they lose acts as one token that counts
    many times. Windows are cut before `qkv`, where tokens are narrowest, and attention reads its result in place."""
    grid, size = tokens.shape[1:3], block.window_size
    window = [min(size or side, side) for side in grid]
    windows, mask = to_windows(tokens, window), None  # (slices, rows, columns, length, channels)
    length = windows.shape[3]
    if length < size**2:
        windows = F.pad(windows, (0, 0, 0, 1))
        mask = F.pad(tokens.new_zeros(1, 1, 1, length), (0, 1), value=math.log(size**2 - length))
    query, key, value = apply_frozen_linear(block.attn.qkv, windows).chunk(3, -1)
    query = _apply_max_pool(query[..., :length, :].flatten(0, 2).unflatten(1, window), block.query_stride)
    query_window = query.shape[1:3]
    attended = attend(query.flatten(1, 2), key, value, block.num_heads, mask)
    query_grid = [side * query_window[0] // window[0] for side in grid]
    return from_windows(attended.unflatten(0, windows.shape[:3]), query_window, query_grid)


class ViTEncoder(FrozenEncoder):
    """SAM's encoder without its neck. All four feature maps have stride 16."""

    def __init__(self, config: dict[str, Any]) -> None:
        from transformers import SamVisionConfig, SamVisionModel

        encoder = SamVisionModel(SamVisionConfig.from_dict(config)).vision_encoder
        del encoder.neck
        super().__init__(encoder)
        depth = len(encoder.layers)
        self.block_widths = [encoder.config.hidden_size] * depth
        self.stage_ends = [depth * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]

    def read_weights(self, source: str) -> dict[str, Tensor]:
        from transformers import SamModel

        return _load_published_weights(SamModel, source, "vision_encoder.")

    def get_position_embedding(self, grid: Sequence[int]) -> Tensor:
        return to_tokens(F.interpolate(to_features(self.model.pos_embed), tuple(grid), mode="bicubic"))

    def run_block(self, index: int, tokens: Tensor) -> Tensor:
        return self.model.layers[index](tokens)


ENCODERS: dict[str, Callable[[dict[str, Any]], FrozenEncoder]] = {
    "sam2_hiera_det_model": HieraEncoder,
    "sam_vision_model": ViTEncoder,
}


def fetch_encoder_config(source: str) -> dict[str, Any]:
    """The image encoder's part of the configuration of a hub model or local directory."""
    from transformers import AutoConfig

    config = model_config = _read_backbone(source, AutoConfig.from_pretrained)
    for part in ("vision_config", "backbone_config"):
        config = getattr(config, part, config)
    model_type = type(config).model_type  # the instance's is empty in SAM's published configuration
    if config is model_config or model_type not in ENCODERS:
        raise InputError(
            f"The backbone {source!r} is a {model_config.model_type!r} model, not a complete SAM or SAM 2."
        )
    # Only the encoder's own fields: the others name the library's version and the directory it was read from.
    generic = set(type(config).__mro__[1]().to_dict()) - {"model_type"}
    return {key: value for key, value in config.to_dict().items() if key not in generic}


def _load_published_weights(model_class: Any, source: str, prefix: str) -> dict[str, Tensor]:
    model, report = model_class.from_pretrained(source, use_safetensors=True, output_loading_info=True)
    return {
        key.removeprefix(prefix): weight
        for key, weight in model.state_dict().items()
        if key.startswith(prefix) and key not in report["missing_keys"]  # transformers fills those at random
    }


def _read_backbone(source: str, read: Callable[[str], Any]) -> Any:
    from safetensors import SafetensorError

    try:
        return read(source)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot load the backbone {source!r}: {error}\n"
            "Without access to the hub, copy the model's config.json and model.safetensors into a directory, and "
            'set {"mamba": {"backbone": "/path/to/directory"}} in the plans configuration, for example with '
            "`nnUNetv2_mamba plan DATASET --set backbone=/path/to/directory`."
        ) from error
