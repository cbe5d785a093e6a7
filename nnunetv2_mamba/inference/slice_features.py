"""Shares CenterMamba-SAM's encoder features between tiles and mirrored copies that contain the same slices."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnunetv2_mamba.networks import CenterMambaSAM

Mirror = tuple[int, ...]  # the dimensions of a batch that are flipped
MAX_CHUNK_PIXELS = 2**21  # fills a GPU; larger chunks only add padding at a column's end


class SliceFeatureWindow:
    """The features of one tile's slices, as the tile moves along a column of the scan.

    The encoder sees each slice alone. A copy that is mirrored along the slice axis therefore has the same features in
    reverse order, and overlapping tiles have some in common. An instance serves one column with one fold's weights.
    It encodes every slice at any `slice_stride`, because each tile offset and mirror selects a different subset.

    Args:
        network: In evaluation mode.
        column: (1, channels, *grid), with a tile's extent within the slices.
        slice_dim: The dimension of `column` that indexes slices.
        depth: The slices of one tile.
        mirrors: All that `predict_mirrors` will receive.
        batch_pixels: Limits the input of one encoder call.
    """

    def __init__(
        self,
        network: CenterMambaSAM,
        column: Tensor,
        slice_dim: int,
        depth: int,
        mirrors: Sequence[Mirror],
        batch_pixels: int,
    ) -> None:
        self._network, self._column, self._slice_dim, self._depth = network, column, slice_dim, depth
        self._in_plane_mirrors = [mirror for mirror in mirrors if slice_dim not in mirror]
        slice_pixels = column[0, 0].numel() // column.shape[slice_dim] * len(self._in_plane_mirrors)
        self._chunk_depth = min(max(min(batch_pixels, MAX_CHUNK_PIXELS) // slice_pixels, 1), depth)
        # Per encoder stage, (in-plane mirrors, slices, height, width, channels) for the slices `_start` to `_stop`.
        self._features: list[Tensor] = []
        self._start = self._stop = 0

    def advance_to(self, start: int) -> Tensor:
        """Move to the tile whose first slice is `start`, and return it. It must not skip a slice or move back."""
        chunks = [[stage[:, start - self._start :] for stage in self._features]] if self._features else []
        while self._stop < start + self._depth:
            chunks.append(self._encode_chunk(self._stop))
            self._stop += self._chunk_depth
        self._features, self._start = [torch.cat(parts, 1) for parts in zip(*chunks, strict=True)], start
        return self._column.narrow(self._slice_dim, start, self._depth)

    def predict_mirrors(self, copies: Tensor, mirrors: Sequence[Mirror]) -> Tensor:
        """The logits of `copies`, which are the current tile flipped by each of `mirrors`."""
        features = [torch.cat([self._select_mirror(stage, mirror) for mirror in mirrors]) for stage in self._features]
        return self._network.run_as_graph(self._network.segment_encoded, [copies, *features])[0]

    def _select_mirror(self, stage: Tensor, mirror: Mirror) -> Tensor:
        in_plane_mirror = tuple(dim for dim in mirror if dim != self._slice_dim)
        features = stage[self._in_plane_mirrors.index(in_plane_mirror), : self._depth]
        features = features.flip(0) if self._slice_dim in mirror else features
        return features[self._network.select_encoded_slices(self._depth)]

    def _encode_chunk(self, start: int) -> list[Tensor]:
        chunk = self._column[*[slice(None)] * self._slice_dim, start : start + self._chunk_depth]
        copies = [chunk.flip(mirror)[0].movedim(self._slice_dim - 1, 0) for mirror in self._in_plane_mirrors]
        slices = torch.cat([pad_batch(copy, self._chunk_depth) for copy in copies])
        stages = self._network.run_as_graph(self._network.encode_slices, [slices])
        return [stage.unflatten(0, (len(copies), -1)) for stage in stages]


def pad_batch(batch: Tensor, batch_size: int) -> Tensor:
    """On a GPU, repeat the last sample up to `batch_size`: another shape would replace the CUDA graph."""
    if len(batch) == batch_size or not batch.is_cuda:
        return batch
    return torch.cat([batch, batch[-1:].expand(batch_size - len(batch), *batch.shape[1:])])
