"""Finds files by pattern, such as `images/{case}_ct.nii.gz`.

`{case}` and `{patient}` capture part of a name, `*` matches any part of a name, and `**/` any number of directories.
A pattern with a volume extension matches files with any of the `VOLUME_EXTENSIONS`; one without matches directories
of slices. Matching is case-insensitive.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nnunetv2_mamba.io.discovery import RASTER_EXTENSIONS, VOLUME_EXTENSIONS, require_utf8, split_extension
from nnunetv2_mamba.utils.errors import InputError

_WILDCARD = re.compile(r"(\*\*/|\*+|\{\w*\})")
IGNORED_NAMES = ("__MACOSX", "Thumbs.db", "desktop.ini")


class CaseKey(NamedTuple):
    """The values that a path gives the placeholders."""

    patient: str  # empty if the patterns have no {patient}
    case: str


def match_patterns(
    source: Path, patterns: Sequence[str], is_excluded: Callable[[Path], bool] | None = None
) -> tuple[list[dict[CaseKey, list[Path]]], list[Path]]:
    """Search a directory tree. A path that matches several patterns belongs to the one with the most literal text.

    So `7_seg.nii` is the mask `{case}_seg.nii` of case 7, never the image `{case}.nii` of case `7_seg`.

    Args:
        source: The directory to search.
        patterns: Patterns relative to it.
        is_excluded: Selects files and subdirectories to skip.

    Returns:
        Each pattern's matches by case; and the volume files and directories of other files that match no pattern.
    """
    if not source.is_dir():
        raise InputError(f"{source}: no such directory; if it is an archive, unpack it first")
    root = Path(os.path.abspath(source))
    expressions = [_compile_pattern(pattern, root) for pattern in patterns]
    if any(expression.groupindex.keys() != expressions[0].groupindex.keys() for expression in expressions):
        raise InputError(f"{{patient}} must be in all of the patterns or in none: {', '.join(patterns)}")
    literal_lengths = [len(_WILDCARD.sub("", _normalize_path(Path(pattern)))) for pattern in patterns]
    matches: list[dict[CaseKey, list[Path]]] = [defaultdict(list) for _ in patterns]
    unmatched = []
    for path in _walk_candidates(root, is_excluded):
        text = _normalize_path(path)
        results = {index: match for index, regex in enumerate(expressions) if (match := regex.fullmatch(text))}
        if not results:
            unmatched.append(path)
            continue
        best, *others = sorted(results, key=lambda index: -literal_lengths[index])
        if others and literal_lengths[others[0]] == literal_lengths[best]:
            raise InputError(f"{path} matches both {patterns[best]} and {patterns[others[0]]}")
        for member in [path, *(path.iterdir() if path.is_dir() else [])]:
            require_utf8(member)
        matches[best][CaseKey(results[best].groupdict().get("patient", ""), results[best]["case"])].append(path)
    return matches, unmatched


def _normalize_path(path: Path) -> str:
    """The path in NFC, with a NUL character instead of any image extension."""
    stem, extension = split_extension(path)
    return unicodedata.normalize("NFC", (path.parent / stem).as_posix()) + ("\0" if extension else "")


def _compile_pattern(pattern: str, root: Path) -> re.Pattern[str]:
    if "{case}" not in pattern:
        raise InputError(f"the pattern {pattern} needs {{case}} where the names differ from case to case")
    if split_extension(Path(pattern))[1] in RASTER_EXTENSIONS:
        raise InputError(
            f"the pattern {pattern} names 2D files; expected volumes ({', '.join(VOLUME_EXTENSIONS)}), or a directory "
            "of slices"
        )
    # A leading **/ also matches above the root, so that any level of a download can be the source.
    is_unanchored = pattern.startswith("**/") or Path(pattern).is_absolute()
    expression = "" if is_unanchored else re.escape(unicodedata.normalize("NFC", root.as_posix().rstrip("/") + "/"))
    for index, part in enumerate(_WILDCARD.split(_normalize_path(Path(pattern)))):
        if index % 2 == 0:
            expression += re.escape(part)
        elif part.startswith("*"):
            expression += "(?:.*/)?" if part == "**/" else "[^/\0]*"
        elif (name := part[1:-1]) in CaseKey._fields:
            expression += f"(?P={name})" if f"(?P<{name}>" in expression else f"(?P<{name}>[^/\0]+)"
        else:
            raise InputError(f"the pattern {pattern} contains {part}; only {{case}} and {{patient}} are placeholders")
    return re.compile(expression, re.IGNORECASE)


def _walk_candidates(
    directory: Path, is_excluded: Callable[[Path], bool] | None, ancestors: tuple[Path, ...] = ()
) -> Iterator[Path]:
    """Yield the volume files, and the directories that contain other files, which may be slices."""
    real_path = directory.resolve()
    if real_path in ancestors:  # a symbolic link cycle
        return
    has_other_files = False
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in IGNORED_NAMES or (is_excluded and is_excluded(Path(entry))):
            continue
        if entry.is_dir():
            yield from _walk_candidates(Path(entry), is_excluded, (*ancestors, real_path))
        elif split_extension(Path(entry))[1] in VOLUME_EXTENSIONS:
            yield Path(entry)
        else:
            has_other_files = True
    if has_other_files and not split_extension(directory)[1]:
        yield directory
