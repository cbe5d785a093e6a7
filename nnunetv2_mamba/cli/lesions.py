"""The `lesions` command."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from nnunetv2_mamba.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("masks", type=Path, metavar="MASKS", help="a label map, or a directory of them")
    options.add_output(parser, "lesions.csv and burden.csv (default: print both)")
    options.add_labels(parser)
    options.add_no_confidences(parser)
    options.add_workers(parser)


def run(arguments: argparse.Namespace) -> None:
    from nnunetv2_mamba.evaluation.burden import Burden
    from nnunetv2_mamba.evaluation.confidences import tabulate_lesions

    table = tabulate_lesions(
        arguments.masks,
        arguments.output,
        labels=arguments.labels,
        confidences=arguments.confidences,
        overwrite=arguments.overwrite,
        workers=arguments.workers,
    )
    if not arguments.output:
        options.print_table([table.columns, *(_format_row(vars(row).values()) for row in table.lesions)])
        print()
    options.print_table([Burden._fields, *map(_format_row, table.burdens)], table.notes)
    if arguments.output:
        print(f"Every lesion: {arguments.output / 'lesions.csv'}")


def _format_row(row: Iterable[object]) -> list[str]:
    return [f"{cell:.5g}" if isinstance(cell, float) else "n/a" if cell is None else str(cell) for cell in row]
