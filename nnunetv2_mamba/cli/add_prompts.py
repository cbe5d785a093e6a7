"""The `add-prompts` command."""

import argparse
import shlex
from pathlib import Path

from nnunetv2_mamba.cli import options
from nnunetv2_mamba.cli.convert import print_dataset_notes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", help="a dataset's number, name or directory, or a directory of new scans")
    output = parser.add_mutually_exclusive_group(required=True)
    output.add_argument("-d", dest="number", type=int, help="for a dataset: the number of its prompted copy")
    output.add_argument("-o", dest="output", type=Path, help="for new scans: the directory for their prompted copy")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--masks",
        type=Path,
        metavar="DIR",
        help="another tool's organ masks: <case>.nii.gz, or <case>/<organ>.nii.gz as TotalSegmentator writes",
    )
    source.add_argument(
        "--out-of-fold",
        type=Path,
        metavar="MODEL",
        help="a model directory in nnUNet_results; uses its folds' validation predictions",
    )
    source.add_argument(
        "--oracle",
        type=Path,
        nargs="?",
        const=True,
        metavar="DIR",
        help="use the ground truth (the dataset's, or that in DIR); results are marked as an oracle's",
    )
    parser.add_argument(
        "--organ",
        nargs="+",
        action="extend",
        help="the structures or label values that make up the organ (default: all the foreground)",
    )
    parser.add_argument("--name", help="the NAME in the new dataset's directory, Dataset004_NAME")
    options.add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    from nnunetv2_mamba.datasets import raw
    from nnunetv2_mamba.datasets.prompts import PromptSource, add_prompts_to_dataset, add_prompts_to_scans, locate_input

    organs = arguments.organ or ()
    if arguments.masks:
        source = PromptSource("masks", arguments.masks, organs)
    elif arguments.out_of_fold:
        source = PromptSource("out-of-fold", arguments.out_of_fold, organs)
    else:
        source = PromptSource("oracle", None if arguments.oracle is True else arguments.oracle, organs)
    directory = locate_input(arguments.input, is_dataset=arguments.output is None)
    if arguments.output:
        notes = add_prompts_to_scans(directory, source, arguments.output, arguments.workers)
        print(f"Wrote {shlex.quote(str(arguments.output))}", *notes, sep="\n")
    else:
        dataset = raw.read_dataset(directory)
        title = arguments.name or f"{dataset.title}_{'oracle' if arguments.oracle else 'prompted'}"
        destination = raw.make_dataset_path(arguments.number, title)
        notes = add_prompts_to_dataset(dataset, source, destination, arguments.workers)
        print_dataset_notes(destination, arguments.number, notes)
