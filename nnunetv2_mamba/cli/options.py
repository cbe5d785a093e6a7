"""Arguments and printing that several commands share."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nnunetv2_mamba.evaluation.settings import LesionRules


class _LabelsAction(argparse.Action):
    """Parses NAME=VALUE,VALUE arguments into a dictionary of value lists."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: object, texts: Any, _: object = None) -> None:
        labels = getattr(namespace, self.dest) or {}
        for text in texts:
            name, _, values = text.rpartition("=")
            if not all(value.strip().isdecimal() for value in values.split(",")) or (name or values) in labels:
                parser.error(f"--labels takes NAME=VALUE or NAME=VALUE,VALUE with each name once, not {text!r}")
            labels[name or values] = [int(value) for value in values.split(",")]
        setattr(namespace, self.dest, labels)


def add_labels(parser: argparse.ArgumentParser) -> None:
    """Add --labels, which gives `arguments.labels` a list of values per name."""
    parser.add_argument(
        "--labels",
        nargs="+",
        action=_LabelsAction,
        metavar="NAME=VALUES",
        help="what to measure, e.g. liver=1,2 tumour=2 (default: from dataset.json, or every value found)",
    )


def add_output(parser: argparse.ArgumentParser, contents: str, required: bool = False) -> None:
    """Add --output and --overwrite. `contents` names the output files in the help text."""
    parser.add_argument("-o", "--output", type=Path, required=required, help=f"a new directory for {contents}")
    parser.add_argument("--overwrite", action="store_true", help="replace those files in an existing directory")


def add_iou_threshold(parser: argparse.ArgumentParser) -> None:
    """Add --iou-threshold."""
    parser.add_argument(
        "--iou-threshold",
        type=float,
        default=LesionRules.iou_threshold,
        metavar="IOU",
        help="a lesion is detected above this IoU; 0 accepts any overlap (default: %(default)s)",
    )


def add_false_positives(parser: argparse.ArgumentParser) -> None:
    """Add --false-positives, which selects the objective of a calibration."""
    parser.add_argument(
        "--false-positives",
        type=float,
        metavar="RATE",
        help="calibrate for the best recall with at most this many false positives per scan (default: best lesion F1)",
    )


def add_no_confidences(parser: argparse.ArgumentParser) -> None:
    """Add --no-confidences, which clears `arguments.confidences`."""
    parser.add_argument(
        "--no-confidences", dest="confidences", action="store_false", help="do not read the masks' .npz probabilities"
    )


def add_workers(parser: argparse.ArgumentParser) -> None:
    """Add -np, which sets `arguments.workers`."""
    parser.add_argument(
        "-np", "--workers", type=int, metavar="N", help="number of worker processes (default: one per core, at most 8)"
    )


def print_table(rows: Sequence[Sequence[str]], notes: Iterable[str] = ()) -> None:
    """Print `rows` in left-aligned columns, then one line per note."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for note in notes:
        print(f"Note: {note}")
