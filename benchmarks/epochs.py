"""Whole epochs of nnUNetv2_train on a preprocessed dataset: python -m benchmarks.epochs 3 [--cores 12 4]

An epoch is the wall time between two "Epoch" lines of the log, so it includes validation and checkpoints. Each trainer
is timed on its own, after its first epoch. Needs Linux.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
from nnunetv2.paths import nnUNet_preprocessed
from nnunetv2.utilities.dataset_name_id_conversion import maybe_convert_to_dataset_name

from benchmarks.timing import print_header, print_row
from nnunetv2_mamba.experiments.installation import TRAINERS, find_nnunet_command
from nnunetv2_mamba.utils.devices import describe_device

PEER = "nnUNetTrainer"


class TrainingProcess:
    """nnUNetv2_train and its workers. `trainer` is a name, optionally followed by ":SETTING=JSON" items."""

    def __init__(self, trainer: str, arguments: argparse.Namespace, results_directory: Path) -> None:
        self.trainer, self.arguments, self.results_directory = trainer, arguments, results_directory
        self.output_lines: list[str] = []
        self.startup_seconds = 0.0
        self.process: Any = None

    def start(self) -> None:
        """Run the first epoch, which compiles, and then pause."""
        arguments, (name, *items) = self.arguments, self.trainer.split(":")
        directory = Path(nnUNet_preprocessed, maybe_convert_to_dataset_name(arguments.dataset))
        plans = json.loads((directory / f"{arguments.plans}.json").read_bytes())
        settings = {key: json.loads(value) for key, value in (item.split("=") for item in items)}
        plans["configurations"][arguments.configuration].setdefault("mamba", {}).update(settings)
        with tempfile.NamedTemporaryFile("w", dir=directory, prefix="benchmark", suffix=".json") as file:
            json.dump(plans, file)
            file.flush()
            command = [str(find_nnunet_command("nnUNetv2_train")), arguments.dataset, arguments.configuration, "0"]
            command += ["-tr", name, "-p", Path(file.name).stem, "-device", arguments.device.type]
            environment = {"nnUNet_results": str(self.results_directory), "PYTHONUNBUFFERED": "1"}
            start = time.perf_counter()
            self.process = subprocess.Popen(
                command, env=os.environ | environment, text=True, start_new_session=True,
                stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            )  # fmt: skip
            self.wait_for_next_epoch()
        self.startup_seconds = self.wait_for_next_epoch() - start
        os.killpg(self.process.pid, signal.SIGSTOP)

    def wait_for_next_epoch(self) -> float:
        for line in self.process.stdout:
            self.output_lines.append(line)
            if re.search(r": Epoch \d+$", line.rstrip()):
                return time.perf_counter()
        raise ChildProcessError(f"{self.trainer} exited:\n{''.join(self.output_lines[-40:])}")

    def measure_epoch_seconds(self, num_cores: int, num_epochs: int) -> float:
        """Resume on `num_cores` cores, and return the median duration of the next epochs."""
        parent, cores = psutil.Process(self.process.pid), sorted(os.sched_getaffinity(0))[:num_cores]
        for process in (parent, *parent.children(recursive=True)):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, cores)
        os.killpg(self.process.pid, signal.SIGCONT)
        times = [time.perf_counter(), *(self.wait_for_next_epoch() for _ in range(num_epochs))]
        os.killpg(self.process.pid, signal.SIGSTOP)
        return statistics.median(end - start for start, end in itertools.pairwise(times))

    def kill(self) -> None:
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
            self.process = None


def get_free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info()[0] if device.type == "cuda" else psutil.virtual_memory().available


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--plans", default="nnUNetPlans")
    parser.add_argument("--configuration", default="3d_fullres")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--trainers", nargs="+", default=[PEER, *TRAINERS], metavar="NAME[:SETTING=JSON]")
    parser.add_argument("--cores", type=int, nargs="+", default=[12, 4], help=f"{PEER} is timed with the first only")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--parallel-start", action="store_true", help="compile all at once; needs memory for all")
    return parser


def report_epochs(runs: list[TrainingProcess], arguments: argparse.Namespace) -> None:
    """Time each run, starting it if need be, and then kill it. Speeds are relative to the first run."""
    print_header("Trainer", "Cores", "Epoch (s)", "Speed", "Process memory (GB)", "Start and first epoch (s)")
    baseline_seconds = None
    for run in runs:
        if run.process is None:
            run.start()
        core_counts = arguments.cores[:1] if run.trainer == PEER else arguments.cores
        durations = {count: run.measure_epoch_seconds(count, arguments.epochs) for count in core_counts}
        free_bytes = get_free_bytes(arguments.device)
        run.kill()
        time.sleep(1)  # the driver frees a process's memory after it exits
        gigabytes = (get_free_bytes(arguments.device) - free_bytes) / 1e9
        for count, seconds in durations.items():
            baseline_seconds = baseline_seconds or seconds
            speed = f"{baseline_seconds / seconds:.1f}x"
            print_row(run.trainer, count, f"{seconds:.2f}", speed, f"{gigabytes:.1f}", f"{run.startup_seconds:.0f}")


def main(argv: list[str] | None = None) -> None:
    arguments = build_parser().parse_args(argv)
    print(describe_device(arguments.device))
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        runs = [TrainingProcess(name, arguments, Path(directory, str(i))) for i, name in enumerate(arguments.trainers)]
        for run in runs:
            stack.callback(run.kill)
        if arguments.parallel_start:
            with ThreadPoolExecutor(len(runs)) as executor:
                list(executor.map(TrainingProcess.start, runs))
        report_epochs(runs, arguments)


if __name__ == "__main__":
    main()
