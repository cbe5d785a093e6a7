"""Augmentation of a supplied prompt."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nnunetv2_mamba.layers.grids import resize

EMPTY_PROBABILITY, OUTLINE_PROBABILITY = 0.15, 0.35
OUTLINE_CELL_SIZE = 8  # in voxels


def degrade_prompt(prompt: Tensor) -> None:
    """Sometimes empty the binary mask (*patch) or move its outline, in place, so that a network tolerates bad ones."""
    draw = np.random.uniform()
    if draw < EMPTY_PROBABILITY:
        prompt.zero_()
    elif draw < EMPTY_PROBABILITY + OUTLINE_PROBABILITY:
        # Blur through a coarse grid. A random threshold per cell then grows or shrinks the mask locally.
        coarse = F.interpolate(
            prompt[None, None], [-(-size // OUTLINE_CELL_SIZE) for size in prompt.shape], mode="area"
        )
        prompt.copy_(resize(coarse - torch.empty_like(coarse).uniform_(0.1, 0.9), prompt.shape)[0, 0] > 0)
