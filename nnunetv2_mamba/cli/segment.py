"""`nnUNetv2_mamba segment`."""

import argparse
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnunetv2_mamba.cli import options
from nnunetv2_mamba.datasets.layouts import LAYOUTS

if TYPE_CHECKING:
    from nnunetv2_mamba.inference.segmentation.results import SegmentedCase


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a trained model's directory or exported zip file")
    parser.add_argument(
        "source",
        type=Path,
        metavar="INPUT",
        help="an image file, a DICOM directory or zip file, or a directory of cases",
    )
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("-o", "--output", type=Path, help="a new directory, or that of an earlier run to continue it")
    mode.add_argument(
        "--list", action="store_true", help="only print each case's name, path and series; paths can identify patients"
    )
    parser.add_argument(
        "--keep-names", action="store_true", help="name cases after their files, not by pseudonyms, and print paths"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace out-of-date results even if they were edited")
    options.add_labels(parser)

    inputs = parser.add_argument_group("input")
    repeatable: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    inputs.add_argument(
        "--image", metavar="CHANNEL=PATTERN", help="as in `convert patterns`: 'FLAIR={case}/flair.nii.gz'", **repeatable
    )
    inputs.add_argument("--layout", choices=LAYOUTS, help="use the patterns of a dataset that `convert` knows")
    inputs.add_argument(
        "--series",
        metavar="[CHANNEL=]SERIES",
        help="a DICOM series' ID, number or part of its description",
        **repeatable,
    )
    inputs.add_argument("--masks", type=Path, help="organ masks for a prompted model: a directory, or one case's file")
    inputs.add_argument("--organ", metavar="ORGAN", help="its values or structure names in the masks", **repeatable)
    inputs.add_argument("--oracle", action="store_true", help="accept ground truth as --masks, and mark the results")

    model = parser.add_argument_group("model")
    model.add_argument("-c", "--configuration", help="selects among several models in MODEL, such as 3d_fullres")
    model.add_argument("-f", "--folds", nargs="+", metavar="FOLD", help="default: all that have the checkpoint")
    model.add_argument("-chk", "--checkpoint", default="checkpoint_final", help="default: %(default)s")
    model.add_argument("-device", "--device", help="cpu, cuda, cuda:N or mps (default: a CUDA GPU if there is one)")
    model.add_argument("--disable_tta", "--disable-tta", action="store_true", help="skip the mirrored passes")
    model.add_argument("--uncalibrated", action="store_true", help="ignore the operating point that `calibrate` stored")


def run(arguments: argparse.Namespace) -> int:
    """Segment or list the cases, and return 1 if any failed."""
    from nnunetv2_mamba import segment

    cases = segment(
        arguments.model,
        arguments.source,
        arguments.output,
        images=arguments.image,
        layout=arguments.layout,
        series=arguments.series,
        masks=arguments.masks,
        organs=arguments.organ,
        oracle=arguments.oracle,
        labels=arguments.labels,
        configuration=arguments.configuration,
        folds=arguments.folds,
        checkpoint=arguments.checkpoint,
        device=arguments.device,
        use_mirroring=not arguments.disable_tta,
        use_operating_point=not arguments.uncalibrated,
        keep_names=arguments.keep_names,
        overwrite=arguments.overwrite,
        on_result=_print_source if arguments.list else _print_outcome,
    )
    counts = Counter(case.status for case in cases)
    print(f"Cases: {', '.join(f'{count} {status}' for status, count in counts.items())}.")
    if counts["segmented"] or counts["skipped"]:
        print("Open <case>/report.html in the output directory.")
    if not (arguments.list or arguments.keep_names):
        print("The names are pseudonyms. For each case's path, repeat the command with --list instead of -o.")
    return int(counts["failed"] > 0)


def _print_outcome(case: "SegmentedCase") -> None:
    if case.error:
        print(_escape(f"{case.name}: FAILED: {case.error}"), file=sys.stderr, flush=True)
        return
    summary = "; ".join(
        f"{burden.label}: {burden.lesions} found, {burden.total_cm3:.4g} cm3" for burden in case.burdens
    )
    suffix = " (finished earlier)" if case.status == "skipped" else ""
    print(_escape("\n    ".join([f"{case.name}: {summary}{suffix}", *case.notes])), flush=True)


def _print_source(case: "SegmentedCase") -> None:
    print(_escape("\n    ".join([f"{case.name}\t{case.source}", *case.notes, *filter(None, [case.error])])))


def _escape(text: str) -> str:
    """Escape what standard output cannot encode, such as a file name that is not valid UTF-8."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
