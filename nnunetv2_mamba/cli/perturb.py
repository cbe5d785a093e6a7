"""The `perturb` command."""

import argparse
from dataclasses import fields
from pathlib import Path

from nnunetv2_mamba.cli import options
from nnunetv2_mamba.evaluation.settings import DEGRADATIONS, Degradation

SETTING_HELP = {
    "seed": "the same seed gives the same copies",
    "sigma": "noise: standard deviation, as a fraction of the intensity range",
    "motion_mm": "motion: length of the superior-inferior movement",
    "boxes": "masking: the number of masked boxes",
    "box_side": "masking: a box's side, as a fraction of the scan's size",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scans", type=Path, metavar="SCAN_DIR", help="scans, named as for nnUNetv2_predict")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="a new directory; gets one subdirectory per kind"
    )
    parser.add_argument("--kinds", nargs="+", choices=DEGRADATIONS, default=DEGRADATIONS, help="default: all")
    for name, description in SETTING_HELP.items():
        default = getattr(Degradation, name)
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(default), default=default, help=f"{description} (default: {default})")
    parser.add_argument(
        "--window",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="the intensity range, e.g. a CT window (default: each scan's 0.5th to 99.5th percentile)",
    )
    parser.add_argument(
        "--prompt-channel",
        type=int,
        metavar="N",
        help="a mask channel to copy unchanged (default: from prompts.json or dataset.json)",
    )
    options.add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    from nnunetv2_mamba.evaluation.perturb import perturb

    directories = perturb(
        arguments.scans,
        arguments.output,
        arguments.kinds,
        Degradation(**{field.name: getattr(arguments, field.name) for field in fields(Degradation)}),
        prompt_channel=arguments.prompt_channel,
        workers=arguments.workers,
    )
    for directory in directories.values():
        print(f"Wrote {directory}")
