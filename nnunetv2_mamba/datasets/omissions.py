"""Finds what `convert` would omit because no pattern matches it."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from nnunetv2_mamba.datasets.patterns import CaseKey
from nnunetv2_mamba.io.dicom_series import is_dicom_file, list_files


def find_unused_images(unmatched: Iterable[Path]) -> list[Path]:
    """Select the unmatched paths that are scans or masks.

    Args:
        unmatched: The second result of `match_patterns`.

    Returns:
        The image files, and the directories that contain a DICOM file.
    """
    return [path for path in unmatched if not path.is_dir() or any(map(is_dicom_file, list_files(path)))]


def find_omitted_directories(
    source: Path, matches: Sequence[Mapping[CaseKey, list[Path]]], unmatched: Sequence[Path]
) -> list[Path]:
    """Find directories that look like another patient's or case's, but in which no file matches.

    A case directory is one whose name contains its case or patient. A sibling looks like it if their names differ
    only in digits. If the names follow no numbering scheme, any sibling with an image of an unknown case does.

    Args:
        source: The absolute directory that was searched.
        matches: The first result of `match_patterns`.
        unmatched: Its second result.

    Returns:
        The directories, sorted.
    """
    keys_by_directory = defaultdict(set)
    for paths_by_key in matches:
        for key, paths in paths_by_key.items():
            for directory in (directory for path in paths for directory in _list_directories(path, source)):
                keys_by_directory[directory].add(key)
    templates_by_parent = defaultdict(set)
    for directory, keys in keys_by_directory.items():
        if all(_find_identifiers(directory.name, key) - _find_identifiers(directory.parent.name, key) for key in keys):
            templates_by_parent[directory.parent].add(_replace_digits(directory.name))
    all_keys, omitted = set().union(*matches), set()
    for path in unmatched:
        for directory in _list_directories(path, source):
            templates = templates_by_parent.get(directory.parent)
            if not templates or directory in keys_by_directory:
                continue
            is_numbered = any("0" in template for template in templates)
            is_like_siblings = is_numbered and _replace_digits(directory.name) in templates
            if is_like_siblings or (
                (not is_numbered or len(templates) > 2)
                # `anna_mr` beside `anna_ct` is an unused series of a converted case.
                and not any(key.case in _find_identifiers(directory.name, key) for key in all_keys)
                and find_unused_images([path])
            ):
                omitted.add(directory)
    return sorted(omitted)


def _list_directories(path: Path, source: Path) -> list[Path]:
    """The directories below `source` that contain `path`, and `path` itself if it is one."""
    ancestors = list(path.parents[: max(0, len(path.parts) - len(source.parts) - 1)])
    return [path, *ancestors] if path.is_dir() and path != source else ancestors


def _find_identifiers(name: str, key: CaseKey) -> set[str]:
    """The case and the patient, if `name` contains them other than as part of a longer word or number."""
    tokens = _tokenize(name)
    return {identifier for identifier in key if identifier and _tokenize(identifier) in tokens}


@functools.cache
def _tokenize(name: str) -> str:
    return "/" + "/".join(re.findall(r"\d+|[^\W\d_]+", name.casefold())) + "/"


def _replace_digits(name: str) -> str:
    return re.sub(r"\d+", "0", name.casefold())
