"""The `evaluate` command."""

import argparse
from pathlib import Path
from typing import Any

from nnunetv2_mamba.cli import options
from nnunetv2_mamba.evaluation.settings import SURFACE_TOLERANCE_MM, LesionRules


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (REFERENCE_DIR PREDICTION_DIR | [REFERENCE_DIR] MODEL_DIR) -o OUTPUT [options]"
    parser.add_argument("reference", nargs="?", type=Path, metavar="REFERENCE_DIR", help="the reference labels")
    parser.add_argument(
        "prediction",
        type=Path,
        metavar="PREDICTION_DIR",
        help="predicted labels, or a model directory, whose folds' validation predictions are scored",
    )
    options.add_output(parser, "summary.json, cases.csv, lesions.csv and report.html", required=True)
    parser.add_argument("--folds", nargs="+", type=int, help="a model's folds to use (default: all validated)")
    add_scoring_arguments(parser)


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `get_scoring_options` reads."""
    options.add_iou_threshold(parser)
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=float,
        default=LesionRules.size_edges_cm3,
        metavar="CM3",
        help="the boundaries between size classes (default: %(default)s)",
    )
    parser.add_argument(
        "--surface-tolerance",
        type=float,
        default=SURFACE_TOLERANCE_MM,
        metavar="MM",
        help="the tolerance of normalised surface Dice (default: %(default)s)",
    )
    options.add_labels(parser)
    parser.add_argument(
        "--organs",
        nargs="*",
        metavar="NAME",
        help="the labels to report without lesion-level scores, or none (default: inferred from names and volumes)",
    )
    parser.add_argument("--ignore-label", type=int, metavar="VALUE", help="default: from dataset.json")
    parser.add_argument("--images", type=Path, metavar="DIR", help="the predicted scans (default: nnU-Net's input)")
    parser.add_argument("--predicted-only", action="store_true", help="skip references without a prediction")
    options.add_no_confidences(parser)
    options.add_workers(parser)


def get_scoring_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Convert the options of `add_scoring_arguments` to keyword arguments of `evaluate`."""
    names = ("labels", "organs", "ignore_label", "images", "predicted_only", "confidences", "workers")
    return {name: getattr(arguments, name) for name in names} | {
        "rules": LesionRules(arguments.iou_threshold, tuple(arguments.sizes)),
        "surface_tolerance_mm": arguments.surface_tolerance,
    }


def run(arguments: argparse.Namespace) -> None:
    from nnunetv2_mamba.evaluation.evaluate import evaluate
    from nnunetv2_mamba.evaluation.report import format_summary_table, format_threshold

    summary = evaluate(
        arguments.reference,
        arguments.prediction,
        arguments.output,
        folds=arguments.folds,
        overwrite=arguments.overwrite,
        **get_scoring_options(arguments),
    )
    options.print_table(*format_summary_table(summary))
    print(f"Means over cases, with 95% intervals. Lesions are detected at {format_threshold(arguments.iou_threshold)}.")
    print(f"Report: {arguments.output / 'report.html'}")
