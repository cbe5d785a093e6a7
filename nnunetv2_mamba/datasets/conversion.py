"""Pairs the images and masks of a download, as its layout describes them, and converts them."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from nnunetv2_mamba.datasets.cases import Case
from nnunetv2_mamba.datasets.custom_layout import apply_palette_labels
from nnunetv2_mamba.datasets.layouts import Layout
from nnunetv2_mamba.datasets.omissions import find_omitted_directories, find_unused_images
from nnunetv2_mamba.datasets.patterns import CaseKey, match_patterns
from nnunetv2_mamba.datasets.splits import find_bids_subject
from nnunetv2_mamba.datasets.writing import write_dataset
from nnunetv2_mamba.io.discovery import split_extension
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list


def convert(
    layout: Layout, source: Path, destination: Path, exclude: Collection[str] = (), workers: int | None = None
) -> list[str]:
    """Convert images and masks to a new nnU-Net dataset.

    Args:
        layout: The file patterns and labels, such as `LAYOUTS["lits"]`.
        source: The directory that contains the files. It is only read.
        destination: The new dataset's directory. It appears only if every case is converted.
        exclude: Cases to omit, by converted name; or by directory name, if no file in the directory matches.
        workers: The number of processes, or None for one per core, up to 8.

    Returns:
        Notes for the user on everything that was changed, inferred or not used.

    Raises:
        InputError: If a file is missing, ambiguous or damaged, or converting it would lose foreground.
    """
    source = Path(os.path.abspath(source))
    required_patterns = [*layout.channels.values(), layout.mask.pattern]
    matches, unmatched = match_patterns(
        source, required_patterns + ([layout.overlay.pattern] if layout.overlay else [])
    )
    for pattern, paths in zip(required_patterns, matches, strict=False):
        if not paths:
            raise InputError(f"No file in {source} matches the pattern {pattern}; unpack any archives, nested ones too")
    *images, masks = matches[: len(required_patterns)]

    all_names = {key: layout.prefix + "_".join(filter(None, key)) for key in sorted(set().union(*matches))}
    omitted = find_omitted_directories(source, matches, unmatched)
    if unknown := set(exclude) - {*all_names.values(), *(directory.name for directory in omitted)}:
        known = format_truncated_list(all_names.values())
        raise InputError(f"cannot exclude {format_truncated_list(unknown)}: the cases are {known}")
    if omitted := [directory for directory in omitted if directory.name not in exclude]:
        raise InputError(
            f"No file in {format_truncated_list(omitted)} matches the patterns {', '.join(required_patterns)}, "
            f"although files in sibling directories do. Rename the files, or pass --exclude {omitted[0].name}"
        )
    names = {key: name for key, name in all_names.items() if name not in exclude}
    for pattern, paths in zip(required_patterns, images if layout.allow_unlabelled else matches, strict=False):
        if missing := [name for key, name in names.items() if key not in paths]:
            raise InputError(
                f"No file in {source} matches the pattern {pattern} for {format_truncated_list(missing)}; add it, or "
                f"pass --exclude{' or --allow-unlabelled' if paths is masks else ''}"
            )
    if not (labelled_count := len(names.keys() & masks.keys())):
        raise InputError(f"{source}: no case with a mask is left")

    layout = apply_palette_labels(layout, [path for key in names for path in masks.get(key, [])])
    cases = [_make_case(key, name, layout, matches, source) for key, name in names.items()]
    notes = [f"Training cases: {labelled_count}. Labels: {format_truncated_list(layout.labels, 12)}."]
    notes += write_dataset(
        destination,
        cases,
        list(layout.channels),
        layout.labels,
        workers,
        regions_class_order=layout.regions_class_order,
    )
    if layout.published_cases not in (None, len(masks)):
        notes.append(f"{layout.title} has {layout.published_cases} cases with a mask; {source} has {len(masks)}.")
    if unlabelled := [case.name for case in cases if not case.masks]:
        notes.append(f"Without a mask, so in imagesTs and not trained on: {format_truncated_list(unlabelled)}.")
    if unused := [path.relative_to(source) for path in find_unused_images(unmatched)]:
        notes.append(f"Images that match no pattern and were not used: {format_truncated_list(unused)}.")
    return [*notes, layout.note] if layout.note else notes


def _make_case(
    key: CaseKey, name: str, layout: Layout, matches: Sequence[Mapping[CaseKey, list[Path]]], source: Path
) -> Case:
    """`matches` has one entry per channel, then the masks, then any overlays."""
    mask_paths = matches[len(layout.channels)].get(key, [])
    masks = [(_select_unique_match(mask_paths, name), layout.mask.values)] if mask_paths else []
    if masks and layout.overlay:
        masks += [(path, layout.overlay.values) for path in matches[-1].get(key, [])]
    channels = [_select_unique_match(paths[key], name, mask_paths) for paths in matches[: len(layout.channels)]]
    # The pattern `sub-{case}` leaves the BIDS prefix out of the case's name, so the path is searched too.
    texts = [key.patient] if key.patient else [*channels[0].relative_to(source).parts, name]
    patient = next(filter(None, map(find_bids_subject, texts)), key.patient or None)
    return Case(name, channels, masks, layout.alignment, layout.true_spacings.get(name), patient=patient)


def _select_unique_match(paths: list[Path], case: str, mask_paths: Sequence[Path] = ()) -> Path:
    """Of several acquisitions, select the one that a mask is named after (`x_FLAIR` for `x_FLAIR_roi`)."""
    annotated = [path for path in paths for mask in mask_paths if mask.name.startswith(f"{split_extension(path)[0]}_")]
    if len(paths) > 1 and len(annotated) != 1:
        raise InputError(f"{paths[0]} and {paths[1]} both match case {case}; keep one, or pass --exclude")
    return (annotated or paths)[0]
