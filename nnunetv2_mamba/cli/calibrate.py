"""The `calibrate` command."""

import argparse
from pathlib import Path

from nnunetv2_mamba.cli import options
from nnunetv2_mamba.evaluation.checkpoints import FINAL_CHECKPOINT
from nnunetv2_mamba.evaluation.settings import Objective

HEADINGS = {
    "lesion_f1": "Lesion F1",
    "lesion_recall": "Lesion recall",
    "false_positives": "False positives per scan",
    "dice": "Dice",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL_DIR", help="a model whose folds were validated with --npz")
    options.add_false_positives(parser)
    options.add_iou_threshold(parser)
    parser.add_argument(
        "--organs", nargs="*", metavar="NAME", help="the labels that are not lesions (default: inferred)"
    )
    parser.add_argument("--folds", nargs="+", type=int, help="the folds to use (default: all validated)")
    parser.add_argument("--reference", type=Path, metavar="DIR", help="the reference labels (default: the dataset's)")
    parser.add_argument(
        "--checkpoint", default=FINAL_CHECKPOINT, help="the checkpoint that was validated (default: %(default)s)"
    )
    parser.add_argument("-o", "--output", type=Path, help="a new directory for the held-out calibrated masks")
    parser.add_argument("--dry-run", action="store_true", help="print the operating point without storing it")
    options.add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    from nnunetv2_mamba.evaluation.calibrate import calibrate
    from nnunetv2_mamba.evaluation.report import format_interval, format_number, format_threshold

    result = calibrate(
        arguments.model,
        arguments.output,
        objective=Objective(arguments.iou_threshold, arguments.false_positives),
        organs=arguments.organs,
        folds=arguments.folds,
        reference=arguments.reference,
        checkpoint_name=arguments.checkpoint,
        dry_run=arguments.dry_run,
        workers=arguments.workers,
    )
    rows = [["Label", "Masks", *HEADINGS.values()]]
    for label in result.criteria:
        for title, scores in {"uncalibrated": result.uncalibrated, "calibrated": result.calibrated}.items():
            estimates = [getattr(scores[label], metric) for metric in HEADINGS]
            rows.append([label, title, *(f"{format_number(each.mean)} {format_interval(each)}" for each in estimates)])
    options.print_table(rows, result.notes)
    print(
        f"Held-out scores with 95% intervals. Lesion F1 and recall are pooled over lesions, which are detected at "
        f"{format_threshold(arguments.iou_threshold)}.\n\nOperating point, chosen on all cases:"
    )
    for label, criteria in result.criteria.items():
        print(f"  {label}: {criteria}")
    print("Not stored (--dry-run)." if arguments.dry_run else f"Stored in {arguments.model / 'plans.json'}")
