"""Scores predictions against references, and writes the results and the report."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path

from nnunetv2_mamba.evaluation.cases import EvaluationSet, find_evaluation_set
from nnunetv2_mamba.evaluation.froc import FROC_CONVENTION, FrocCurve, compute_froc
from nnunetv2_mamba.evaluation.gallery import draw_gallery
from nnunetv2_mamba.evaluation.metrics import CaseScore, LesionScore
from nnunetv2_mamba.evaluation.organs import is_organ, is_organ_name
from nnunetv2_mamba.evaluation.outputs import create_output_directory
from nnunetv2_mamba.evaluation.plots import plot_froc_curves, plot_results, select_plotted_labels
from nnunetv2_mamba.evaluation.probability_files import ProbabilityReader, find_probability_reader
from nnunetv2_mamba.evaluation.report import write_page
from nnunetv2_mamba.evaluation.scoring import score_cases
from nnunetv2_mamba.evaluation.settings import SURFACE_TOLERANCE_MM, LesionRules
from nnunetv2_mamba.evaluation.summary import (
    CONVENTIONS,
    FORMAT_VERSION,
    Summary,
    compute_fold_spread,
    group_scores,
    summarize_labels,
)
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import write_csv

OUTPUT_SIGNATURES = {
    "summary.json": b'"nnunetv2-mamba evaluation"',
    "cases.csv": b"case,label,dice,iou,precision,recall,hd95_mm,lesion_precision",
    "lesions.csv": b"case,label,lesion,status,size,volume_cm3",
    "report.html": b"<title>Evaluation of ",
}
CASE_COLUMNS = [*(field.name for field in fields(CaseScore) if field.name != "by_size"), "hd95_is_penalty"]
LESION_COLUMNS = [name for name in LesionScore._fields if name != "interior_point_mm"]


def evaluate(
    reference: Path | str | None,
    prediction: Path | str,
    output: Path | str | None = None,
    *,
    rules: LesionRules | None = None,
    labels: Mapping[str, int | Iterable[int]] | None = None,
    organs: Collection[str] | None = None,
    surface_tolerance_mm: float = SURFACE_TOLERANCE_MM,
    ignore_label: int | None = None,
    images: Path | str | None = None,
    folds: Collection[int] | None = None,
    predicted_only: bool = False,
    confidences: bool = True,
    overwrite: bool = False,
    workers: int | None = None,
) -> Summary:
    """Score a directory of predictions, or the validation folds of a model.

    Args:
        reference: The directory of reference labels. For a model directory, None selects its dataset's labels.
        prediction: The directory of predictions, or a model directory in nnUNet_results.
        output: A directory for summary.json, cases.csv, lesions.csv and report.html. None writes nothing.
        rules: The detection threshold and size classes.
        labels: The value or values of each region to score. By default, those of dataset.json.
        organs: The labels for which lesion-level scores are not reported. By default they are inferred.
        surface_tolerance_mm: The tolerance of normalised surface Dice.
        ignore_label: The reference value of unannotated voxels. By default, that of dataset.json.
        images: The directory of scans, for the overlays and the oracle flag.
        folds: The folds of a model to use. By default, all that are validated.
        predicted_only: Skip references without a prediction, instead of raising an error.
        confidences: Read the .npz files beside the predictions, if there are any, for confidences and FROC curves.
        overwrite: Replace the files of an earlier evaluation in `output`.
        workers: The number of processes.

    Returns:
        The content of summary.json.

    Raises:
        InputError: If a file is missing, damaged or inconsistent with the others. Nothing is written then.

    Example:
        >>> evaluate("labelsTs", "predictions").labels["tumour"].means["dice"].mean
    """
    check_surface_tolerance(surface_tolerance_mm)
    rules = rules or LesionRules()
    prediction = Path(prediction).resolve()
    reference, images = (None if directory is None else Path(directory).resolve() for directory in (reference, images))
    evaluation_set = find_evaluation_set(
        reference,
        prediction,
        images=images,
        labels=labels,
        ignore_label=ignore_label,
        folds=folds,
        predicted_only=predicted_only,
    )
    with create_output_directory(output, overwrite, "evaluate", OUTPUT_SIGNATURES) as directory:
        reader = _find_reader(evaluation_set, organs) if confidences else None
        regions, scores, lesions, notes = score_cases(evaluation_set, rules, surface_tolerance_mm, reader, workers)
        scores = _mark_organs(scores, organs)
        curves = _compute_curves(scores, lesions) if reader and not notes else {}
        by_label = summarize_labels(scores, rules)
        by_fold = {fold: summarize_labels(rows, rules) for fold, rows in sorted(group_scores(scores, "fold").items())}
        absent_labels = [name for name in regions if not by_label[name].reference_lesions]
        summary = Summary(
            format="nnunetv2-mamba evaluation",
            format_version=FORMAT_VERSION,
            reference=str(evaluation_set.reference_directory),
            prediction=str(prediction),
            prompt_is_oracle=evaluation_set.prompt_is_oracle,
            notes=evaluation_set.notes + notes + [f"No reference contains label {name}." for name in absent_labels],
            rules=rules,
            conventions=CONVENTIONS | ({"FROC": FROC_CONVENTION} if curves else {}),
            label_values=regions,
            ignore_label=evaluation_set.ignore_label,
            labels=by_label,
            over_folds=compute_fold_spread(by_fold),
            folds=by_fold,
            sources={source: summarize_labels(rows, rules) for source, rows in group_scores(scores, "source").items()},
            cases=scores,
            surface_tolerance_mm=surface_tolerance_mm,
            froc=curves,
        )
        if directory:
            _write_results(directory, evaluation_set, summary, lesions, workers)
    return summary


def check_surface_tolerance(surface_tolerance_mm: float) -> None:
    """Reject a tolerance of normalised surface Dice that is negative or not finite."""
    if not 0 <= surface_tolerance_mm < math.inf:
        raise InputError(f"the surface tolerance must be finite and at least 0 mm, not {surface_tolerance_mm}")


def _find_reader(evaluation_set: EvaluationSet, organs: Collection[str] | None) -> ProbabilityReader | None:
    """Datasets of organs alone have the largest probability files, and no lesions that would use them."""
    labels = evaluation_set.selection.regions or {}
    if all(is_organ_name(label) if organs is None else label in organs for label in labels):
        return None
    return find_probability_reader([case.prediction for case in evaluation_set.cases])


def _compute_curves(scores: list[CaseScore], lesions: list[LesionScore]) -> dict[str, FrocCurve]:
    return {
        label: curve
        for label, rows in group_scores(scores, "label").items()
        if not rows[0].is_organ and (curve := compute_froc([row for row in lesions if row.label == label], len(rows)))
    }


def _mark_organs(scores: list[CaseScore], organs: Collection[str] | None) -> list[CaseScore]:
    by_label = group_scores(scores, "label")
    if organs is None:
        organs = [label for label, rows in by_label.items() if is_organ(label, rows)]
    elif unknown := set(organs) - by_label.keys():
        raise InputError(
            f"--organs names {format_truncated_list(unknown)}, but the labels are {format_truncated_list(by_label, 20)}"
        )
    return [replace(score, is_organ=score.label in organs) for score in scores]


def _write_results(
    directory: Path,
    evaluation_set: EvaluationSet,
    summary: Summary,
    lesions: list[LesionScore],
    num_workers: int | None,
) -> None:
    organs, scores = summary.organs, group_scores(summary.cases, "label")
    plotted = {label: summary.label_values[label] for label in select_plotted_labels(summary.labels)}
    overlays, notes = draw_gallery(evaluation_set, plotted, summary.cases, lesions, num_workers)
    summary.notes += notes
    write_page(
        directory / "report.html",
        "evaluation.html",
        name=Path(summary.prediction).name,
        summary=summary,
        notes=summary.notes,
        rules=summary.rules,
        conventions=summary.conventions,
        organs=organs,
        plotted_labels=plotted,
        plot=plot_results({label: {"": (scores[label], summary.labels[label])} for label in plotted}, organs),
        froc_plot=plot_froc_curves(summary.froc) if summary.froc else None,
        overlays=overlays,
    )
    (directory / "summary.json").write_text(summary.model_dump_json(indent=1), encoding="utf-8")
    write_csv(directory / "cases.csv", CASE_COLUMNS, summary.cases)
    write_csv(directory / "lesions.csv", LESION_COLUMNS, lesions)
