"""The result type of the data checks."""

from typing import NamedTuple


class Finding(NamedTuple):
    """A fault in the data, and how to correct it."""

    problem: str
    fix: str
