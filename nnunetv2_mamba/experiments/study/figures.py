"""Selects the slices that the report shows for every model."""

from pathlib import Path
from typing import NamedTuple

from nnunetv2_mamba.evaluation.cases import Case, get_length_unit
from nnunetv2_mamba.evaluation.gallery import draw_side_by_side
from nnunetv2_mamba.experiments.study.scores import ScoredSet
from nnunetv2_mamba.io.discovery import find_images


class Figure(NamedTuple):
    """One slice, with a panel for the reference and one for each model."""

    caption: str
    panels: list[tuple[str, bytes]]  # a title and a PNG file's content


def draw_figures(scored: ScoredSet) -> list[Figure]:
    """Draw the cases with the largest, median and smallest reference, so that no model's score selects them.

    Args:
        scored: A test set. Its first label that is no organ is drawn, or else its first label.

    Returns:
        Up to three figures.
    """
    baseline, models = scored.baseline, list(scored.predictions)
    label = min(baseline.labels, key=lambda name: name in baseline.organs)
    dice = {
        model: {row.case: row.dice for each in summaries[::-1] for row in each.cases if row.label == label}
        for model, summaries in ((model, next(iter(scored.summaries[model].values()))) for model in models)
    }
    rows = [row for row in scored.merge_runs(models[0]).cases if row.label == label and row.reference_voxels]
    names = [row.case for row in sorted(rows, key=lambda row: -row.reference_cm3)]
    references, figures = find_images(Path(baseline.reference)), []
    for name in dict.fromkeys(names[:1] + names[len(names) // 2 :][:1] + names[-1:]):
        cases = [
            Case(name, references[name], scored.predictions[model][name], scored.scans.get(name), None, None)
            for model in models
        ]
        position, images = draw_side_by_side(
            cases, baseline.label_values[label], baseline.ignore_label, get_length_unit(references[name])
        )
        titles = ["Reference", *(f"{model}: Dice {dice[model][name]:.3f}" for model in models)]
        figures.append(Figure(f"{name}, {label}, {position}", list(zip(titles, images, strict=True))))
    return figures
