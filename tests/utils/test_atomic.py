import os
import signal
import subprocess
import sys
import time

import pytest

from nnunetv2_mamba.utils.atomic import create_directory_atomically
from nnunetv2_mamba.utils.errors import InputError

# Two workers write into a staging directory until they are stopped.
WRITER_SCRIPT = """
import os, sys, time
from pathlib import Path
from nnunetv2_mamba.utils.atomic import create_directory_atomically
from nnunetv2_mamba.utils.parallel import map_cases

def write(directory):
    (directory / f"{os.getpid()}.pid").touch()
    time.sleep(60)

with create_directory_atomically(Path(sys.argv[1])) as directory:
    map_cases(write, [(directory,)] * 4, 2, "Writing")
"""


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_directory_appears_complete_or_not_at_all(tmp_path):
    destination = tmp_path / "output"
    with pytest.raises(KeyboardInterrupt), create_directory_atomically(destination) as directory:
        (directory / "partial").touch()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())

    with create_directory_atomically(destination) as directory:
        (directory / "result").write_text("first")
    (destination / "notes").touch()
    with pytest.raises(InputError, match="not empty"), create_directory_atomically(destination):
        pass
    with create_directory_atomically(destination, overwrite=True) as directory:
        (directory / "result").write_text("second")
    assert {path.name: path.read_text() for path in destination.iterdir()} == {"notes": "", "result": "second"}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
def test_killed_command_leaves_no_files_or_workers(tmp_path, signal_name):
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path / "output"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: len(list(tmp_path.rglob("*.pid"))) == 2)
        finally:
            process.send_signal(getattr(signal, signal_name))
        process.communicate(timeout=20)  # returns only when every child, which inherits the pipe, has exited
    assert not list(tmp_path.iterdir())


def test_abandoned_staging_directory_is_removed_but_an_active_one_is_not(tmp_path):
    abandoned = tmp_path / ".incomplete-output-1234"  # as after a power failure
    abandoned.mkdir()
    (abandoned / "lock").touch()
    with create_directory_atomically(tmp_path / "output") as active:
        assert not abandoned.exists()
        with pytest.raises(KeyboardInterrupt), create_directory_atomically(tmp_path / "output"):
            raise KeyboardInterrupt
        (active / "result").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["output", "result"]
