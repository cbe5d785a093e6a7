import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nnunetv2_mamba.experiments.study import budget
from nnunetv2_mamba.experiments.study.complexity import measure_complexity
from nnunetv2_mamba.experiments.study.records import RunRecord, Terms, find_final_checkpoint, read_record


def train(trainer, seed=0, fail_at_step=None, **terms):
    """Returns the final record and each step's learning rate."""
    train_step, learning_rates = trainer.train_step, []

    def record_step(batch):
        if len(learning_rates) == fail_at_step:
            raise KeyboardInterrupt
        train_step(batch)
        learning_rates.append(trainer.optimizer.param_groups[0]["lr"])

    trainer.train_step = record_step
    record = RunRecord(terms=Terms(mirroring=True, on="test", **terms))
    return budget.train_within_budget(trainer, record, seed, lambda: None), learning_rates


@pytest.fixture
def minute_clock(monkeypatch):
    monkeypatch.setattr(budget, "monotonic", itertools.count(0, 60).__next__)


@pytest.mark.parametrize(
    ("name", "halfway"), [("nnUNetTrainer", 0.01 * 0.5**0.9), ("PromptMambaTrainer", (1e-3 + 1e-6) / 2)]
)
@pytest.mark.parametrize(("terms", "step_count"), [({"minutes": 4}, 5), ({"steps": 4}, 4)], ids=["minutes", "steps"])
def test_a_budget_covers_the_whole_schedule(workspace, minute_clock, name, halfway, terms, step_count):
    record, learning_rates = train(workspace.create_trainer(name, warmup_fraction=0), **terms)
    assert record.steps == len(learning_rates) == step_count and record.seconds == 60 * (step_count - 1)
    assert learning_rates[-2] == pytest.approx(halfway) and learning_rates == sorted(learning_rates, reverse=True)


@pytest.mark.parametrize("name", ["nnUNetTrainer", "PromptMambaTrainer"])
def test_an_interrupted_run_continues_its_schedule(workspace, minute_clock, monkeypatch, name):
    monkeypatch.setattr(budget, "CHECKPOINT_INTERVAL_SECONDS", 120)
    trainer = workspace.create_trainer(name, warmup_fraction=0)
    directory = Path(trainer.output_folder)
    with pytest.raises(KeyboardInterrupt):
        train(trainer, fail_at_step=4, steps=6)
    assert read_record(directory).steps == 3 and find_final_checkpoint(directory) is None
    (directory / "checkpoint_step_5.pth").write_bytes(b"truncated by a kill")

    record, learning_rates = train(workspace.create_trainer(name, warmup_fraction=0), steps=6)
    assert (record.steps, record.seconds) == (6, 240) and find_final_checkpoint(directory)
    assert learning_rates == train(workspace.create_trainer(name, fold=1, warmup_fraction=0), steps=6)[1][3:]


@pytest.mark.full
def test_the_seed_determines_the_weights_whatever_the_plans_say(workspace, monkeypatch, tmp_path):
    weights = []
    for index, seed in enumerate([1, 1, 2]):
        monkeypatch.setenv("nnUNet_results", str(tmp_path / str(index)))
        trainer = workspace.create_trainer("UNetControlTrainer", seed=7)
        train(trainer, seed, steps=2)
        weights.append(torch.nn.utils.parameters_to_vector(trainer.network.parameters()))
    assert torch.equal(weights[0], weights[1]) and not torch.allclose(weights[0], weights[2])


def test_the_clock_counts_device_time_and_omits_compilation(monkeypatch):
    """A simulated GPU, on which queueing a step takes no host time."""
    gpu = SimpleNamespace(now=0.0, busy_until=0.0)

    def wait_until(time):
        gpu.now = max(gpu.now, time)

    def record_event():
        return SimpleNamespace(synchronize=lambda time=gpu.busy_until: wait_until(time))

    monkeypatch.setattr(budget, "monotonic", lambda: gpu.now)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: wait_until(gpu.busy_until))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(record_event=record_event))
    clock = budget.StepClock(torch.device("cuda"), 0)
    for seconds in [300, 20] + [1] * (budget.NUM_UNTIMED_GPU_STEPS - 2 + 10):
        gpu.busy_until = max(gpu.now, gpu.busy_until) + seconds
        clock.record_step()
    assert clock.seconds == 9 and gpu.busy_until == gpu.now + 1
    clock.wait_for_device()
    assert clock.seconds == 10


def test_flops_of_the_unet_equal_those_of_its_convolutions(workspace):
    trainer, flops = workspace.create_trainer("nnUNetTrainer"), []
    trainer.initialize()
    parameter_count, actual = measure_complexity(trainer)

    def count_flops(module, inputs, output):
        positions = (inputs[0] if module.transposed else output)[0, 0].numel()
        flops.append(2 * module.weight.numel() * positions)

    for module in trainer.network.modules():
        if isinstance(module, torch.nn.Conv3d | torch.nn.ConvTranspose3d):
            module.register_forward_hook(count_flops)
    trainer.set_deep_supervision_enabled(False)
    trainer.network(torch.zeros(1, 1, *trainer.configuration_manager.patch_size))
    assert actual == sum(flops) and parameter_count == sum(each.numel() for each in trainer.network.parameters())


@pytest.mark.parametrize(
    "names",
    [("PromptMambaTrainer_noMamba", "PromptMambaTrainer"), ("CenterMambaSAMTrainer_base", "CenterMambaSAMTrainer")],
)
def test_a_component_adds_parameters_and_flops(workspace, names):
    trainers = [workspace.create_trainer(name) for name in names]
    for trainer in trainers:
        trainer.initialize()
    smaller, larger = map(measure_complexity, trainers)
    assert smaller[0] < larger[0] and 0 < smaller[1] < larger[1]
