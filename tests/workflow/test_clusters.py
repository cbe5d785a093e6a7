"""Stopping on SIGUSR1 and launching with torchrun, which nnU-Net 2.9 added."""

import json
import re
import signal
import subprocess

import pytest
import torch

from nnunetv2_mamba.experiments.installation import find_nnunet_command
from tests.workflow.commands import run_training
from tests.workspace import TRAINERS, requires_nnunet_2_9, run_command

pytestmark = [requires_nnunet_2_9, pytest.mark.full, pytest.mark.parametrize("trainer", TRAINERS)]


def test_sigusr1_saves_a_checkpoint_that_c_resumes(workspace, monkeypatch, trainer):
    workspace.write_plans(num_epochs=1000)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    command = [find_nnunet_command("nnUNetv2_train"), "1", "3d_fullres", "0", "-tr", trainer, "-p", "tiny"]
    with subprocess.Popen([*command, "-device", "cpu"], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Epoch 1" in line for line in process.stdout)
            assert "Another process is training" in run_training(trainer, "--c", expect_failure=True)
            process.send_signal(signal.SIGUSR1)
            output = process.stdout.read()
            assert process.wait(120) == 0 and "termination signal" in output
        finally:
            process.kill()
    next_epoch = max(map(int, re.findall(r"Epoch (\d+)", output)), default=1) + 1
    workspace.write_plans(num_epochs=next_epoch + 1)
    assert re.findall(r"Epoch (\d+)", run_training(trainer, "--c")) == [str(next_epoch)]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="nnU-Net runs DDP on CUDA only")
def test_torchrun_trains_and_validates(workspace, trainer):
    workspace.write_plans()
    launcher = ["--standalone", "--nproc_per_node", min(torch.cuda.device_count(), 2), "--no-python"]
    run_command(
        "torchrun", *launcher, find_nnunet_command("nnUNetv2_train"), 1, "3d_fullres", 0, "-tr", trainer, "-p", "tiny"
    )
    summary = json.loads(
        (workspace.get_model_directory(trainer) / "fold_0" / "validation" / "summary.json").read_text()
    )
    assert len(summary["metric_per_case"]) == 1
