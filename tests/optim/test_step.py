import copy

import pytest
import torch
from torch import nn

from nnunetv2_mamba.data.targets import LossTargets
from nnunetv2_mamba.layers.forms import force_gpu_forms
from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.losses.segmentation import CenterMambaLoss, PromptMambaLoss
from nnunetv2_mamba.optim import step as step_module
from nnunetv2_mamba.optim.muon import AdamWithMuon
from nnunetv2_mamba.optim.step import TrainingStep
from nnunetv2_mamba.utils.cuda_graphs import CudaGraphRunner
from nnunetv2_mamba.utils.devices import forbid_synchronization
from tests.cuda_emulation import emulate_cuda_graphs
from tests.tiny import DEVICE, build_centermamba, build_prompt_mamba


class ScaledError(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.scale = scale

    def forward(self, output, target):
        return self.scale * (output.float() - target).square().mean()


@pytest.fixture
def network():
    return nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 2)).to(DEVICE)


def build_loss(build_network):
    scheme = LabelScheme(3)
    return (
        PromptMambaLoss(scheme, (4, 4, 4), True, [1, 2])
        if build_network is build_prompt_mamba
        else CenterMambaLoss(scheme)
    )


def run_step(step, network, loss, value=1.0):
    """A batch that depends only on `value`."""
    inputs = torch.linspace(-value, value, 40 * 16).view(40, 16).sin().to(DEVICE)
    return step(network, loss, inputs, lambda target: target, inputs[:, :2].cos())


@pytest.mark.parametrize("loss_factor", [1, 1000], ids=["unclipped", "clipped"])
def test_a_step_equals_torchs_clipping_and_adam(network, loss_factor):
    reference, loss = copy.deepcopy(network), ScaledError(loss_factor)
    step = TrainingStep(AdamWithMuon(network, 0, eps=1.0), dtype=torch.float32)  # this eps exposes the gradient's scale
    optimizer = torch.optim.Adam(reference.parameters(), eps=1.0)

    def run_reference_step(network, loss, inputs, _, target):
        optimizer.zero_grad()
        (value := loss(network(inputs), target)).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 12)
        optimizer.step()
        return value.detach()

    for index in range(1, 6):
        for group in step.optimizer.param_groups + optimizer.param_groups:
            group["lr"] = 0.1 / index
        expected = run_step(run_reference_step, reference, loss, index)
        torch.testing.assert_close(run_step(step, network, loss, index)[0], expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("num_finite_steps", [0, 3])
def test_a_non_finite_step_changes_nothing(network, num_finite_steps):
    reference, loss = copy.deepcopy(network), ScaledError()
    step, reference_step = (TrainingStep(AdamWithMuon(each), dtype=torch.float32) for each in (network, reference))
    for index in range(5):
        if index == num_finite_steps:
            assert run_step(step, network, loss, torch.nan)[1] == 1
        assert run_step(step, network, loss)[1] == run_step(reference_step, reference, loss)[1] == 0
    torch.testing.assert_close(network.state_dict(), reference.state_dict(), atol=0, rtol=0)


def test_only_persistent_non_finite_steps_count_as_divergence(network, monkeypatch):
    monkeypatch.setattr(step_module, "LOSS_SCALE_GROWTH_INTERVAL", 2)
    step, loss = TrainingStep(AdamWithMuon(network), dtype=torch.float32), ScaledError()
    for value in [torch.nan, 1, 1] * 20 + [torch.nan] * 16:
        run_step(step, network, loss, value)
    assert not step.has_diverged()
    run_step(step, network, loss, torch.nan)
    assert step.has_diverged()


def test_float16_scales_the_loss_until_its_gradients_are_finite(network):
    step, loss = TrainingStep(AdamWithMuon(network, lr=0.01), dtype=torch.float16), ScaledError(1000)
    losses, was_skipped = zip(*(run_step(step, network, loss) for _ in range(40)), strict=True)
    assert was_skipped[0] and not was_skipped[-1] and losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize("build", [build_prompt_mamba, build_centermamba])
def test_the_step_never_synchronizes_with_the_host(build, monkeypatch):
    device = "cuda" if DEVICE == "cuda" else "meta"  # meta tensors have no values that the host could read
    network, loss = build(deep_supervision=True).to(device), build_loss(build)
    step, image = TrainingStep(AdamWithMuon(network), False), torch.randn(2, 1, 8, 32, 32, device=device)
    arguments = (network, loss, image, LossTargets(loss.scheme, (1, 1, 1)), (image > 0).short())
    if device == "cuda":
        step(*arguments)  # kernels are verified on first use
    else:  # with a learning rate on the device, this one kernel has no meta implementation
        monkeypatch.setattr(torch, "_fused_adam_", lambda *arguments, **options: None)
    with force_gpu_forms(), forbid_synchronization():
        outputs = step(*arguments)
    assert [output.device.type for output in outputs] == [device] * 2
    assert len(step.optimizer.state) == sum(parameter.requires_grad for parameter in network.parameters())


@pytest.fixture
def build_step(monkeypatch):
    """Builds a step with a CUDA graph, which is emulated if there is no GPU."""
    if DEVICE == "cpu":
        emulate_cuda_graphs(monkeypatch)

    def build(optimizer):
        step = TrainingStep(optimizer)
        step.graph_runner = step.graph_runner or CudaGraphRunner(step._get_state)
        return step

    return build


def test_the_graph_follows_changes_to_the_loss_and_the_optimizer(network, build_step):
    results = []
    for use_cuda_graph in (True, False):
        trained, loss = copy.deepcopy(network), ScaledError()
        optimizer, losses = AdamWithMuon(trained), []
        step = build_step(optimizer) if use_cuda_graph else TrainingStep(optimizer, use_cuda_graph=False)
        for index in range(16):
            loss.scale, trained[0].bias.requires_grad = 1 + (index >= 4), index < 8
            optimizer.param_groups[0]["lr"] = 0.01 / (1 + index)
            if index == 12:
                step.optimizer.load_state_dict(copy.deepcopy(step.optimizer.state_dict()))
            losses.append(run_step(step, trained, loss, torch.nan if index == 6 else index)[0])
        results.append((losses, trained.state_dict(), step.optimizer.state_dict()["state"]))
        assert not use_cuda_graph or step.graph_runner._graph is not None
    torch.testing.assert_close(*results, equal_nan=True)


class SynchronizingError(ScaledError):
    def forward(self, output, target):
        return super().forward(output, target) * target.abs().max().item()


class CountingError(ScaledError):
    """Depends on host state that the cache key does not see."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, output, target):
        self.calls.append(None)
        return super().forward(output, target) * (2 if len(self.calls) == 3 else 1)


@pytest.mark.parametrize(("loss_class", "reason"), [(SynchronizingError, "synchronizing"), (CountingError, "differs")])
def test_a_step_that_a_graph_cannot_hold_runs_eagerly(network, build_step, caplog, loss_class, reason):
    reference, loss, reference_loss = copy.deepcopy(network), loss_class(), loss_class()
    step, reference_step = build_step(AdamWithMuon(network)), TrainingStep(AdamWithMuon(reference), False)
    for index in range(5):
        if index == 2 and loss_class is CountingError:
            reference_loss.calls.append(None)  # for the call that the other step spent on its capture
        run_step(step, network, loss, index + 1)
        run_step(reference_step, reference, reference_loss, index + 1)
    assert "Not using the CUDA graph" in caplog.text and reason in caplog.text
    torch.testing.assert_close(network.state_dict(), reference.state_dict())
    assert torch.randn(3, device=DEVICE).isfinite().all()  # the failed capture left the generator usable


@pytest.mark.parametrize("build", [build_prompt_mamba, build_centermamba])
def test_a_graph_holds_the_whole_step_of_each_network(build, build_step):
    initial_network, images, results = build(deep_supervision=True), torch.randn(4, 2, 1, 4, 32, 32, device=DEVICE), []
    for make_step in (build_step, lambda optimizer: TrainingStep(optimizer, use_cuda_graph=False)):
        network = copy.deepcopy(initial_network)
        step, loss = make_step(AdamWithMuon(network)), build_loss(build)
        with force_gpu_forms():
            losses = [
                step(network, loss, image, lambda labels: [labels] * 2, (image > 0).short())[0] for image in images
            ]
        results.append(torch.stack(losses))
        assert make_step is not build_step or step.graph_runner._graph is not None
    torch.testing.assert_close(*results, rtol=0.02 if DEVICE == "cuda" else 1e-4, atol=0)
