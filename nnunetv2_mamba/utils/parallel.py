"""A process pool for per-case work."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any

import joblib
from tqdm import tqdm

from nnunetv2_mamba.utils.errors import InputError

MAX_DEFAULT_WORKERS = 8  # each keeps a scan in memory
_PARENT_POLL_SECONDS = 0.1


def map_cases[Result](
    function: Callable[..., Result], jobs: Sequence[tuple[Any, ...]], num_workers: int | None, title: str
) -> list[Result]:
    """Call `function(*job)` for each job in worker processes. Not threads: ITK's readers can crash in them.

    Args:
        function: A picklable function. Its first exception is raised here.
        jobs: The arguments of each call.
        num_workers: The number of processes, or None for one per core, up to `MAX_DEFAULT_WORKERS`.
        title: The label of the progress bar, which appears only on a terminal.

    Returns:
        The results, in the order of `jobs`.
    """
    if num_workers is not None and num_workers < 1:
        raise InputError(f"the number of workers must be 1 or more, not {num_workers}")
    num_workers = num_workers or min(MAX_DEFAULT_WORKERS, joblib.cpu_count())
    with joblib.parallel_config("loky", initializer=_exit_with_parent, initargs=(os.getpid(),)):
        pool = joblib.Parallel(num_workers if len(jobs) > 1 else 1, return_as="generator")
    results = pool(joblib.delayed(_run_in_directory)(os.getcwd(), function, job) for job in jobs)
    try:
        return list(tqdm(results, title, len(jobs), leave=False, unit="case", disable=None))
    except BrokenExecutor:
        raise ChildProcessError("a worker was killed, most likely for lack of memory; try -np 1") from None


def _exit_with_parent(parent_pid: int) -> None:
    """Without this, the workers of a killed command finish their queued jobs and then idle for minutes."""

    def wait_for_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    if os.name == "posix":  # Windows does not reparent an orphan
        threading.Thread(target=wait_for_parent, daemon=True).start()


def _run_in_directory[Result](directory: str, function: Callable[..., Result], job: tuple[Any, ...]) -> Result:
    os.chdir(directory)  # joblib reuses its processes between calls, with their first working directory
    return function(*job)
