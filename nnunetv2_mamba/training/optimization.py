"""The optimiser and its learning-rate schedule."""

import math

import torch
from torch import nn

from nnunetv2_mamba.optim.muon import AdamWithMuon
from nnunetv2_mamba.planning.settings import Settings


def build_optimizer(network: nn.Module, settings: Settings) -> AdamWithMuon:
    return AdamWithMuon(
        network,
        settings.muon_factor if settings.optimizer == "muon" else 0,
        settings.muon_weight_decay,
        settings.muon_max_width,
        lr=settings.learning_rate,
        betas=(0.9, settings.adam_beta2),
        weight_decay=settings.weight_decay,
        decoupled_weight_decay=settings.optimizer != "adam",
    )


class WarmupLRScheduler:
    """A function of the epoch alone, fractions included, so it has no state to resume."""

    def __init__(self, optimizer: torch.optim.Optimizer, settings: Settings) -> None:
        self.optimizer, self.settings = optimizer, settings

    def compute_learning_rate(self, epoch: float) -> float:
        settings = self.settings
        warmup = settings.warmup_fraction * settings.num_epochs
        if epoch < warmup:
            return settings.learning_rate * min(1, (epoch + 1 / settings.iterations_per_epoch) / warmup)
        if settings.halving_epochs:
            return settings.learning_rate * 0.5 ** sum(epoch >= milestone for milestone in settings.halving_epochs)
        remaining = (1 + math.cos(math.pi * (epoch - warmup) / (settings.num_epochs - warmup))) / 2
        return settings.final_learning_rate + (settings.learning_rate - settings.final_learning_rate) * remaining

    def step(self, epoch: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.compute_learning_rate(epoch)
