"""The fold's guards under DDP. nnU-Net starts DDP on CUDA only, so two gloo processes stand in for two nodes."""

import datetime
from pathlib import Path

import pytest
import torch
from nnunetv2.run.run_training import get_trainer_from_args
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from nnunetv2_mamba.training import folds
from nnunetv2_mamba.utils.errors import InputError
from tests.workspace import FINAL_CHECKPOINT, TRAINERS, requires_nnunet_2_9


def run_rank(rank, directory):
    torch.set_num_threads(1)
    trainers = [
        get_trainer_from_args("1", "3d_fullres", fold, TRAINERS[0], "tiny", False, torch.device("cpu"))
        for fold in (0, 0, 7)
    ]
    for trainer in trainers:
        trainer.initialize()
    distributed.init_process_group(
        "gloo", (directory / "rendezvous").as_uri(), datetime.timedelta(seconds=120), 2, rank
    )
    for trainer in trainers:
        trainer.is_ddp, trainer.network = True, DistributedDataParallel(trainer.network)
        trainer.local_rank, trainer.global_rank, trainer.world_size = 0, rank, 2  # one GPU on each of two nodes
    if rank == 1:
        folds.register_new_fold = folds.lock_fold = None  # calling either would fail
    first, repeated, undefined = trainers
    first.run_training()
    distributed.barrier()
    with pytest.raises(InputError, match="already contains checkpoints"):
        repeated.run_training()
    with pytest.raises(InputError, match="fold=7 is not in"):
        undefined.run_training()
    Path(directory, f"finished_{rank}").touch()


@requires_nnunet_2_9
def test_only_global_rank_0_writes_and_all_ranks_raise(isolated_workspace, tmp_path):
    isolated_workspace.write_plans(num_epochs=1)
    (isolated_workspace.get_preprocessed_directory() / "splits_final.json").unlink(missing_ok=True)
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)
    assert len(list(tmp_path.glob("finished_*"))) == 2
    assert (isolated_workspace.get_model_directory(TRAINERS[0]) / "fold_0" / FINAL_CHECKPOINT).is_file()
