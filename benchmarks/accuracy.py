"""`nnUNetv2_mamba study` on the trainers of docs/accuracy.md: python -m benchmarks.accuracy 3 --minutes 20 -o study"""

import sys

from nnunetv2_mamba.cli.main import main as run_mamba_command
from nnunetv2_mamba.experiments.installation import TRAINERS

# The user's options come later and override these. --plans ends the list of trainers, before the dataset.
DEFAULT_OPTIONS = ["--trainers", "nnUNetTrainer", "nnUNetTrainerAdam1en3", *TRAINERS, "--plans", "nnUNetPlans"]


def main(argv: list[str] | None = None) -> int:
    return run_mamba_command(["study", *DEFAULT_OPTIONS, *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    sys.exit(main())
