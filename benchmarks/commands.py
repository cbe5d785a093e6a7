"""The loader and the whole nnUNetv2_predict command, on a preprocessed dataset: python -m benchmarks.commands 3

The loader's figure is CPU time per training batch, with the loss targets. The weights are untrained, which does not
change the time of a prediction. Further options go to nnUNetv2_predict.
"""

import argparse
import contextlib
import functools
import io
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from nnunetv2.paths import nnUNet_raw
from nnunetv2.run.run_training import get_trainer_from_args

from benchmarks.timing import measure_median_seconds, print_header, print_row
from nnunetv2_mamba.experiments.installation import TRAINERS, find_nnunet_command
from nnunetv2_mamba.io.discovery import find_scans
from nnunetv2_mamba.training.nnunet_version import CHECKPOINT_EXTENSION
from nnunetv2_mamba.utils.devices import describe_device

PEER = "nnUNetTrainer"


def measure_loader_seconds(trainers: dict[str, Any], num_batches: int) -> dict[str, float]:
    """The mean CPU time per batch on one thread, as in nnU-Net's workers. The trainers take turns."""
    seconds, num_threads = dict.fromkeys(trainers, 0.0), torch.get_num_threads()
    torch.set_num_threads(1)
    for index in range(num_batches + 1):
        for name, trainer in trainers.items():
            start = time.process_time()
            batch = next(trainer.dataloader_train)
            if name != PEER:
                trainer.build_loss_targets()(batch["target"])
            seconds[name] += (time.process_time() - start) / num_batches if index else 0  # the first loads kernels
    torch.set_num_threads(num_threads)
    return seconds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("dataset")
    parser.add_argument("--plans", default="nnUNetPlans")
    parser.add_argument("--configuration", default="3d_fullres")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--batches", type=int, default=60)
    parser.add_argument("--repeats", type=int, default=1, help="of nnUNetv2_predict; 0 times the loader only")
    arguments, options = parser.parse_known_args(argv)
    print(describe_device(arguments.device))
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(nnUNet_results=directory, nnUNet_n_proc_DA="0")
        trainers, commands, input_directory = {}, {}, Path(directory, "scans")
        for name in (PEER, *TRAINERS):
            with contextlib.redirect_stdout(io.StringIO()):
                trainers[name] = trainer = get_trainer_from_args(
                    arguments.dataset, arguments.configuration, 0, name, arguments.plans, False, arguments.device
                )
                trainer.on_train_start()
            trainer.save_checkpoint(str(Path(trainer.output_folder, f"checkpoint_final{CHECKPOINT_EXTENSION}")))
            command = [str(find_nnunet_command("nnUNetv2_predict")), "-i", str(input_directory)]
            command += ["-o", str(Path(directory, name)), "-d", arguments.dataset, "-c", arguments.configuration]
            command += ["-p", arguments.plans, "-tr", name, "-f", "0", "-device", arguments.device.type, *options]
            commands[name] = functools.partial(subprocess.run, command, check=True, capture_output=True)

        seconds = measure_loader_seconds(trainers, arguments.batches)
        print_header("Trainer", "Loader per batch (ms)", "Ratio")
        for name, value in seconds.items():
            print_row(name, f"{1000 * value:.0f}", f"{value / seconds[PEER]:.0%}")
        if not arguments.repeats:
            return

        input_directory.mkdir()
        case, files = min(find_scans(Path(nnUNet_raw, trainer.plans_manager.dataset_name, "imagesTr")).items())
        for file in files.values():
            shutil.copyfile(file, input_directory / file.name)
        seconds = measure_median_seconds(commands, arguments.device, arguments.repeats, warm=True)
    print_header("Trainer", f"Predicting {case} (s)", "Speed")
    for name, value in seconds.items():
        print_row(name, f"{value:.1f}", f"{seconds[PEER] / value:.1f}x")


if __name__ == "__main__":
    main()
