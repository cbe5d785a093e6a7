"""Attention over windows, over all tokens, over channels, and from one set of tokens to another."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_mamba.layers.forms import uses_gpu_form
from nnunetv2_mamba.layers.grids import PerAxis, from_windows, pad_tokens, to_windows
from nnunetv2_mamba.layers.norms import LayerNorm

HEAD_WIDTH = 32
MAX_SMALL_ATTENTION_KEYS = 32  # the tiles of fused attention kernels hold 64 to 128
GRAM_CHUNK_LENGTH = 512


def get_num_heads(width: int) -> int:
    return width // math.gcd(width, HEAD_WIDTH)


def attend(query: Tensor, key: Tensor, value: Tensor, num_heads: int, mask: Tensor | None = None) -> Tensor:
    """Multi-head attention on (..., tokens, width). `mask` is added to the scores, (batch or 1, 1, 1, keys)."""
    q, k, v = (part.flatten(0, -3).unflatten(-1, (num_heads, -1)).transpose(1, 2) for part in (query, key, value))
    mask = None if mask is None else mask.to(q.dtype)
    if uses_gpu_form("small_attention", query) and k.shape[2] <= MAX_SMALL_ATTENTION_KEYS:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        attended = (scores if mask is None else scores + mask).softmax(-1) @ v
    else:
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
    return attended.transpose(1, 2).reshape(query.shape)


class SelfAttention(nn.Module):
    """Among all tokens of (..., tokens, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.num_heads = get_num_heads(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.qkv(tokens).chunk(3, -1)
        return self.projection(attend(query, key, value, self.num_heads))


class WindowAttention(nn.Module):
    """Prompt-Mamba-AF's ESA (Eq. 9), on (batch, *grid, width)."""

    def __init__(self, width: int, window: PerAxis) -> None:
        super().__init__()
        self.position = nn.Parameter(0.2 * torch.randn(*window, width))
        self.attention = SelfAttention(width)

    def forward(self, tokens: Tensor) -> Tensor:
        grid = tokens.shape[1:-1]
        # Windows shrink to share the grid evenly: 5 tokens become 3 + 3, not 4 + 4.
        window = [-(-size // -(-size // max_size)) for size, max_size in zip(grid, self.position.shape, strict=False)]
        position = self.position[tuple(map(slice, window))].flatten(0, -2)
        return from_windows(self.attention(to_windows(tokens, window) + position), window, grid)


class ChannelAttention(nn.Module):
    """Prompt-Mamba-AF's CSA (Eq. 10), on (batch, tokens, width): channels attend by their cosine similarity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.temperature = nn.Parameter(torch.ones(get_num_heads(width), 1, 1))
        self.projection = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        num_heads = len(self.temperature)
        query, key, value = self.qkv(tokens).unflatten(-1, (3, num_heads, -1)).unbind(2)  # (batch, tokens, heads, -1)
        weights = (_compute_channel_similarity(query, key) * self.temperature).softmax(-1)
        if tokens.shape[1] <= tokens.shape[2]:
            return self.projection(torch.einsum("bhqk,bthk->bthq", weights, value).flatten(2))
        # Mixing the projection's columns gives the same, and is cheaper once tokens outnumber channels.
        mixed = torch.einsum("ohq,bhqk->bhko", self.projection.weight.unflatten(1, (num_heads, -1)), weights)
        return torch.baddbmm(self.projection.bias, value.flatten(2), mixed.flatten(1, 2))


def _compute_channel_similarity(query: Tensor, key: Tensor) -> Tensor:
    """Cosines over the tokens: (batch, tokens, heads, width) -> float32 (batch, heads, width, width)."""
    query_scale, key_scale = ((part.float().square().sum(1) + 1e-6).rsqrt() for part in (query, key))
    if not uses_gpu_form("channel_attention", query):
        # Sums over all tokens overflow float16. The meta device, on which memory is traced, has no autocast.
        with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False):
            gram = torch.einsum("bthq,bthk->bhqk", query.float(), key.float())
        return gram * query_scale[..., None] * key_scale[:, :, None]
    # One long product would occupy a single multiprocessor, so chunks of normalised tokens form a batch.
    batch_size, length, num_heads, width = query.shape
    chunk_length = min(length, GRAM_CHUNK_LENGTH)
    query, key = (
        pad_tokens((part * scale[:, None]).to(part.dtype).flatten(2), [chunk_length])
        for part, scale in ((query, query_scale), (key, key_scale))
    )
    query, key = (part.reshape(-1, chunk_length, num_heads * width) for part in (query, key))
    grams = (query.mT @ key).view(batch_size, -1, num_heads, width, num_heads, width)
    return grams.sum(1, dtype=torch.float32).diagonal(dim1=1, dim2=3).movedim(-1, 1)


class CrossAttention(nn.Module):
    """(batch, queries, width) reads from (batch, sources, source_width)."""

    def __init__(self, width: int, source_width: int) -> None:
        super().__init__()
        self.num_heads = get_num_heads(width)
        self.query = nn.Sequential(LayerNorm(width), nn.Linear(width, width))
        self.key_value = nn.Sequential(LayerNorm(source_width), nn.Linear(source_width, 2 * width))

    def forward(self, queries: Tensor, sources: Tensor) -> Tensor:
        key, value = self.key_value(sources).chunk(2, -1)
        return attend(self.query(queries), key, value, self.num_heads)


def build_mlp(width: int, hidden_width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden_width), nn.GELU(), nn.Linear(hidden_width, width))
