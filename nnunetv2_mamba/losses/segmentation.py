"""Both papers' losses, for labels or regions, with or without an ignore label.

All terms share one softmax, run in float32, and never synchronise with the host.
"""

import torch
import torch.distributed as distributed
import torch.nn.functional as F
from torch import Tensor, nn

from nnunetv2_mamba.layers.grids import PerAxis, average_pool, to_tokens, to_windows
from nnunetv2_mamba.losses.labels import LabelScheme

DICE_SMOOTHING = 1e-5  # nnU-Net's
MIN_CLASS_FREQUENCY = 1e-4  # a rarer class weighs no more than this one
LESION_WINDOW_SIDE = 16  # in voxels
LESION_SMOOTHING = 16.0  # in voxels: a window with less foreground weighs little more than one with this much
MISSED_VOXEL_WEIGHT = 3.0  # over a false positive voxel's. At 1, small lesions stay below a probability of 0.5.


def _compute_masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    return (values * valid).sum() / (valid.sum().clamp_min(1) * values.shape[1])


def _sum_over_ranks(local: Tensor) -> Tensor:
    """Every rank computes the same loss from the sum, so the gradient is the world size times the local one, and the
    backward pass needs no collective."""
    total = local.detach().clone()
    distributed.all_reduce(total)
    return total + distributed.get_world_size() * (local - local.detach())


def compute_lesion_loss(probabilities: Tensor, cross_entropy: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
    """A cross-entropy in which a small lesion, or a small false positive, weighs about as much as a large one.

    Each window's errors are divided by its true plus predicted volume. Windows stand in for connected components,
    which a CUDA graph could not label.

    Args:
        probabilities: (batch, foreground, *patch).
        cross_entropy: -log of the true class's probability, with one channel or with `foreground` channels.
        truth: (batch, foreground, *patch), 0 where ignored.
        valid: (batch, 1, *patch).
    """
    window = [min(LESION_WINDOW_SIDE, size) for size in truth.shape[2:]]
    false_positive_errors = (truth - valid) * torch.log1p(-probabilities.clamp_max(1 - 1e-6))
    errors, volumes = (
        to_windows(to_tokens(values), window).sum(-2).flatten(0, -2)  # (windows, foreground)
        for values in (
            torch.addcmul(false_positive_errors, truth, cross_entropy, value=MISSED_VOXEL_WEIGHT),
            torch.addcmul(truth, probabilities.detach(), valid),
        )
    )
    weights = 1 / (volumes + LESION_SMOOTHING)
    occupied_window_count = (volumes * weights).sum(0).clamp_min(1)
    return ((errors * weights).sum(0) / occupied_window_count).mean()


class _SegmentationLoss(nn.Module):
    def __init__(self, scheme: LabelScheme, batch_dice: bool, ddp: bool, lesion_weight: float) -> None:
        super().__init__()
        self.scheme, self.batch_dice, self.ddp, self.lesion_weight = scheme, batch_dice, ddp, lesion_weight

    def decode(self, target: Tensor) -> tuple[Tensor, Tensor]:
        truth, valid = self.scheme.decode(target)
        return truth.float(), valid.float()

    def compute_likelihoods(self, logits: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """The foreground probabilities, and the cross-entropy per voxel (and per region, if there are regions)."""
        logits = logits.float().contiguous()
        if self.scheme.has_regions:
            return logits.sigmoid(), F.binary_cross_entropy_with_logits(logits, truth, reduction="none")
        log_probabilities = logits.log_softmax(1)
        return log_probabilities[:, 1:].exp(), -(log_probabilities * truth).sum(1, keepdim=True)

    def compute_dice_loss(self, probabilities: Tensor, truth: Tensor, valid: Tensor) -> Tensor:
        """One minus nnU-Net's soft Dice."""
        truth = truth[:, self.scheme.foreground]
        parts = (probabilities * truth, torch.addcmul(truth, probabilities, valid))
        sums = torch.stack([part.flatten(2).sum(2) for part in parts])  # (2, batch, foreground)
        if self.batch_dice:
            sums = _sum_over_ranks(sums.sum(1)) if self.ddp else sums.sum(1)
        return 1 - ((2 * sums[0] + DICE_SMOOTHING) / (sums[1] + DICE_SMOOTHING)).mean()

    def compute_lesion_term(
        self, probabilities: Tensor, cross_entropy: Tensor, truth: Tensor, valid: Tensor
    ) -> Tensor | float:
        """The weighted lesion loss, which is not computed at a weight of 0."""
        if not self.lesion_weight:
            return 0.0
        foreground = truth[:, self.scheme.foreground]
        return self.lesion_weight * compute_lesion_loss(probabilities, cross_entropy, foreground, valid)


class PromptMambaLoss(_SegmentationLoss):
    """Prompt-Mamba-AF's Eq. 13, plus cross-entropies for the boundary map and the self-prompt.

    Targets are the segmentation and its signed distances. `organ_heads` lists the heads whose union the
    self-prompt predicts, and is empty if the network has none.
    """

    def __init__(
        self,
        scheme: LabelScheme,
        token_stride: PerAxis,
        has_boundary_map: bool,
        organ_heads: list[int],
        class_weight_power: float = 0.25,
        boundary_weight: float = 0.5,
        auxiliary_weight: float = 1.0,
        batch_dice: bool = False,
        ddp: bool = False,
        lesion_weight: float = 0.0,
    ) -> None:
        super().__init__(scheme, batch_dice, ddp, lesion_weight)
        self.token_stride, self.has_boundary_map, self.organ_heads = (
            token_stride,
            has_boundary_map,
            organ_heads,
        )
        self.class_weight_power, self.boundary_weight = class_weight_power, boundary_weight
        self.auxiliary_weight = auxiliary_weight

    def forward(self, outputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        truth, valid = self.decode(targets[0])
        probabilities, cross_entropy = self.compute_likelihoods(outputs[0], truth)
        weights = self.compute_class_weights(truth, valid)
        # Subtracting the truth leaves the gradient as it is, and makes a perfect mask score zero.
        boundary = _compute_masked_mean((probabilities - truth[:, self.scheme.foreground]) * targets[1], valid)
        loss = (
            self.compute_dice_loss(probabilities, truth, valid)
            + (cross_entropy * weights).sum() / weights.sum().clamp_min(1)
            + self.boundary_weight * boundary
        )  # Eq. 13
        loss = loss + self.compute_lesion_term(probabilities, cross_entropy, truth, valid)
        is_valid_token = (average_pool(valid, self.token_stride) == 1).float()
        for logits, target in zip(outputs[1:], self.make_auxiliary_targets(truth), strict=True):
            errors = F.binary_cross_entropy_with_logits(logits.float(), target, reduction="none")
            loss = loss + self.auxiliary_weight * _compute_masked_mean(errors, is_valid_token)
        return loss

    def compute_class_weights(self, truth: Tensor, valid: Tensor) -> Tensor:
        """Per voxel: its class's frequency in the batch, to the power of -class_weight_power."""
        frequency = truth.sum([0, *range(2, truth.ndim)], keepdim=True) / valid.sum().clamp_min(1)
        inside, outside = (
            part.clamp_min(MIN_CLASS_FREQUENCY) ** -self.class_weight_power for part in (frequency, 1 - frequency)
        )
        if self.scheme.has_regions:
            return truth * inside + (valid - truth) * outside
        return (truth * inside).sum(1, keepdim=True)

    def make_auxiliary_targets(self, truth: Tensor) -> list[Tensor]:
        """Per token: whether its voxels have more than one label, and the fraction of them in the organ."""
        targets = []
        if self.has_boundary_map:
            fractions = average_pool(truth[:, self.scheme.foreground], self.token_stride)
            targets.append(((fractions > 0) & (fractions < 1)).any(1, keepdim=True).float())
        if self.organ_heads:
            organ = torch.stack([truth[:, head] for head in self.organ_heads], 1).amax(1, keepdim=True)
            targets.append(average_pool(organ, self.token_stride))
        return targets


class CenterMambaLoss(_SegmentationLoss):
    """CenterMamba-SAM's Eq. 7: Dice plus focal loss, summed over predictions of the target's size."""

    def __init__(
        self,
        scheme: LabelScheme,
        focal_gamma: float = 2.0,
        auxiliary_weight: float = 1.0,
        batch_dice: bool = False,
        ddp: bool = False,
        lesion_weight: float = 0.0,
    ) -> None:
        super().__init__(scheme, batch_dice, ddp, lesion_weight)
        self.focal_gamma, self.auxiliary_weight = focal_gamma, auxiliary_weight

    def forward(self, outputs: list[Tensor], targets: list[Tensor]) -> Tensor:
        truth, valid = self.decode(targets[0])
        finest = self.compute_level_loss(outputs[0], truth, valid, is_finest=True)
        coarser = (self.compute_level_loss(logits, truth, valid) for logits in outputs[1:])
        return finest + self.auxiliary_weight * sum(coarser)

    def compute_level_loss(self, logits: Tensor, truth: Tensor, valid: Tensor, is_finest: bool = False) -> Tensor:
        probabilities, cross_entropy = self.compute_likelihoods(logits, truth)
        focal = (1 - torch.exp(-cross_entropy)) ** self.focal_gamma * cross_entropy
        loss = self.compute_dice_loss(probabilities, truth, valid) + _compute_masked_mean(focal, valid)
        return loss + self.compute_lesion_term(probabilities, cross_entropy, truth, valid) if is_finest else loss
