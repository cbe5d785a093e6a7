import copy

import pytest
import torch
from torch import nn

from nnunetv2_mamba.optim import muon
from nnunetv2_mamba.optim.muon import AdamWithMuon, orthogonalize
from tests.tiny import DEVICE

ADAMW = {"lr": 1e-3, "weight_decay": 0.01, "decoupled_weight_decay": True}
NARROW = ["convolution.weight", "tall.weight", "twin.weight"]


@pytest.fixture
def network():
    return nn.ModuleDict(
        {
            "convolution": nn.Conv3d(4, 16, 3),
            "tall": nn.Linear(12, 200),
            "twin": nn.Linear(12, 200),
            "wide": nn.Linear(130, 130),
            "thin": nn.Linear(64, 2),
            "decoder": nn.ModuleDict({"seg_layers": nn.ModuleList([nn.Linear(16, 16)])}),
        }
    ).to(DEVICE)


def run_steps(network, optimizers, steps):
    for step in steps:
        torch.manual_seed(step)
        for weight in network.parameters():
            weight.grad = torch.randn_like(weight)
        for optimizer in optimizers:
            optimizer.step()
    return network.state_dict()


def build_stock_adamw(network):
    groups = [[weight for weight in network.parameters() if (weight.ndim > 1) == decays] for decays in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], fused=True)


@pytest.mark.parametrize("shape", [(3, 8, 27), (2, 12, 200), (1, 64, 1728)])
@pytest.mark.parametrize("scale", [1e-8, 1e4])
def test_singular_vectors_stay_and_singular_values_come_near_one(shape, scale):
    matrices = scale * torch.randn(shape, device=DEVICE)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalize(matrices) @ right.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-3, rtol=0)
    assert values.min() > 0.65 and values.max() < 1.25
    assert not orthogonalize(0 * matrices).any()


def test_narrow_matrices_follow_torchs_muon_and_the_rest_its_adamw(network):
    start, reference = copy.deepcopy(network.state_dict()), copy.deepcopy(network)
    reference.convolution.weight.data = reference.convolution.weight.data.flatten(1)
    narrow = [reference.get_parameter(name) for name in NARROW]
    adamw = build_stock_adamw(reference)
    adamw.param_groups[0]["params"] = [each for each in adamw.param_groups[0]["params"] if each not in set(narrow)]
    stock = torch.optim.Muon(narrow, 8e-3, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    expected = run_steps(reference, [stock, adamw], range(4))
    for name, weight in run_steps(network, [AdamWithMuon(network, **ADAMW)], range(4)).items():
        error = (weight.flatten() - expected[name].flatten()).norm() / (weight - start[name]).norm()
        assert error < (0.04 if name in NARROW else 1e-5), name  # torch's runs in bfloat16


@pytest.mark.parametrize("build", [build_stock_adamw, AdamWithMuon])
def test_a_resumed_run_continues_with_its_saved_optimizer(network, build):
    optimizer = build(network)
    run_steps(network, [optimizer], range(2))
    resumed = copy.deepcopy(network)
    actual = AdamWithMuon(resumed, muon_factor=3, **ADAMW)
    actual.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(
        run_steps(resumed, [actual], [2, 3]), run_steps(network, [optimizer], [2, 3]), atol=1e-7, rtol=0
    )


def test_muons_learning_rate_falls_with_the_cube_root_of_the_steps(network, monkeypatch):
    monkeypatch.setattr(muon, "DECAY_START_STEP", 2)
    optimizer, sizes = AdamWithMuon(network, muon_weight_decay=0), []
    for _ in range(16):
        before = network.tall.weight.detach().clone()
        sizes.append((run_steps(network, [optimizer], [0])["tall.weight"] - before).norm().item())
    assert [sizes[1], sizes[15]] == pytest.approx([sizes[0], sizes[0] / 2], rel=1e-3 if DEVICE == "cpu" else 1e-2)


def test_padded_batches_equal_separate_matrices():
    matrices = [torch.randn(shape, device=DEVICE) for shape in [(9, 27), (200, 12), (64, 64), (70, 300), (12, 200)]]
    orthogonalizer = muon.BatchedOrthogonalizer([tuple(matrix.shape) for matrix in matrices], torch.device(DEVICE))
    orthogonalizer.dtype = torch.float32
    expected = [0.2 * max(each.shape) ** 0.5 * orthogonalize(each[None]).flatten() for each in matrices]
    actual = orthogonalizer(torch.cat([matrix.flatten() for matrix in matrices]))
    torch.testing.assert_close(actual, torch.cat(expected), atol=1e-3, rtol=0)


def test_muon_max_width_selects_the_matrices(network):
    optimizer = AdamWithMuon(network, muon_max_width=130)
    run_steps(network, [optimizer], [0])
    names = [name for name, weight in network.named_parameters() if "momentum" in optimizer.state[weight]]
    assert names == [*NARROW, "wide.weight"]


def test_a_grad_scaler_skips_a_non_finite_step(network):
    optimizer, scaler = AdamWithMuon(network, **ADAMW), torch.amp.GradScaler(DEVICE)
    before = copy.deepcopy(network.state_dict())
    scaler.scale(sum(weight.sum() for weight in network.parameters())).backward()
    network.tall.weight.grad[0, 0] = torch.inf
    scaler.step(optimizer)
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert not optimizer.state
