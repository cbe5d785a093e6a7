"""`nnUNetv2_mamba doctor`."""

import argparse
import textwrap
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", help="a dataset's number, name or directory, or a directory of new scans")
    parser.add_argument(
        "--dataset-json",
        type=Path,
        metavar="FILE",
        help="for new scans: the dataset.json of the model that will read them",
    )


def run(arguments: argparse.Namespace) -> int:
    from nnunetv2_mamba.experiments.installation import check_installation

    problem_count = 0
    for result in check_installation():
        problem_count += _print_result(f"{result.subject}: {result.state}", result.fix)
    if arguments.data:
        from nnunetv2_mamba.datasets.checks import check_folder
        from nnunetv2_mamba.datasets.raw import locate_dataset

        directory = locate_dataset(arguments.data)
        findings = check_folder(directory, arguments.dataset_json)
        for problem, fix in findings:
            problem_count += _print_result(problem, fix)
        if not findings:
            _print_result(f"Data: no problems in {directory}", None)
    return 1 if problem_count else 0


def _print_result(text: str, fix: str | None) -> bool:
    body = textwrap.indent(text if fix is None else f"{text}\nFix: {fix}", " " * 9).lstrip()
    print(f"{'ok' if fix is None else 'PROBLEM':9}{body}", flush=True)
    return fix is not None
