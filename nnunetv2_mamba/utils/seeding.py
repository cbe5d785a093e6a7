"""Seeding of the global random generators."""

import random

import numpy as np
import torch


def seed_generators(*entropy: int) -> None:
    """Seed Python, NumPy and PyTorch. Different `entropy` tuples give independent streams."""
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
