"""What a study consists of, and where its files are. `--help` reads this module, so it imports no numerical library."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nnunetv2_mamba.utils.errors import InputError

DEFAULT_TRAINERS = ("nnUNetTrainer", "UNetControlTrainer", "PromptMambaTrainer", "CenterMambaSAMTrainer")
VALIDATION = "validation"  # the name of the test set that every study has
CALIBRATED = "calibrated"  # the name of the same cases at held-out operating points


class Ablation(NamedTuple):
    """A table of variants. The paired tests compare with its first row."""

    title: str
    variants: dict[str, str]  # trainer: the row's name


ABLATIONS = {
    "components": Ablation(
        "Prompt-Mamba-AF's components",
        {
            "PromptMambaTrainer_baseline": "Baseline",
            "PromptMambaTrainer_plusPrompt": "+ prompt",
            "PromptMambaTrainer_plusMamba": "+ Mamba",
            "PromptMambaTrainer_plusCSA": "+ channel attention",
            "PromptMambaTrainer_plusSSA": "+ window attention",
            "PromptMambaTrainer": "+ boundary filter",
        },
    ),
    "prompts": Ablation(
        "Prompt-Mamba-AF's prompt",
        {
            "PromptMambaTrainer_noPrompt": "No prompt",
            "PromptMambaTrainer_randomPrompt": "Random prompt",
            "PromptMambaTrainer": "Anatomical prompt",
        },
    ),
    "centermamba": Ablation(
        "CenterMamba-SAM's modules",
        {
            "CenterMambaSAMTrainer_base": "Base",
            "CenterMambaSAMTrainer_plusA": "+ adapters",
            "CenterMambaSAMTrainer_plusAB": "+ prior synthesis",
            "CenterMambaSAMTrainer": "+ memory decoder",
        },
    ),
}


@dataclass(frozen=True)
class Budget:
    """The length of each training run: either `minutes` or `steps`."""

    minutes: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        values = [value for value in (self.minutes, self.steps) if value is not None]
        if len(values) != 1 or not 0 < values[0] < math.inf:
            raise InputError(f"either minutes or steps must be a finite number above 0, not {self}")

    def compute_progress(self, step_count: int, seconds: float) -> float:
        """Compute the fraction of the budget that `step_count` steps in `seconds` have used."""
        return step_count / self.steps if self.steps else seconds / 60 / (self.minutes or math.inf)


class Model(NamedTuple):
    """A trainer with its plans."""

    trainer: str
    plans: str


class Run(NamedTuple):
    """One training."""

    model: Model
    fold: int
    seed: int


@dataclass(frozen=True)
class Study:
    """The models to compare, and the conditions that they share.

    Attributes:
        dataset: A preprocessed dataset's number or name.
        output: The directory of the models and the report.
        budget: The length of each run.
        trainers: "TRAINER" or "TRAINER:PLANS" for each model. The first is the baseline.
        plans: The plans of the trainers that name none, and of the ablations.
        configuration: The configuration of all plans.
        folds: The folds to train.
        seeds: Each fold is trained once per seed.
        ablations: Keys of `ABLATIONS`. Their trainers are added.
        robustness: Also predict perturbed copies of the validation scans.
        external: The JSON files that describe external test sets.
        mirroring: Predict with test-time mirroring.
        device: "cpu", "mps", "cuda" for all visible GPUs, or "cuda:N" for one.
        calibrate: Also score the validation at operating points that were chosen on other cases.
        max_false_positives: The calibration's limit per scan. None calibrates for lesion F1.
    """

    dataset: str
    output: Path
    budget: Budget
    trainers: tuple[str, ...] = DEFAULT_TRAINERS
    plans: str = "nnUNetPlans"
    configuration: str = "3d_fullres"
    folds: tuple[int, ...] = (0,)
    seeds: tuple[int, ...] = (0,)
    ablations: tuple[str, ...] = ()
    robustness: bool = False
    external: tuple[Path, ...] = ()
    mirroring: bool = True
    device: str = "cuda"
    calibrate: bool = False
    max_false_positives: float | None = None

    def __post_init__(self) -> None:
        for name, values in {"folds": self.folds, "seeds": self.seeds}.items():
            if not values or min(values) < 0 or len(set(values)) < len(values):
                raise InputError(f"{name} must be distinct integers of 0 or more, not {list(values)}")
        if set(self.ablations) - ABLATIONS.keys():
            raise InputError(f"ablations must be among {', '.join(ABLATIONS)}, not {list(self.ablations)}")
        if self.max_false_positives is not None and not self.calibrate:
            raise InputError("--false-positives is the objective of --calibrate, which is not set")
        if not self.models:
            raise InputError("a study needs a trainer or an ablation")

    @property
    def models(self) -> dict[str, Model]:
        """The models by their names in the report, with the baseline first."""
        models = {}
        for text in [*self.trainers, *(trainer for key in self.ablations for trainer in ABLATIONS[key].variants)]:
            trainer, _, plans = text.partition(":")
            models[trainer if plans in ("", self.plans) else text] = Model(trainer, plans or self.plans)
        return models

    @property
    def runs(self) -> list[Run]:
        """Every training. Models vary fastest, so that a machine's drift affects all alike."""
        return [Run(model, fold, seed) for seed in self.seeds for fold in self.folds for model in self.models.values()]

    def get_results_root(self, seed: int) -> Path:
        """Get the nnUNet_results directory of a seed's models."""
        return self.output / f"seed_{seed}" if seed else self.output

    def get_model_directory(self, model: Model, seed: int) -> Path:
        """Get the directory in which nnU-Net stores a model. `dataset` must be the full name."""
        return self.get_results_root(seed) / self.dataset / f"{model.trainer}__{model.plans}__{self.configuration}"

    def get_fold_directory(self, run: Run) -> Path:
        """Get the directory of a run's checkpoints and predictions."""
        return self.get_model_directory(run.model, run.seed) / f"fold_{run.fold}"

    def describe_run(self, run: Run) -> str:
        """Describe a run, with its index in `runs`, for progress and error messages."""
        runs = self.runs
        return f"Run {runs.index(run)} of 0-{len(runs) - 1}: {':'.join(run.model)}, fold {run.fold}, seed {run.seed}"
