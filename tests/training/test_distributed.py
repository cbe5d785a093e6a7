"""nnU-Net starts DDP on CUDA only, so two gloo processes wrap a CPU trainer as it would."""

import datetime
import os

import pytest
import torch
import torch.distributed as distributed
from nnunetv2.run.run_training import get_trainer_from_args
from torch.nn.parallel import DistributedDataParallel

from nnunetv2_mamba.losses.labels import LabelScheme
from nnunetv2_mamba.losses.segmentation import CenterMambaLoss
from tests.workspace import TRAINERS


def assert_same_on_both_ranks(tensor):
    gathered = [torch.empty_like(tensor) for _ in range(2)]
    distributed.all_gather(gathered, tensor.detach())
    assert torch.equal(*gathered)


def assert_batch_dice_equals_one_process(rank):
    """DDP averages gradients, so each rank's must be twice its part of the single-process gradient."""
    torch.manual_seed(0)
    logits, target = torch.randn(2, 3, 8, 8, requires_grad=True), torch.randint(3, (2, 1, 8, 8))
    (expected,) = torch.autograd.grad(CenterMambaLoss(LabelScheme(3), batch_dice=True)([logits], [target]), logits)
    loss = CenterMambaLoss(LabelScheme(3), batch_dice=True, ddp=True)
    for run in (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")):
        (actual,) = torch.autograd.grad(run([logits[rank, None]], [target[rank, None]]), logits)
        torch.testing.assert_close(actual[rank], 2 * expected[rank])


def run_rank(rank, directory):
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    os.environ["nnUNet_results"] = str(directory / str(rank))
    trainers = [
        get_trainer_from_args("1", "3d_fullres", 0, name, "tiny", False, torch.device("cpu")) for name in TRAINERS
    ]
    for trainer in trainers:
        trainer.on_train_start()
    timeout = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", (directory / "rendezvous").as_uri(), timeout, 2, rank)
    for trainer in trainers:
        trainer.is_ddp, trainer.network = True, DistributedDataParallel(trainer.network)
        trainer.loss = trainer._build_loss()
        start = torch.nn.utils.parameters_to_vector(trainer.network.parameters())
        for _ in range(3):
            batch = next(trainer.dataloader_train)
            if rank == 1:  # an empty patch
                batch["data"].zero_(), batch["target"].zero_()
            trainer.train_step(batch)
        weights = torch.nn.utils.parameters_to_vector(trainer.network.parameters())
        assert weights.isfinite().all() and not torch.equal(weights, start)
        assert_same_on_both_ranks(weights)

        batch["data"] *= torch.nan if rank == 1 else 1
        with pytest.raises(FloatingPointError):
            for _ in range(30):
                trainer.train_step(batch)
        assert torch.equal(torch.nn.utils.parameters_to_vector(trainer.network.parameters()), weights)
    assert_batch_dice_equals_one_process(rank)
    (directory / f"done_{rank}").touch()


@pytest.mark.parametrize("batch_dice", [True, pytest.param(False, marks=pytest.mark.full)])
def test_ranks_stay_equal_and_stop_together(workspace, tmp_path, batch_dice):
    workspace.create_trainer(
        TRAINERS[0], batch_dice=batch_dice
    ).do_split()  # these ranks share no results directory to lock
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    assert len(list(tmp_path.glob("done_*"))) == 2
