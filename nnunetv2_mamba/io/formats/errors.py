"""One error message for the exceptions that the format libraries raise on damaged files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnunetv2_mamba.utils.errors import InputError


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any parsing or decoding failure in the block to an `InputError` that names `path`."""
    try:
        yield
    except (InputError, MemoryError, ImportError, PermissionError):
        raise
    except Exception as error:  # the libraries raise over a dozen unrelated types, from SyntaxError to struct.error
        raise InputError(f"{path}: cannot be read; it may be truncated or damaged ({format_cause(error)})") from error


def format_cause(error: Exception) -> str:
    """Return the exception's message on one line, without the source location and object address that ITK adds."""
    message = re.sub(r"(?s).*ERROR: (\w+ ?\(\w+\): )?", "", str(error))
    return " ".join(message.replace("Reason: Success", "").split())
