"""The reference, for any device. Its cost grows with the number of labels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

OUTSIDE_LABEL = -1  # nnU-Net's label for padding, and for voxels outside the normalisation mask
LABELS_PER_PASS = 4  # bounds the memory of one-hot channels


def resample_patch(image: Tensor, labels: Tensor, grid: Tensor, label_values: Sequence[int]) -> tuple[Tensor, Tensor]:
    return _sample(image, grid), torch.stack([_sample_labels(channel, grid, label_values) for channel in labels])


def _sample(volume: Tensor, grid: Tensor) -> Tensor:
    """With a 2D grid, the slices of (channels, depth, height, width) count as further channels."""
    channels = volume.flatten(0, -grid.shape[-1] - 1)
    sampled = F.grid_sample(channels[None], grid[None], align_corners=False)[0]
    return sampled.unflatten(0, volume.shape[: -grid.shape[-1]])


def _sample_labels(labels: Tensor, grid: Tensor, label_values: Sequence[int]) -> Tensor:
    shape = (*labels.shape[: -grid.shape[-1]], *grid.shape[:-1])
    best_label, best_score, total_score = labels.new_zeros(shape), grid.new_zeros(shape), grid.new_zeros(shape)
    for first in range(0, len(label_values), LABELS_PER_PASS):
        values = label_values[first : first + LABELS_PER_PASS]
        scores = _sample(torch.stack([labels == value for value in values]).float(), grid)
        for value, score in zip(values, scores, strict=True):
            best_label.masked_fill_(score > best_score, value)
            best_score.clamp_(min=score)
            total_score += score
    # The indicators sum to 1, so OUTSIDE_LABEL has the remainder.
    return best_label.masked_fill_(total_score.add_(best_score) < 1, OUTSIDE_LABEL)
