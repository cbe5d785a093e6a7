"""`nnUNetv2_mamba demo`."""

import argparse
import functools
import time
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, help="a new directory (default: mamba_demo/DATE-TIME)")
    parser.add_argument("-tr", dest="trainer", default="PromptMambaTrainer", help="or CenterMambaSAMTrainer")


def run(arguments: argparse.Namespace) -> None:
    print("The demo's data are synthetic. It shows that the pipeline works, not how well it segments patients.")
    from nnunetv2_mamba.experiments.demo import NUM_TEST_CASES, run_demo

    output_directory = arguments.output or Path("mamba_demo", time.strftime("%Y%m%d-%H%M%S"))
    summary = run_demo(output_directory, arguments.trainer, functools.partial(print, flush=True))
    print(f"\nDice on {NUM_TEST_CASES} unseen synthetic phantoms:")
    for name, label in summary.labels.items():
        print(f"  {name}: {label.means['dice'].mean:.3f}")
    print(f"Overlay (reference cyan, prediction orange): {output_directory / 'overlay.png'}")
    print(f"Report: {output_directory / 'evaluation' / 'report.html'}")
    print(f"One phantom's lesions: {min(output_directory.glob('predictions/*/report.html'))}")
