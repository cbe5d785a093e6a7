"""Files and directories that appear complete or not at all."""

import glob
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from nnunetv2_mamba.utils.errors import InputError

# Waits until its standard input closes, which happens however the parent ends. It retries because the parent's
# workers can still be writing.
_CLEANUP_SCRIPT = """
import sys
sys.stdin.read()
import os, shutil, time
for _ in range(50):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Replace a file only once its new content is complete and on disk.

    Args:
        path: The file to create or replace.

    Yields:
        The temporary path to write, which is `path` with ".partial" appended.
    """
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        yield partial_path
        with partial_path.open("r+b") as file:
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def create_directory_atomically(destination: Path, overwrite: bool | None = None) -> Iterator[Path]:
    """Publish a directory's files only if the block ends without an exception.

    Args:
        destination: The output directory. One that contains visible files is rejected, unless `overwrite`.
        overwrite: Replace files of the same names and keep the others. Pass False, not None, from a command that
            has an --overwrite option, so that the error message mentions it.

    Yields:
        The empty staging directory to write into. It is removed even if the process is killed.
    """
    exists = destination.exists()
    if exists and not destination.is_dir():
        raise InputError(f"{destination} is a file; name a new output directory")
    if exists and not overwrite and any(not path.name.startswith(".") for path in destination.iterdir()):
        option = "" if overwrite is None else ", or pass --overwrite"
        raise InputError(f"{destination} is not empty; name a new output directory{option}")
    # An existing directory is filled, not replaced: it may be a mount point or the shell's working directory.
    parent = destination if exists else destination.parent
    parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(parent, f".incomplete-{destination.name[:50]}-") as temporary_directory:
        staging = temporary_directory / "output"  # unlike its parent, it gets the user's default permissions
        staging.mkdir()
        yield staging
        if exists:
            for path in list(staging.iterdir()):
                path.replace(destination / path.name)
        else:
            staging.rename(destination)


@contextmanager
def create_temporary_directory(parent: Path, prefix: str) -> Iterator[Path]:
    """A directory that a helper process removes after a kill, and the next run after a power failure."""
    for lock_path in parent.glob(f"{glob.escape(prefix)}*/lock"):
        with suppress(OSError), FileLock(lock_path, timeout=0):  # a timeout is an OSError: that run is alive
            shutil.rmtree(lock_path.parent)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as directory, FileLock(Path(directory, "lock")):
        command = [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, directory]
        with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as helper:
            try:
                yield Path(directory)
            finally:
                helper.kill()
