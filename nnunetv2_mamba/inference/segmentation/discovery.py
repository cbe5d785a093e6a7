"""Finds the cases in `segment`'s input. A fault in one case becomes that case's `error`."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from nnunetv2_mamba.datasets.layouts import LAYOUTS, Layout
from nnunetv2_mamba.datasets.omissions import find_omitted_directories
from nnunetv2_mamba.datasets.patterns import IGNORED_NAMES, match_patterns
from nnunetv2_mamba.inference.segmentation.dicom_discovery import DicomFinder
from nnunetv2_mamba.inference.segmentation.inputs import InputCase
from nnunetv2_mamba.inference.segmentation.model import Channel, find_channels_by_name, format_channels
from nnunetv2_mamba.inference.segmentation.results import is_output_directory
from nnunetv2_mamba.inference.segmentation.scratch import ScratchDirectory
from nnunetv2_mamba.io.archives import is_zip_file
from nnunetv2_mamba.io.dicom_series import is_dicom_file, list_files
from nnunetv2_mamba.io.discovery import (
    IMAGE_EXTENSIONS,
    RASTER_EXTENSIONS,
    VOLUME_EXTENSIONS,
    split_channel_suffix,
    split_extension,
)
from nnunetv2_mamba.utils.errors import InputError

MAX_NAME_LENGTH = 120
MAX_ZIP_DEPTH = 2  # a zip file of one zip file per patient
_PATTERN_HINT = "Name the files with --image, as in --image 'CT={case}/ct.nii.gz', or with --layout"

PathFilter = Callable[[Path], bool]


def find_cases(
    source: Path,
    images: Sequence[str],
    layout_name: str | None,
    finder: DicomFinder,
    scratch: ScratchDirectory,
    excluded: Collection[Path],
) -> list[InputCase]:
    """List the cases.

    Args:
        source: The absolute path of an image file, a DICOM file, a directory or a zip file.
        images: The values of --image: "CHANNEL=PATTERN", or patterns in the order of the channels.
        layout_name: A key of `LAYOUTS`, instead of `images`.
        finder: Has the model's channels, and chooses DICOM series.
        scratch: Receives the content of zip files.
        excluded: Files and directories that are no scans, should they lie below `source`: the model and the masks.

    Returns:
        At least one case.

    Raises:
        InputError: If there is none, or the options are invalid.
    """
    if not source.exists():
        raise InputError(f"{source}: the input does not exist")
    root = scratch.extract(source) if is_zip_file(source) else source

    def is_excluded(path: Path) -> bool:
        return path in excluded or is_output_directory(path)

    if layout_name is not None:
        if images or layout_name not in LAYOUTS:
            raise InputError(f"--layout replaces --image, and is one of {', '.join(LAYOUTS)}")
        layout = LAYOUTS[layout_name]
        cases = _match_cases(root, _get_layout_patterns(layout, finder.channels), layout, finder, is_excluded)
    elif images:
        cases = _match_cases(root, _assign_patterns(images, finder.channels), None, finder, is_excluded)
    elif root.is_dir():
        cases = _search_directory(root, finder, scratch, is_excluded)
    elif split_extension(root)[1]:
        cases = [InputCase(split_extension(root)[0].removesuffix("_0000"), root, [root])]
    else:
        cases = finder.find_cases(list_files(root.parent), root) if is_dicom_file(root) else []
    if not cases:
        raise InputError(
            f"{source}: found neither DICOM images nor, at the top level, image files ({', '.join(IMAGE_EXTENSIONS)})."
            f" {_PATTERN_HINT}"
        )
    finder.check_ids_exist()
    return cases


def _search_directory(
    root: Path, finder: DicomFinder, scratch: ScratchDirectory, is_excluded: PathFilter
) -> list[InputCase]:
    """Image files at the top level, and DICOM studies at any depth."""
    paths, failures = list(_walk_files(root, is_excluded)), []
    top_level = [path for path in paths if path.parent == root]
    for depth in range(MAX_ZIP_DEPTH + 1):
        archives, paths = [*filter(is_zip_file, paths)], [path for path in paths if not is_zip_file(path)]
        for archive in archives:
            try:
                if depth == MAX_ZIP_DEPTH:
                    raise InputError(f"{archive}: lies within {MAX_ZIP_DEPTH} other zip files; extract it first")
                paths += _walk_files(scratch.extract(archive), is_excluded)
            except InputError as error:
                failures.append(InputCase(archive.stem, archive, [archive], error))
    studies = finder.find_cases(path for path in paths if split_extension(path)[1] not in VOLUME_EXTENSIONS)
    for study in studies:  # a series' own directory is often named alike for all patients
        location = Path(scratch.restore_paths(str(study.location)))
        parts = location.relative_to(scratch.restore_paths(str(root))).parts
        study.source_name = "_".join(re.sub(r"(?i)\.zip$", "", part) for part in parts)[-MAX_NAME_LENGTH:] or root.name
    cases = _group_image_files(top_level, VOLUME_EXTENSIONS, len(finder.channels)) + studies + failures
    # Beside other scans, raster files are logos and screenshots.
    return cases or _group_image_files(top_level, RASTER_EXTENSIONS, len(finder.channels))


def _walk_files(directory: Path, is_excluded: PathFilter, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the visible files at any depth; also broken links and unreadable directories, so that they are reported."""
    if (real_path := directory.resolve()) in ancestors:  # a symbolic link cycle
        return
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name in IGNORED_NAMES or is_excluded(path):
            continue
        if path.is_dir() and os.access(path, os.R_OK | os.X_OK):
            yield from _walk_files(path, is_excluded, (*ancestors, real_path))
        elif path.is_file() or path.is_dir() or not path.exists():
            yield path


def _group_image_files(paths: Sequence[Path], extensions: Sequence[str], channel_count: int) -> list[InputCase]:
    stems = {path: stem for path in paths for stem, extension in [split_extension(path)] if extension in extensions}
    # Otherwise, names such as scan_2024 and patient_0017 are cases, not channels.
    has_channel_suffixes = (
        channel_count > 1
        or any(stem.endswith("_0000") for stem in stems.values())
        or all(stem.endswith("_0001") for stem in stems.values())
    )
    files_by_case = defaultdict(list)
    for path, stem in stems.items():
        name, index = split_channel_suffix(stem) if has_channel_suffixes else (stem, 0)
        files_by_case[name].append((index, path))
    cases = []
    for name, files in files_by_case.items():
        indices, sources = zip(*sorted(files), strict=True)
        cases.append(InputCase(name, sources[0], sources))
        if indices != tuple(range(len(indices))):
            cases[-1].error = InputError(
                f"{sources[0]}: by their names, this case's files are the channels {list(indices)}; expected one file "
                f"per channel, counting from _0000. {_PATTERN_HINT}"
            )
    return cases


def _assign_patterns(texts: Sequence[str], channels: Sequence[Channel]) -> list[str]:
    """Order the patterns by channel. A repeated or omitted name means the next such channel, as in `convert`."""
    patterns: dict[Channel, str] = {}
    for text in texts:
        name, separator, pattern = text.partition("=")
        matches = find_channels_by_name(name, channels) if separator else channels
        if channel := next((channel for channel in matches if channel not in patterns), None):
            patterns[channel] = (pattern if separator else text).strip()
    if not len(texts) == len(patterns) == len(channels):
        raise InputError(f"--image needs one CHANNEL=PATTERN for each of the channels {format_channels(channels)}")
    return [patterns[channel] for channel in channels]


def _get_layout_patterns(layout: Layout, channels: Sequence[Channel]) -> list[str]:
    patterns = {name.casefold(): pattern for name, pattern in layout.channels.items()}
    if len(patterns) == len(channels) == 1:
        return list(patterns.values())
    if any(channel.name.casefold() not in patterns for channel in channels):
        raise InputError(
            f"{layout.title} has the channels {', '.join(layout.channels)}, but the model needs "
            f"{format_channels(channels)}; use --image"
        )
    return [patterns[channel.name.casefold()] for channel in channels]


def _match_cases(
    root: Path, patterns: Sequence[str], layout: Layout | None, finder: DicomFinder, is_excluded: PathFilter
) -> list[InputCase]:
    if not root.is_dir():
        raise InputError(f"{root}: with --image or --layout, the input must be a directory or a zip file")
    if not any("{" in pattern or "*" in pattern for pattern in patterns):  # the paths of a single case
        return [_make_matched_case(root.name, [[root / pattern] for pattern in patterns], finder)]
    matches, unmatched = match_patterns(root, patterns, is_excluded)
    cases = []
    for key in sorted(set().union(*matches)):
        name = (layout.prefix if layout else "") + "_".join(filter(None, key))
        cases.append(_make_matched_case(name, [paths.get(key, []) for paths in matches], finder))
        cases[-1].true_spacing = layout.true_spacings.get(name) if layout else None
    if not cases:
        raise InputError(f"{root}: no file or directory matches the patterns of --image or --layout")
    for directory in find_omitted_directories(root, matches, unmatched):
        error = InputError(f"{directory}: no file matches the patterns, although files in sibling directories do")
        cases.append(InputCase(directory.name, directory, error=error))
    return cases


def _make_matched_case(name: str, matches: Sequence[list[Path]], finder: DicomFinder) -> InputCase:
    """`matches` has one list per channel, of which at least one is not empty."""
    first_path = next(paths[0] for paths in matches if paths)
    sources = []
    try:
        for channel, paths in zip(finder.channels, matches, strict=True):
            if (count := sum(map(os.path.lexists, paths))) != 1:
                raise InputError(f"{count} files match the pattern of the channel {channel.name}; expected one")
            path = paths[0]
            sources.append(finder.read_channel(path, list_files(path), channel) if path.is_dir() else path)
    except (InputError, OSError) as error:
        files = list_files(first_path) if first_path.is_dir() else [first_path]
        return InputCase(name, first_path, sources or files[:1], error)
    return InputCase(name, first_path, sources)
