"""`nnUNetv2_mamba convert`."""

import argparse
import dataclasses
import re
import shlex
from pathlib import Path
from typing import get_args

from nnunetv2_mamba.cli import options
from nnunetv2_mamba.datasets.layouts import LAYOUTS, Alignment, Layout
from nnunetv2_mamba.utils.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add one subcommand per named layout, and `patterns` and `merge`."""
    output = argparse.ArgumentParser(add_help=False)
    output.add_argument("-d", dest="number", type=int, required=True, help="the new dataset's number")
    output.add_argument("--name", help="the NAME in its directory's name, Dataset003_NAME")
    options.add_workers(output)
    source = argparse.ArgumentParser(add_help=False, parents=[output])
    source.add_argument("source", type=Path, help="the directory that contains the unpacked files, at any depth")
    source.add_argument("--exclude", nargs="+", default=[], metavar="CASE", help="cases to omit")
    source.add_argument("--allow-unlabelled", action="store_true", help="put scans without a mask in imagesTs")
    source.add_argument(
        "--align",
        choices=get_args(Alignment),
        help="for a mask whose header differs from its image's: accept only flips and crops (exact), resample it "
        "(position), ignore its header (index), or ignore its header unless it is a valid flip or crop (auto)",
    )

    subparsers = parser.add_subparsers(dest="layout", required=True, metavar="LAYOUT")
    for name, layout in LAYOUTS.items():
        subparsers.add_parser(name, parents=[source], help=f"{', '.join(layout.channels)}: {', '.join(layout.labels)}")

    patterns = subparsers.add_parser("patterns", parents=[source], help="any images and masks, matched by pattern")
    patterns.add_argument(
        "--image",
        nargs="+",
        action="extend",
        required=True,
        metavar="CHANNEL=PATTERN",
        help="such as 'CT=images/{case}.nii.gz'; without an extension, a directory of DICOM slices. With {patient} "
        "in the patterns, each patient's cases share a fold",
    )
    patterns.add_argument("--mask", required=True, metavar="PATTERN", help="such as 'masks/{case}.nii.gz'")
    patterns.add_argument(
        "--label",
        nargs="+",
        action="extend",
        metavar="NAME=VALUES",
        help="each label's values or PNG colours in the masks, such as liver=1 tumour=2,3 or 'tumour=#ff0000' "
        "(default: lesion=1,255, or one label per index of palette PNG masks)",
    )

    merge = subparsers.add_parser("merge", parents=[output], help="nnU-Net datasets as one binary lesion benchmark")
    merge.add_argument("sources", nargs="+", metavar="DATASET[:CHANNEL[:LABEL]]", help="such as 11:FLAIR")
    merge.add_argument("--ct-window", nargs=2, type=float, metavar=("LOW", "HIGH"), help="clip CT scans, in HU")


def run(arguments: argparse.Namespace) -> None:
    """Convert or merge, and print the notes."""
    from nnunetv2_mamba.datasets import conversion, merging, raw

    if arguments.layout == "merge":
        destination = raw.make_dataset_path(arguments.number, arguments.name or "Composite")
        # The colon of a Windows drive is followed by a slash.
        fields = [re.split(r":(?![/\\])", text, maxsplit=2) for text in arguments.sources]
        sources = [merging.MergeSource(raw.locate_dataset(dataset), *choices) for dataset, *choices in fields]
        notes = merging.merge_datasets(sources, destination, arguments.ct_window, arguments.workers)
    else:
        layout = _parse_layout(arguments)
        destination = raw.make_dataset_path(arguments.number, arguments.name or layout.title)
        notes = conversion.convert(layout, arguments.source, destination, arguments.exclude, arguments.workers)
    print_dataset_notes(destination, arguments.number, notes)


def print_dataset_notes(directory: Path, number: int, notes: list[str]) -> None:
    """Print a new dataset's directory, the notes on it, and the next command."""
    print(f"Wrote {shlex.quote(str(directory))}", *notes, sep="\n")
    print(f"Next: nnUNetv2_plan_and_preprocess -d {number} --verify_dataset_integrity")


def _parse_layout(arguments: argparse.Namespace) -> Layout:
    from nnunetv2_mamba.datasets.custom_layout import make_custom_layout

    if (layout := LAYOUTS.get(arguments.layout)) is None:
        channels = [_split_assignment(text, "--image CT=images/{case}.nii.gz") for text in arguments.image]
        labels = [_split_assignment(text, "--label tumour=2,3") for text in arguments.label or []]
        layout = make_custom_layout(channels, arguments.mask, [(name, values.split(",")) for name, values in labels])
    return dataclasses.replace(
        layout,
        alignment=arguments.align or layout.alignment,
        allow_unlabelled=arguments.allow_unlabelled or layout.allow_unlabelled,
    )


def _split_assignment(text: str, example: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise InputError(f"cannot parse {text!r}; expected NAME=VALUE, as in {example}")
    return name, value
