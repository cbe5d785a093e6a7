import torch
from torch import Tensor, nn

from nnunetv2_mamba.layers.attention import build_mlp
from nnunetv2_mamba.layers.norms import LayerNorm


class ContextMemory(nn.Module):
    """One level of CenterMamba-SAM's module C: a few memory slots collect from the tokens, which then read them.

    Every projection acts on the slots, so the many tokens cost only four thin matrix products.
    """

    def __init__(self, width: int, memory_width: int) -> None:
        super().__init__()
        self.token_norm = LayerNorm(width)
        self.query = nn.Sequential(LayerNorm(memory_width), nn.Linear(memory_width, width))
        self.write = nn.Linear(width, memory_width)
        self.update = nn.Sequential(LayerNorm(memory_width), build_mlp(memory_width, 2 * memory_width))
        self.key_value = nn.Sequential(LayerNorm(memory_width), nn.Linear(memory_width, 2 * width))

    def forward(self, tokens: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """(slices, tokens, width) and (slices, slots, memory_width) -> both, updated."""
        normed, scale = self.token_norm(tokens), tokens.shape[-1] ** -0.5
        collected = (self.query(memory) * scale @ normed.mT).softmax(-1) @ normed
        memory = memory + self.write(collected)
        memory = memory + self.update(memory)
        key, value = self.key_value(memory).chunk(2, -1)
        weights = (key * scale @ normed.mT).softmax(1)  # (slices, slots, tokens): the long axis stays last
        return torch.baddbmm(tokens, weights.mT, value), memory
