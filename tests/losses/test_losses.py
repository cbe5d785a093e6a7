import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from nnunetv2.training.loss.compound_losses import DC_and_BCE_loss, DC_and_CE_loss
from nnunetv2.training.loss.dice import MemoryEfficientSoftDiceLoss

from benchmarks.peers import import_monai
from nnunetv2_mamba.data.targets import LossTargets
from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.losses.segmentation import CenterMambaLoss, PromptMambaLoss
from nnunetv2_mamba.ops.signed_distance.operator import MAX_DISTANCE

PATCH = (8, 12, 10)


def make_example(regions, ignore):
    """A scheme, logits, a target, and the mask of ignored voxels (a slab of whole tokens)."""
    ignored = torch.zeros(2, 1, *PATCH, dtype=torch.bool)
    ignored[:, :, :4] = ignore
    if regions:
        target = torch.rand(2, 3, *PATCH) < 0.3
        target = torch.cat([target, ignored], 1) if ignore else target
    else:
        target = torch.randint(3, (2, 1, *PATCH), dtype=torch.int16).masked_fill(ignored, 3)
    return (
        LabelScheme(3, regions, 3 if ignore else None),
        torch.randn(2, 3, *PATCH, requires_grad=True),
        target,
        ignored,
    )


def make_distances(scheme):
    return torch.rand(2, 3 if scheme.has_regions else 2, *PATCH) * 2 - 1


def build_plain_loss(scheme, num_axes=3, **options):
    return PromptMambaLoss(
        scheme, (4,) * num_axes, False, [], **{"class_weight_power": 0, "boundary_weight": 0} | options
    )


@pytest.mark.parametrize("batch_dice", [False, True])
@pytest.mark.parametrize(("regions", "ignore"), [(False, False), (False, True), (True, False)])
def test_dice_and_cross_entropy_are_nnunets(regions, ignore, batch_dice):
    scheme, logits, target, _ = make_example(regions, ignore)
    dice = {"batch_dice": batch_dice, "smooth": 1e-5, "do_bg": regions, "ddp": False}
    reference = (
        DC_and_BCE_loss({}, dice)
        if regions
        else DC_and_CE_loss(dice, {}, ignore_label=scheme.ignore_label, dice_class=MemoryEfficientSoftDiceLoss)
    )
    actual = build_plain_loss(scheme, batch_dice=batch_dice)([logits], [target, make_distances(scheme)])
    torch.testing.assert_close(actual, reference(logits, target) + 1)


def test_class_weights_are_those_of_torchs_weighted_cross_entropy():
    scheme, logits, _, _ = make_example(False, False)
    target = torch.multinomial(torch.tensor([0.9, 0.09, 0.01]), 1920, True).view(2, 1, *PATCH)
    weighted, plain = (
        build_plain_loss(scheme, class_weight_power=power)([logits], [target, make_distances(scheme)])
        for power in (0.5, 0)
    )
    expected = F.cross_entropy(logits, target[:, 0], target.flatten().bincount() ** -0.5)
    torch.testing.assert_close(weighted - plain, expected - F.cross_entropy(logits, target[:, 0]))


def test_the_boundary_term_grows_with_the_distance_of_a_mistake():
    labels = torch.zeros(1, 1, 24, 24, dtype=torch.int64)
    labels[..., 2:8, 2:8] = 1
    targets = LossTargets(LabelScheme(2), (1, 1))(labels)

    def compute_loss(mistake):
        logits = 30 * F.one_hot(targets[0][:, 0]).movedim(-1, 1).float()
        logits[0, :, 4, mistake] = torch.tensor([0.0, 30.0])
        return PromptMambaLoss(LabelScheme(2), (4, 4), False, [])([logits], targets)

    assert compute_loss(13) - compute_loss(9) == pytest.approx(0.5 * (6 - 2) / MAX_DISTANCE / 24**2, rel=1e-2)


def test_auxiliary_targets_mark_mixed_tokens_and_the_organ_fraction():
    labels = torch.zeros(1, 1, 4, 12, dtype=torch.int16)
    labels[..., 2:] = 1
    labels[..., 11] = 2
    loss = PromptMambaLoss(LabelScheme(3), (4, 4), True, [1, 2])
    boundary, organ = loss.make_auxiliary_targets(loss.decode(labels)[0])
    assert (boundary.flatten().tolist(), organ.flatten().tolist()) == ([1, 0, 1], [0.5, 1, 1])


@pytest.mark.parametrize("regions", [False, True])
def test_equation_7_is_dice_plus_monais_focal_loss_on_every_output(regions):
    scheme, logits, target, _ = make_example(regions, False)
    one_hot = target.float() if regions else F.one_hot(target[:, 0].long()).movedim(-1, 1).float()
    dice = MemoryEfficientSoftDiceLoss(
        torch.sigmoid if regions else lambda x: x.softmax(1), do_bg=regions, smooth=1e-5, ddp=False
    )
    outputs = [logits * scale for scale in (1, 2, -1, 0.5)]
    classes = 1 if regions else 3  # MONAI averages over the classes of a softmax too
    expected = sum(
        1 + dice(each, one_hot) + classes * import_monai().losses.FocalLoss(use_softmax=not regions)(each, one_hot)
        for each in outputs
    )
    torch.testing.assert_close(CenterMambaLoss(scheme)(outputs, [target]), expected)


@pytest.mark.parametrize("regions", [False, True])
@pytest.mark.parametrize("build_loss", [functools.partial(build_plain_loss, num_axes=2), CenterMambaLoss])
def test_the_lesion_term_equals_a_loop_over_windows(build_loss, regions):
    scheme, logits = LabelScheme(3, regions), torch.randn(2, 3, 20, 37)
    target = torch.rand(2, 3, 20, 37) < 0.1 if regions else torch.randint(3, (2, 1, 20, 37))
    truth = (target if regions else torch.cat([target == 1, target == 2], 1)).float()
    probabilities = logits.sigmoid() if regions else logits.softmax(1)[:, 1:]
    errors = F.binary_cross_entropy(probabilities, truth, 1 + 2 * truth, reduction="none")
    total, window_count = 0, 0
    for sample, row, column in itertools.product(range(2), (0, 16), (0, 16, 32)):
        window = sample, slice(None), slice(row, row + 16), slice(column, column + 16)
        volume = (truth + probabilities)[window].sum((1, 2))
        total, window_count = total + errors[window].sum((1, 2)) / (volume + 16), window_count + volume / (volume + 16)
    plain, weighted = (
        build_loss(scheme, lesion_weight=weight)([logits], [target, torch.zeros_like(truth)]) for weight in (0, 2)
    )
    torch.testing.assert_close(weighted - plain, 2 * (total / window_count).mean())


def test_the_lesion_term_gives_a_small_lesion_ten_times_its_fraction_of_the_gradient():
    target = torch.zeros(1, 1, 16, 16, 32, dtype=torch.int16)
    target[..., 2:12, 2:12, 2:12] = target[..., 4:7, 4:7, 20:23] = 1  # 1,000 and 27 voxels

    def measure_gradient_ratio(lesion_weight):
        logits = torch.cat([torch.zeros(target.shape), 8.0 * target - 8], 1).requires_grad_()
        CenterMambaLoss(LabelScheme(2), lesion_weight=lesion_weight)([logits], [target]).backward()
        large, small = (logits.grad[:, 1:] * target).chunk(2, -1)
        return small.sum() / large.sum()

    assert measure_gradient_ratio(0.5) > 10 * measure_gradient_ratio(0)


def build_both_losses(scheme, logits):
    auxiliary = [torch.randn(2, 1, 2, 3, 3, dtype=logits.dtype, requires_grad=True) for _ in range(2)]
    return [
        (PromptMambaLoss(scheme, (4, 4, 4), True, [1, 2], lesion_weight=0.5), [logits, *auxiliary]),
        (CenterMambaLoss(scheme, lesion_weight=0.5), [logits] * 4),
    ]


@pytest.mark.parametrize("regions", [False, True])
def test_ignored_voxels_get_no_gradient_from_any_term(regions):
    scheme, logits, target, _ = make_example(regions, True)
    for loss, outputs in build_both_losses(scheme, logits):
        for gradient in torch.autograd.grad(loss(outputs, [target, make_distances(scheme)]), outputs):
            ignored, rest = gradient.chunk(2, 2)
            assert not ignored.any() and rest.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("label", [0, 2, 3], ids=["background", "full", "all ignored"])
def test_extreme_logits_on_uniform_patches(dtype, label):
    scheme, logits, target, _ = make_example(False, True)
    targets = [torch.full_like(target, label), make_distances(scheme).half()]
    for loss, outputs in build_both_losses(scheme, (1e4 * logits).to(dtype)):
        with torch.autocast("cpu", dtype):
            value = loss(outputs, targets)
        torch.testing.assert_close(value, loss([output.float() for output in outputs], targets))
        assert value.isfinite() and all(
            each.isfinite().all() for each in torch.autograd.grad(value, outputs, retain_graph=True)
        )
