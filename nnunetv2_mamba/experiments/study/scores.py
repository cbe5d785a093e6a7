"""Scores a study's predictions, and merges each model's folds and seeds case by case."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nnunetv2_mamba.evaluation.compare import compare
from nnunetv2_mamba.evaluation.evaluate import check_surface_tolerance, evaluate
from nnunetv2_mamba.evaluation.metrics import CaseScore
from nnunetv2_mamba.evaluation.regions import select_regions
from nnunetv2_mamba.evaluation.search import Calibration
from nnunetv2_mamba.evaluation.summary import METRICS, Summary
from nnunetv2_mamba.experiments.study.calibration import MASK_DIRECTORY_NAME, calibrate_model, find_organs
from nnunetv2_mamba.experiments.study.dataset import PreprocessedDataset
from nnunetv2_mamba.experiments.study.design import CALIBRATED, VALIDATION, Run, Study
from nnunetv2_mamba.experiments.study.inputs import ScanSet
from nnunetv2_mamba.io.discovery import find_images, find_scans
from nnunetv2_mamba.io.model_directory import get_dataset_directory
from nnunetv2_mamba.utils.errors import InputError


@dataclass(frozen=True)
class ScoredSet:
    """The scores of all models on one test set."""

    name: str
    summaries: dict[str, dict[int, list[Summary]]]  # by model and seed; one per fold, or one for all folds
    scans: dict[str, Path]  # each case's first channel, where it is available
    predictions: dict[str, dict[str, Path]]  # by model and case: those of the first seed and fold, for the figures
    calibrations: dict[str, dict[int, Calibration]] = field(default_factory=dict)  # by model and seed

    @property
    def baseline(self) -> Summary:
        """One summary of the first model. Its labels, organs and rules are those of all."""
        return self.list_summaries(next(iter(self.summaries)))[0]

    def list_summaries(self, model: str) -> list[Summary]:
        """List a model's summaries of all seeds and folds."""
        return [summary for summaries in self.summaries[model].values() for summary in summaries]

    def merge_runs(self, model: str) -> Summary:
        """Get a summary whose `cases` are averaged over a model's runs. Its aggregates are not updated."""
        summaries = self.list_summaries(model)
        return summaries[0].model_copy(update={"cases": average_repeated_cases(summaries)})


def check_scoring_options(study: Study, dataset: PreprocessedDataset, scoring: Mapping[str, Any]) -> None:
    """Reject now the keyword arguments in `scoring` that `evaluate` would reject after the training."""
    check_surface_tolerance(scoring.get("surface_tolerance_mm", 0))
    description = dataset.description
    regions = select_regions(scoring.get("labels"), description).regions or {}
    for name, values in regions.items():
        if description.label_values.isdisjoint(values):
            raise InputError(f"--labels gives {name!r} the values {list(values)}, none of which {study.dataset} has")
    if unknown := set(scoring.get("organs") or ()) - regions.keys():
        raise InputError(f"--organs names {min(unknown)}, but the labels are {', '.join(regions)}")


def average_repeated_cases(summaries: Sequence[Summary]) -> list[CaseScore]:
    """Average each case's scores over the runs that predicted it, so that a patient counts once in every test.

    Args:
        summaries: Results of `evaluate` with the same labels and rules.

    Returns:
        One score per case and label. Blank scores are skipped, and lesion counts can be fractional.
    """
    repeats = defaultdict(list)
    for summary in summaries:
        for score in summary.cases:
            repeats[score.case, score.label].append(score)

    def average_fields(rows: Sequence[Any], names: Sequence[str]) -> dict[str, Any]:
        columns = {name: [value for row in rows if (value := getattr(row, name)) is not None] for name in names}
        return {name: statistics.fmean(values) if values else None for name, values in columns.items()}

    return [
        replace(
            rows[0],
            **average_fields(rows, list(METRICS)),
            by_size=[
                replace(counts[0], **average_fields(counts, ["detected", "dice_sum"]))
                for counts in zip(*(row.by_size for row in rows), strict=True)
            ],
        )
        for rows in repeats.values()
    ]


def score_study(
    study: Study, dataset: PreprocessedDataset, scan_sets: Sequence[ScanSet], scoring: Mapping[str, Any]
) -> list[ScoredSet]:
    """Score every run. For the validation, this also writes each model's `scores` and each seed's `comparison`.

    Args:
        study: A study whose runs are complete.
        dataset: Its dataset.
        scan_sets: The scans that the runs have predicted.
        scoring: Keyword arguments of `evaluate`.

    Returns:
        The validation's scores, its calibrated scores if the study has them, then those of each of `scan_sets`.
    """
    validation = _score_validation(study, dataset, scoring)
    calibrated = [_score_calibrated(study, dataset, scoring, validation)] if study.calibrate else []
    return [
        validation,
        *calibrated,
        *(_score_scan_set(study, each, scoring, validation.baseline) for each in scan_sets),
    ]


def _score_validation(study: Study, dataset: PreprocessedDataset, scoring: Mapping[str, Any]) -> ScoredSet:
    summaries: dict[str, dict[int, list[Summary]]] = {name: {} for name in study.models}
    for seed in study.seeds:
        for name, model in study.models.items():
            directory = study.get_model_directory(model, seed)
            summary = evaluate(None, directory, directory / "scores", folds=study.folds, overwrite=True, **scoring)
            summaries[name][seed] = [summary]
        if len(summaries) > 1:
            results = {name: by_seed[seed][0] for name, by_seed in summaries.items()}
            compare(results, study.get_results_root(seed) / study.dataset / "comparison", overwrite=True)
    scans = {case: paths[0] for case, paths in dataset.find_raw_scans().items()}
    return ScoredSet(VALIDATION, summaries, scans, _find_predictions(study, Path("validation")))


def _score_calibrated(
    study: Study, dataset: PreprocessedDataset, scoring: Mapping[str, Any], validation: ScoredSet
) -> ScoredSet:
    organs, baseline = find_organs(study, dataset, scoring), validation.baseline
    images = get_dataset_directory("nnUNet_raw", study.dataset)
    options = {**scoring, "predicted_only": True, "organs": baseline.organs, "overwrite": True}
    if not options.get("images") and images and (images / "imagesTr").is_dir():
        options["images"] = images / "imagesTr"
    scored = ScoredSet(CALIBRATED, {}, validation.scans, {})
    for name, model in study.models.items():
        scored.summaries[name], scored.calibrations[name] = {}, {}
        for seed in study.seeds:
            directory = study.get_model_directory(model, seed)
            scored.calibrations[name][seed] = calibrate_model(study, directory, organs, scoring)
            masks = directory / MASK_DIRECTORY_NAME
            scored.summaries[name][seed] = [
                evaluate(baseline.reference, masks, directory / "calibrated_scores", **options)
            ]
            scored.predictions.setdefault(name, find_images(masks))
    return scored


def _score_scan_set(study: Study, scan_set: ScanSet, scoring: Mapping[str, Any], validation: Summary) -> ScoredSet:
    options = {**scoring, "predicted_only": True, "organs": validation.organs, "ignore_label": validation.ignore_label}
    options.pop("images", None)  # those of the validation
    if scan_set.labels:  # for a label that the dataset lacks, `evaluate` infers whether it is an organ
        is_known = scan_set.labels.keys() <= validation.labels.keys()
        organs = [label for label in validation.organs if label in scan_set.labels] if is_known else None
        options |= {"labels": scan_set.labels, "organs": organs}

    def score_run(run: Run) -> Summary:
        directory = scan_set.get_prediction_directory(study.get_fold_directory(run))
        return evaluate(scan_set.references, directory, images=scan_set.scans[run.fold], **options)

    summaries = {
        name: {seed: [score_run(Run(model, fold, seed)) for fold in study.folds] for seed in study.seeds}
        for name, model in study.models.items()
    }
    scans = {case: files[0] for path in scan_set.scans.values() for case, files in find_scans(path).items()}
    return ScoredSet(
        scan_set.name, summaries, scans, _find_predictions(study, scan_set.get_prediction_directory(Path()))
    )


def _find_predictions(study: Study, subdirectory: Path) -> dict[str, dict[str, Path]]:
    return {
        name: {
            case: path
            for fold in reversed(study.folds)
            for case, path in find_images(
                study.get_fold_directory(Run(model, fold, study.seeds[0])) / subdirectory
            ).items()
        }
        for name, model in study.models.items()
    }
