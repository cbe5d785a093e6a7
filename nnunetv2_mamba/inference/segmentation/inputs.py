"""One case's input files, and its name in the output. File and directory names can identify the patient."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from nnunetv2_mamba.datasets.layouts import TrueSpacing
from nnunetv2_mamba.io.dicom_series import Series

PSEUDONYM_LENGTH = 10  # hexadecimal digits

Source = Path | Series


@dataclass(eq=False)
class InputCase:
    """The files of one case.

    Attributes:
        source_name: A name made from the file or directory names.
        location: The first channel's file or directory.
        sources: One image file or DICOM series per channel. If there is an `error`, whatever identifies the case.
        error: Why the case cannot be segmented.
        true_spacing: For a scan with LiTS's placeholder header.
        notes: For the user. They contain no paths.
    """

    source_name: str = field(repr=False)
    location: Path = field(repr=False)
    sources: Sequence[Source] = field(default=(), repr=False)
    error: Exception | None = field(default=None, repr=False)
    true_spacing: TrueSpacing | None = None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def digests(self) -> list[str]:
        """The SHA-256 of each source's content, which does not depend on the files' names."""
        return [
            hash_file(source)
            if isinstance(source, Path)
            else hash_texts(sorted(hash_file(header.path) for header in source))
            for source in self.sources
        ]


def hash_file(path: Path) -> str:
    """Compute a file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_texts(texts: Iterable[str]) -> str:
    """Compute the SHA-256 of a list of strings, in hexadecimal."""
    return hashlib.sha256(ascii(list(texts)).encode()).hexdigest()


def make_pseudonym(case: InputCase) -> str:
    """Name a case by a hash of its first file or of its series' UIDs. A hash of a name or ID could be guessed."""
    digest = "unreadable"
    with suppress(OSError, IndexError):
        first = case.sources[0]
        if isinstance(first, Path):
            digest = case.digests[0] if case.error is None else hash_file(first)
        else:
            digest = hash_series_uid(first)
    return f"case-{digest[:PSEUDONYM_LENGTH]}"


def hash_series_uid(series: Series) -> str:
    """Identify a series. The UID itself is never shown, since some scanners build it from the patient's ID."""
    return hash_texts([series[0].patient_id, series[0].series_number, min(header.series_uid for header in series)])


def name_cases(cases: Sequence[InputCase], keep_names: bool) -> dict[str, InputCase]:
    """Name the cases by pseudonym, or by `source_name` if `keep_names`. Equal names get a suffix such as "~2"."""
    named, counts = {}, Counter[str]()
    for case in cases:
        name = case.source_name if keep_names else make_pseudonym(case)
        counts[key := name.casefold()] += 1  # one file on Windows and macOS
        named[name if counts[key] == 1 else f"{name}~{counts[key]}"] = case
    return named
