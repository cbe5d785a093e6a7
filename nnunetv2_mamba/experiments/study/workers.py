"""Spreads runs over GPUs. Each run gets a new process, so that none inherits memory or compiled code from another."""

import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from nnunetv2_mamba.experiments.study.dataset import PreprocessedDataset
from nnunetv2_mamba.experiments.study.design import Run, Study
from nnunetv2_mamba.experiments.study.inputs import ScanSet
from nnunetv2_mamba.experiments.study.runs import execute_run
from nnunetv2_mamba.utils.errors import InputError


def list_gpus(device: torch.device) -> list[str]:
    """List the CUDA_VISIBLE_DEVICES value of each GPU that "cuda" or "cuda:N" selects."""
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else list(map(str, range(count)))
    if (device.index or 0) >= count:
        raise InputError(f"device={device}, but PyTorch finds {count} CUDA GPU(s). For the CPU, pass --device cpu.")
    return gpus if device.index is None else [gpus[device.index]]


def execute_on_gpus(
    study: Study,
    dataset: PreprocessedDataset,
    runs: Sequence[Run],
    scan_sets: Sequence[ScanSet],
    gpus: Sequence[str],
    log: Callable[[str], None],
) -> None:
    """Complete runs, one at a time on each GPU.

    Args:
        study: The study, with the dataset's full name.
        dataset: Its dataset.
        runs: The runs to complete.
        scan_sets: The scans that each run predicts.
        gpus: The result of `list_gpus`.
        log: Receives a line when a run starts and when it ends.

    Raises:
        ChildProcessError: If a run failed, after the others have ended.
    """
    free_gpus: queue.SimpleQueue[str] = queue.SimpleQueue()
    for gpu in gpus:
        free_gpus.put(gpu)

    def execute_in_subprocess(run: Run) -> int:
        gpu = free_gpus.get()
        try:
            log(f"{study.describe_run(run)}: started on GPU {gpu}")
            command = [sys.executable, "-c", f"from {__name__} import run_worker; run_worker()"]
            environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu}
            with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as worker:
                assert worker.stdin
                pickle.dump((study, dataset, run, scan_sets), worker.stdin)
                worker.stdin.flush()
                exit_status = worker.wait()
            log(f"{study.describe_run(run)}: {f'failed with status {exit_status}' if exit_status else 'finished'}")
            return exit_status
        finally:
            free_gpus.put(gpu)

    with ThreadPoolExecutor(len(gpus)) as pool:
        statuses = list(pool.map(execute_in_subprocess, runs))
    if failed := [study.describe_run(run) for run, status in zip(runs, statuses, strict=True) if status]:
        raise ChildProcessError("\n  ".join(["These runs failed. The same command retries only them:", *failed]))


def run_worker() -> None:
    """Complete the run that the parent writes to standard input, and exit early if the parent is killed."""

    def exit_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the pipe closes
        os._exit(1)

    arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        execute_run(*arguments)
    except InputError as error:
        sys.exit(str(error))
