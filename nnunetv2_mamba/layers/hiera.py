"""The weights of SAM 2's Hiera encoder, under the names and in the order that transformers gives them.

`sam_encoders.HieraEncoder` computes with them. Declaring them here spares every prediction the import of transformers.
"""

import itertools
from collections.abc import Sequence

import torch
from pydantic import BaseModel
from torch import nn


class HieraConfig(BaseModel, frozen=True):
    """The fields of transformers' `Sam2HieraDetConfig` that shape the encoder. The defaults are Hiera-tiny's."""

    hidden_size: int = 96
    num_channels: int = 3
    patch_kernel_size: tuple[int, int] | int = (7, 7)
    patch_stride: tuple[int, int] | int = (4, 4)
    patch_padding: tuple[int, int] | int = (3, 3)
    query_stride: tuple[int, int] = (2, 2)
    window_positional_embedding_background_size: tuple[int, int] = (7, 7)
    num_query_pool_stages: int = 3
    blocks_per_stage: Sequence[int] = (1, 2, 7, 2)
    embed_dim_per_stage: Sequence[int] = (96, 192, 384, 768)
    num_attention_heads_per_stage: Sequence[int] = (1, 2, 4, 8)
    window_size_per_stage: Sequence[int] = (8, 4, 14, 7)
    global_attention_blocks: Sequence[int] = (5, 7, 9)
    mlp_ratio: float = 4.0
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6


class HieraBlock(nn.Module):
    """Block `index` of the encoder. A stage's first block takes the previous stage's tokens and window, and pools."""

    def __init__(self, config: HieraConfig, index: int, stage: int, input_stage: int) -> None:
        super().__init__()
        self.in_channels, self.out_channels = (config.embed_dim_per_stage[each] for each in (input_stage, stage))
        self.num_heads = config.num_attention_heads_per_stage[stage]
        self.window_size = 0 if index in config.global_attention_blocks else config.window_size_per_stage[input_stage]
        self.query_stride = config.query_stride if input_stage < stage <= config.num_query_pool_stages else None
        width, hidden_width = self.out_channels, int(self.out_channels * config.mlp_ratio)
        self.layer_norm1 = nn.LayerNorm(self.in_channels, config.layer_norm_eps)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(self.in_channels, 3 * width), "proj": nn.Linear(width, width)})
        self.layer_norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = nn.ModuleDict(
            {"proj_in": nn.Linear(width, hidden_width), "proj_out": nn.Linear(hidden_width, width)}
        )
        self.activation = _build_activation(config.hidden_act)
        self.proj = nn.Linear(self.in_channels, width) if self.in_channels != width else None


class HieraWeights(nn.Module):
    def __init__(self, config: HieraConfig) -> None:
        super().__init__()
        width, window_size = config.hidden_size, config.window_size_per_stage[0]
        geometry = (config.patch_kernel_size, config.patch_stride, config.patch_padding)
        self.patch_embed = nn.ModuleDict({"projection": nn.Conv2d(config.num_channels, width, *geometry)})
        self.pos_embed = nn.Parameter(torch.zeros(1, width, *config.window_positional_embedding_background_size))
        self.pos_embed_window = nn.Parameter(torch.zeros(1, width, window_size, window_size))
        stages = [stage for stage, depth in enumerate(config.blocks_per_stage) for _ in range(depth)]
        self.blocks = nn.ModuleList(
            HieraBlock(config, index, stage, input_stage)
            for index, (input_stage, stage) in enumerate(itertools.pairwise([0, *stages]))
        )


def _build_activation(name: str) -> nn.Module:
    if name == "gelu":  # as in every published SAM 2
        return nn.GELU()
    from transformers.activations import ACT2FN

    return ACT2FN[name]
