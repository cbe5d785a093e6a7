"""The control: nnU-Net's own network and loss under our optimiser and data pipeline. Checkpoints store its name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import Tensor
from torch.nn import functional

from nnunetv2_mamba.data.targets import LossTargets
from nnunetv2_mamba.training import accelerated_trainer, base_trainer


@dataclass(frozen=True)
class DeepSupervisionTargets(LossTargets):
    """A target (batch, channels, *patch) -> one per scale, sampled as in nnU-Net's loader."""

    scales: Sequence[Sequence[float]] = ()

    def __call__(self, target: Tensor) -> list[Tensor]:
        shapes = [
            [round(size * factor) for size, factor in zip(target.shape[2:], scale, strict=True)]
            for scale in self.scales[1:]
        ]
        values = target.float()
        return [target, *(functional.interpolate(values, shape, mode="nearest-exact").to(target) for shape in shapes)]


class UNetControlTrainer(accelerated_trainer.AcceleratedTrainer):
    """Trains the network that the plans describe, so that a lead over it is the architecture's and its loss's."""

    def initialize(self) -> None:
        super().initialize()
        with torch.no_grad():
            for layer in self.unwrapped_network.decoder.seg_layers:
                layer.bias[self.scheme.foreground] = base_trainer.INITIAL_FOREGROUND_LOGIT

    def _get_deep_supervision_scales(self) -> Any:
        return nnUNetTrainer._get_deep_supervision_scales(self)

    def build_loss_targets(self) -> LossTargets:
        return DeepSupervisionTargets(self.scheme, scales=self._get_deep_supervision_scales())
