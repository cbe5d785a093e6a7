"""The `study` command."""

import argparse
import functools
from pathlib import Path

from nnunetv2_mamba.cli import evaluate, options
from nnunetv2_mamba.experiments.study.design import ABLATIONS, DEFAULT_TRAINERS, Budget, Study


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", help="a preprocessed dataset's number or name")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="a directory for the models and the report; a repeat resumes"
    )
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--minutes", type=float, help="the training time of each run")
    budget.add_argument("--steps", type=int, help="the number of steps of each run")
    parser.add_argument(
        "--trainers",
        nargs="+",
        metavar="TRAINER[:PLANS]",
        help=f"the first is the baseline (default without --ablations: {' '.join(DEFAULT_TRAINERS)})",
    )
    parser.add_argument("--plans", default=Study.plans, help="for trainers that name none (default: %(default)s)")
    parser.add_argument("--configuration", default=Study.configuration, help="default: %(default)s")
    parser.add_argument("--folds", nargs="+", type=int, default=Study.folds, help="default: 0")
    parser.add_argument("--seeds", nargs="+", type=int, default=Study.seeds, help="one run per fold and seed")
    parser.add_argument("--ablations", nargs="+", choices=ABLATIONS, default=(), help="add these tables' variants")
    parser.add_argument("--robustness", action="store_true", help="also score under noise, motion and masking")
    parser.add_argument(
        "--external", nargs="+", type=Path, default=(), metavar="JSON", help="descriptions of external test sets"
    )
    parser.add_argument("--calibrate", action="store_true", help="also score at held-out operating points")
    options.add_false_positives(parser)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: all visible GPUs, or else the CPU)")
    parser.add_argument("--disable_tta", action="store_true", help="predict without mirroring")
    parser.add_argument(
        "--run", dest="run_index", type=int, metavar="INDEX", help="only this run, such as $SLURM_ARRAY_TASK_ID"
    )
    parser.add_argument("--dry-run", action="store_true", help="check the arguments and list the runs")
    evaluate.add_scoring_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    import torch

    from nnunetv2_mamba.experiments.study.runner import run_study

    study = Study(
        arguments.dataset,
        arguments.output,
        Budget(arguments.minutes, arguments.steps),
        trainers=tuple(arguments.trainers or (() if arguments.ablations else DEFAULT_TRAINERS)),
        mirroring=not arguments.disable_tta,
        device=arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"),
        plans=arguments.plans,
        configuration=arguments.configuration,
        robustness=arguments.robustness,
        folds=tuple(arguments.folds),
        seeds=tuple(arguments.seeds),
        ablations=tuple(arguments.ablations),
        external=tuple(arguments.external),
        calibrate=arguments.calibrate,
        max_false_positives=arguments.false_positives,
    )
    scoring, log = evaluate.get_scoring_options(arguments), functools.partial(print, flush=True)
    if report := run_study(study, scoring, run_index=arguments.run_index, dry_run=arguments.dry_run, log=log):
        sections = report.sections[: 1 + study.calibrate]
        for table in (table for section in sections for table in section.tables + section.test_tables):
            print(f"\n{table.caption} {table.note}".rstrip())
            options.print_table([table.headings, *([cell.text for cell in row] for row in table.rows)])
        options.print_table([], report.notes)
        print(f"\nBaseline: {next(iter(study.models))}\nReport: {report.directory / 'report.html'}")
