"""Runs a trainer's whole learning-rate schedule within a budget, with checkpoints to resume from."""

import sys
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from tqdm import tqdm

from nnunetv2_mamba.experiments.study.complexity import measure_complexity
from nnunetv2_mamba.experiments.study.design import Budget
from nnunetv2_mamba.experiments.study.records import (
    STEP_CHECKPOINT_PREFIX,
    RunRecord,
    find_checkpoint,
    read_record,
    write_record,
)
from nnunetv2_mamba.training.accelerated_trainer import AcceleratedTrainer
from nnunetv2_mamba.training.base_trainer import CHECKPOINT_INTERVAL_SECONDS
from nnunetv2_mamba.training.nnunet_version import CHECKPOINT_EXTENSION
from nnunetv2_mamba.utils.seeding import seed_generators

NUM_UNTIMED_GPU_STEPS = 5  # they compile, tune cuDNN and capture the CUDA graph; a CPU needs one


class StepClock:
    """Measures the time of the steps that the device has run, without those that compile.

    Args:
        device: The training device.
        seconds: The time that the run has used before.
    """

    def __init__(self, device: torch.device, seconds: float) -> None:
        self.seconds, self._is_gpu = seconds, device.type == "cuda"
        self._untimed_step_count = NUM_UNTIMED_GPU_STEPS if self._is_gpu else 1
        self._last_time = monotonic()
        self._previous_step: Any = None

    def record_step(self) -> None:
        """Account for a step that has just been queued."""
        if self._untimed_step_count:
            self._untimed_step_count -= 1
            return self.skip_elapsed_time()
        if self._is_gpu:  # waiting for the previous step bounds the queue, and leaves the GPU this one to run
            if self._previous_step is not None:
                self._previous_step.synchronize()
            self._previous_step = torch.cuda.current_stream().record_event()
        self._add_elapsed_time()

    def wait_for_device(self) -> None:
        """Count the time until the queued steps have run."""
        if self._previous_step is not None:
            self._previous_step.synchronize()
            self._add_elapsed_time()

    def skip_elapsed_time(self) -> None:
        """Leave out the time since the last call of any method."""
        if self._is_gpu:
            torch.cuda.synchronize()
        self._last_time = monotonic()

    def _add_elapsed_time(self) -> None:
        now = monotonic()
        self.seconds, self._last_time = self.seconds + now - self._last_time, now


def train_within_budget(trainer: Any, record: RunRecord, seed: int, check_terms: Callable[[], object]) -> RunRecord:
    """Train a fold, from its latest step checkpoint if it has one, and write checkpoint_final.

    Args:
        trainer: Any nnU-Net trainer, not yet initialised.
        record: The record of a run that has not started. Its terms give the budget.
        seed: The seed of the initial weights and of the main process's sampling.
        check_terms: Raises if the run must stop. It is called first and before every checkpoint, because runs that
            start together cannot see each other's terms yet.

    Returns:
        The final record, which is also in the fold's directory.
    """
    check_terms()
    budget, directory = Budget(record.terms.minutes, record.terms.steps), Path(trainer.output_folder)
    record = _start_training(trainer, record, seed)
    trainer.network.train()
    trainer.num_iterations_per_epoch = sys.maxsize  # so that counted steps do not also advance the schedule
    clock = StepClock(trainer.device, record.seconds or 0)
    bar_format = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    progress = budget.compute_progress(record.steps, clock.seconds)
    with tqdm(total=1, initial=min(progress, 1), bar_format=bar_format, leave=False, disable=None) as bar:
        while progress < 1:
            trainer.current_epoch = progress * trainer.num_epochs
            trainer.lr_scheduler.step(trainer.current_epoch)
            trainer.train_step(next(trainer.dataloader_train))
            clock.record_step()
            record.steps += 1
            progress = budget.compute_progress(record.steps, clock.seconds)
            bar.set_postfix(steps=record.steps, refresh=False)
            bar.update(min(progress, 1) - bar.n)
            if progress >= 1 or clock.seconds - (record.seconds or 0) >= CHECKPOINT_INTERVAL_SECONDS:
                clock.wait_for_device()
                record.seconds = clock.seconds
                check_terms()
                _save_progress(trainer, record)
                trainer.print_to_log_file(f"{min(progress, 1):.0%} of the budget: {record.steps} steps")
                clock.skip_elapsed_time()
    trainer.current_epoch = trainer.num_epochs
    trainer.on_train_end()
    _remove_step_checkpoints(directory)
    return record


def _start_training(trainer: Any, record: RunRecord, seed: int) -> RunRecord:
    directory = Path(trainer.output_folder)
    saved = read_record(directory)
    checkpoint = find_checkpoint(directory, f"{STEP_CHECKPOINT_PREFIX}{saved.steps}") if saved else None
    _remove_step_checkpoints(directory, checkpoint)
    record = saved if saved and checkpoint else record
    if isinstance(trainer, AcceleratedTrainer):  # a seed in the plans would make the study's seeds equal
        trainer.settings = trainer.settings.model_copy(update={"seed": None})
    seed_generators(seed, trainer.fold, record.steps)
    if checkpoint:
        trainer.load_checkpoint(str(checkpoint))
        trainer.print_to_log_file(f"Resuming after step {record.steps}")
    else:
        trainer.initialize()
        record.parameters, record.flops = measure_complexity(trainer)
        write_record(record, directory)
    trainer.on_train_start()
    return record


def _save_progress(trainer: Any, record: RunRecord) -> None:
    """The record names its checkpoint by step, so a kill between the two writes leaves the earlier pair valid."""
    if isinstance(trainer, AcceleratedTrainer):
        trainer.check_recent_steps()
    path = Path(trainer.output_folder, f"{STEP_CHECKPOINT_PREFIX}{record.steps}{CHECKPOINT_EXTENSION}")
    trainer.current_epoch = int(trainer.current_epoch)
    trainer.save_checkpoint(str(path))
    write_record(record, path.parent)
    _remove_step_checkpoints(path.parent, path)


def _remove_step_checkpoints(directory: Path, kept_path: Path | None = None) -> None:
    for path in set(directory.glob(f"{STEP_CHECKPOINT_PREFIX}*")) - {kept_path}:
        path.unlink()
