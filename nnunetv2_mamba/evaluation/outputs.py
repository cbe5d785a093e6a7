"""Output directories in which `--overwrite` replaces only the files that the same command wrote."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from nnunetv2_mamba.utils.atomic import create_directory_atomically
from nnunetv2_mamba.utils.errors import InputError

SIGNATURE_SEARCH_BYTES = 1024

# File name: bytes near its start, in every release. None marks a file without a signature, such as an image.
Signatures = Mapping[str, bytes | None]


@contextmanager
def create_output_directory(
    output: Path | str | None, overwrite: bool | None, command: str, signatures: Signatures
) -> Iterator[Path | None]:
    """Stage a command's files, and move them to `output` if the block succeeds.

    Args:
        output: The destination, or None to write nothing.
        overwrite: Whether the destination may contain files already. None if the command has no --overwrite.
        command: The command's name, for the error message.
        signatures: Every file that the command writes. One without a signature counts as the command's own only if
            all the others exist.

    Yields:
        An empty staging directory, or None without `output`.

    Raises:
        InputError: If a file would be replaced that `command` did not write.
    """
    if output is None:
        yield None
        return
    destination = Path(output)
    _check_ownership(destination, command, signatures)
    with create_directory_atomically(destination, overwrite) as directory:
        yield directory
        _check_ownership(destination, command, signatures)  # another command may have written meanwhile


def _check_ownership(directory: Path, command: str, signatures: Signatures) -> None:
    is_own = {name: _has_signature(directory / name, signature) for name, signature in signatures.items() if signature}
    for name in signatures:
        if (directory / name).exists() and not is_own.get(name, all(is_own.values())):
            raise InputError(
                f"{directory / name} was not written by `{command}`, which replaces only its own files; "
                "name another output directory"
            )


def _has_signature(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature in file.read(SIGNATURE_SEARCH_BYTES)
