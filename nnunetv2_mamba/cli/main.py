"""The `nnUNetv2_mamba` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from nnunetv2_mamba.utils.errors import InputError

# Each command is the module of its name in this package, with `add_arguments(parser)` and `run(arguments)`.
# Only the chosen one is imported, so that --help is fast.
COMMANDS = {
    "demo": "train and predict on synthetic phantoms, through nnU-Net's own commands",
    "doctor": "check the installation, and optionally a dataset or a directory of scans",
    "convert": "convert a dataset from its publisher's layout to nnU-Net's",
    "add-prompts": "add an organ prompt channel to a dataset or to new scans",
    "plan": "override nnU-Net's plans with a preset and individual settings",
    "calibrate": "choose a model's threshold, minimum lesion size and organ contact from its validation",
    "segment": "find the lesions in image files or DICOM, and write masks, tables, pages and DICOM-SEG",
    "evaluate": "score predictions against references, voxel by voxel and lesion by lesion",
    "compare": "compare two or more results of `evaluate` on the same cases",
    "lesions": "list the lesions in predicted masks",
    "perturb": "write degraded copies of scans, for robustness tests",
    "study": "train models under one budget and compare them, with ablations, robustness and external test sets",
    "export": "write a trained model as an ONNX file, optionally quantised to int8",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status. `argv` defaults to the process's arguments."""
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(prog="nnUNetv2_mamba", description="Lesion segmentation tools for nnU-Net.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:
            module = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except (InputError, OSError) as error:
        print(f"nnUNetv2_mamba {arguments.command}: {error}", file=sys.stderr)
        return 1
