"""What the losses compare a prediction with."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.ops.signed_distance import compute_signed_distances


@dataclass(frozen=True)
class LossTargets:
    """nnU-Net's target -> a list of it and, with `spacing`, its signed distances (batch, foreground, *patch)."""

    scheme: LabelScheme
    spacing: Sequence[float] | None = None

    def __call__(self, target: Tensor) -> list[Tensor]:
        if self.spacing is None:
            return [target]
        masks, valid = self.scheme.decode(target)
        inside = masks[:, self.scheme.foreground]
        distances = compute_signed_distances(inside.flatten(0, 1), (valid & ~inside).flatten(0, 1), self.spacing)
        return [target, distances.view(inside.shape)]
