"""The `compare` command."""

import argparse
from pathlib import Path

from nnunetv2_mamba.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "results",
        nargs="+",
        type=Path,
        metavar="RESULT",
        help="outputs of `evaluate`; the first is the baseline",
    )
    parser.add_argument("--names", nargs="+", metavar="NAME", help="one per result (default: directory names)")
    options.add_output(parser, "comparison.csv, comparison.png and comparison.html")


def run(arguments: argparse.Namespace) -> None:
    from nnunetv2_mamba.evaluation.compare import compare, name_results

    results = name_results(arguments.results, arguments.names)
    comparison = compare(results, arguments.output, overwrite=arguments.overwrite)
    print(f"Baseline: {next(iter(results))}")
    options.print_table(comparison.format_table(), comparison.notes)
    print(f"Report: {arguments.output / 'comparison.html'}" if arguments.output else "Pass -o to get the plot.")
