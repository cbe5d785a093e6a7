"""Paired comparison of evaluation results on the same cases."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

from nnunetv2_mamba.evaluation.metrics import CaseScore
from nnunetv2_mamba.evaluation.outputs import create_output_directory
from nnunetv2_mamba.evaluation.plots import plot_results, select_plotted_labels
from nnunetv2_mamba.evaluation.report import format_interval, format_number, write_page
from nnunetv2_mamba.evaluation.statistics import Estimate, adjust_holm, estimate_ratio, make_mean_term
from nnunetv2_mamba.evaluation.summary import (
    HEADLINE_METRICS,
    LESION_METRICS,
    LOWER_IS_BETTER,
    METRICS,
    Summary,
    group_scores,
    load_summary,
)
from nnunetv2_mamba.utils.errors import InputError, format_truncated_list
from nnunetv2_mamba.utils.files import write_csv

SIGNIFICANCE_LEVEL = 0.05
TOO_FEW_CASES = "too few cases to tell"
CONVENTIONS = {
    "Differences": "Each model minus the first, case by case. A case without the label counts once any model "
    "predicts it there; a model that correctly predicts nothing then gets the best score.",
    "Test": "Two-sided Wilcoxon signed-rank test on the cases that differ, with Holm's correction over the "
    f"models, not over labels or metrics. A verdict needs p < {SIGNIFICANCE_LEVEL} and an interval without 0.",
}
OUTPUT_SIGNATURES = {
    "comparison.csv": b"label,metric,model,baseline,cases,baseline_mean",
    "comparison.html": b"<title>Comparison with ",
    "comparison.png": None,
}


class Difference(NamedTuple):
    """A row of comparison.csv: one model against the baseline."""

    label: str
    metric: str
    model: str
    baseline: str
    cases: int
    baseline_mean: float | None
    model_mean: float | None
    difference: float | None
    low: float | None
    high: float | None
    p_value: float
    p_holm: float
    verdict: str
    prompt_is_oracle: bool  # for either model


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`."""

    rows: list[Difference]
    notes: list[str]

    def format_table(self) -> list[list[str]]:
        """Format the rows as text, headings first."""
        headings = ["Label", "Metric", "Model", "Cases", "Baseline", "Mean", "Difference", "95% interval", "p"]
        return [[*headings, "Verdict"]] + [
            [
                *(row.label, METRICS.get(row.metric, row.metric), row.model, str(row.cases)),
                *(format_number(row.baseline_mean), format_number(row.model_mean), format_number(row.difference, "+")),
                format_interval(Estimate(row.difference, row.low, row.high, row.cases), "+"),
                f"{row.p_holm:.2g}",
                row.verdict,
            ]
            for row in self.rows
        ]


def compare(
    results: Mapping[str, Summary | Path | str], output: Path | str | None = None, *, overwrite: bool = False
) -> Comparison:
    """Compare each result with the first, case by case.

    Args:
        results: Two or more results of `evaluate`, or their paths, by model name. The first is the baseline.
        output: A directory for comparison.csv, comparison.png and comparison.html. None writes nothing.
        overwrite: Replace the files of an earlier comparison in `output`.

    Returns:
        One row per label, metric and model other than the baseline. Organs get no lesion-level rows.

    Raises:
        InputError: If the results differ in their cases, references, detection threshold or size classes.
    """
    if len(results) < 2:
        raise InputError("a comparison needs two or more results, with different names")
    summaries = {
        name: result if isinstance(result, Summary) else load_summary(result) for name, result in results.items()
    }
    baseline = next(iter(summaries.values()))
    labels = _find_shared_labels(summaries)
    organs = set.intersection(*(set(summary.organs) for summary in summaries.values()))
    scores = {name: group_scores(summary.cases, "label") for name, summary in summaries.items()}
    rows: list[Difference] = []
    for label in labels:
        models = [sorted(model[label], key=lambda row: row.case) for model in scores.values()]
        _check_same_cases(dict(zip(summaries, models, strict=True)))
        for metric, terms in _make_paired_terms(models, baseline.rules.size_names, label in organs):
            if terms[0, :, 1].any():
                rows += _test_differences(label, metric, terms[:, terms[0, :, 1] > 0], summaries)
    comparison = Comparison(rows, _make_notes(summaries, labels, rows))

    with create_output_directory(output, overwrite, "compare", OUTPUT_SIGNATURES) as directory:
        if directory:
            plot = plot_results(
                {
                    label: {name: (scores[name][label], summaries[name].labels[label]) for name in summaries}
                    for label in select_plotted_labels({label: baseline.labels[label] for label in labels})
                },
                organs,
                oracle_models=[name for name, summary in summaries.items() if summary.prompt_is_oracle],
            )
            (directory / "comparison.png").write_bytes(plot)
            write_csv(directory / "comparison.csv", Difference._fields, rows)
            write_page(
                directory / "comparison.html",
                "comparison.html",
                baseline=next(iter(summaries)),
                table=comparison.format_table(),
                plot=plot,
                notes=comparison.notes,
                rules=baseline.rules,
                conventions=CONVENTIONS | baseline.conventions,
            )
    return comparison


def name_results(paths: Sequence[Path], names: Sequence[str] | None = None) -> dict[str, Path]:
    """Give stored results distinct model names.

    Args:
        paths: Result directories, or their summary.json files.
        names: One name per result. By default, the directory names, or the paths if those are not distinct.

    Returns:
        The paths by name, in order.
    """
    directory_names = [(path.parent if path.name == "summary.json" else path).resolve().name for path in paths]
    names = names or (directory_names if len(set(directory_names)) == len(paths) else [str(path) for path in paths])
    if not len(names) == len(set(names)) == len(paths):
        raise InputError(f"{len(paths)} results need {len(paths)} different --names, not {names}")
    return dict(zip(names, paths, strict=True))


def _find_shared_labels(summaries: dict[str, Summary]) -> list[str]:
    (baseline_name, baseline), *others = summaries.items()
    for name, summary in others:
        if summary.rules != baseline.rules:
            raise InputError(
                f"{baseline_name} was scored with {baseline.rules} but {name} with {summary.rules}; "
                "evaluate both with the same --iou-threshold and --sizes"
            )
    labels = [
        label
        for label, values in baseline.label_values.items()
        if all(summary.label_values.get(label) == values for _, summary in others)
    ]
    if not labels:
        details = "; ".join(f"{name} has {summary.label_values}" for name, summary in summaries.items())
        raise InputError(f"the results share no label ({details}); evaluate them with the same --labels")
    return labels


def _check_same_cases(models: dict[str, list[CaseScore]]) -> None:
    (baseline_name, baseline), *others = models.items()
    for name, rows in others:
        if unpaired := {row.case for row in rows} ^ {row.case for row in baseline}:
            raise InputError(
                f"{baseline_name} and {name} must contain the same cases, but only one has "
                f"{format_truncated_list(unpaired)}"
            )
        for pair in zip(baseline, rows, strict=True):
            first, second = ((row.reference_voxels, [size.lesions for size in row.by_size]) for row in pair)
            if first != second:
                raise InputError(
                    f"{baseline_name} and {name} were scored against different references for {pair[0].case}"
                )


def _make_paired_terms(
    models: list[list[CaseScore]], size_names: list[str], is_organ: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each metric's ratio terms, of shape (models, cases, 2). The denominators are equal for all models."""
    for metric in HEADLINE_METRICS:
        if not (is_organ and metric in LESION_METRICS):
            terms = np.array([[make_mean_term(getattr(row, metric)) for row in rows] for rows in models], float)
            # Dropping a case that is blank for one model would hide another model's false positive.
            terms[(terms[..., 1] == 0) & terms[..., 1].any(axis=0)] = (0 if metric in LOWER_IS_BETTER else 1, 1)
            yield metric, terms
    for index, name in enumerate([] if is_organ else size_names):
        counts = [[(row.by_size[index].detected, row.by_size[index].lesions) for row in rows] for rows in models]
        yield f"Lesion recall, {name}", np.array(counts, float)


def _test_differences(label: str, metric: str, terms: np.ndarray, summaries: dict[str, Summary]) -> list[Difference]:
    (baseline_name, baseline), *others = summaries.items()
    weights = terms[0, :, 1]
    means = (terms[..., 0].sum(axis=1) / weights.sum()).tolist()
    numerators = terms[1:, :, 0] - terms[0, :, 0]
    # Rounding keeps floating-point error from breaking ties.
    nonzero_differences = [values[values != 0] for values in (numerators / weights).round(12)]
    p_values = [float(stats.wilcoxon(values).pvalue) if len(values) > 1 else 1.0 for values in nonzero_differences]
    rows = []
    for (name, summary), mean, numerator, differences, p_value, p_holm in zip(
        others, means[1:], numerators, nonzero_differences, p_values, adjust_holm(p_values), strict=True
    ):
        paired = estimate_ratio(list(zip(numerator, weights, strict=True)))
        # The test is on ranks and the interval on the mean, so outliers can give them opposite signs.
        is_increase = np.sign(differences) @ stats.rankdata(np.abs(differences)) > 0
        min_p_holm = 2 * 0.5 ** (len(differences) or len(weights)) * len(others)
        if p_holm < SIGNIFICANCE_LEVEL and ((paired.low or 0) > 0 if is_increase else (paired.high or 0) < 0):
            verdict = "better" if is_increase != (metric in LOWER_IS_BETTER) else "worse"
        elif min_p_holm >= SIGNIFICANCE_LEVEL:
            verdict = TOO_FEW_CASES
        else:
            verdict = "no clear difference" if len(differences) else "identical"
        is_oracle = baseline.prompt_is_oracle or summary.prompt_is_oracle
        numbers = (means[0], mean, paired.mean, paired.low, paired.high, p_value, p_holm)
        rows.append(Difference(label, metric, name, baseline_name, len(weights), *numbers, verdict, is_oracle))
    return rows


def _make_notes(summaries: dict[str, Summary], labels: list[str], rows: list[Difference]) -> list[str]:
    notes = [f"{name}: {note}" for name, summary in summaries.items() for note in summary.notes]
    if omitted := {label for summary in summaries.values() for label in summary.labels} - {*labels}:
        notes.append(f"Omitted, as not every result has them with the same values: {format_truncated_list(omitted)}.")
    for label in labels:
        counts = {
            name: sum(row.hd95_is_penalty for row in summary.cases if row.label == label)
            for name, summary in summaries.items()
        }
        if any(counts.values()):
            notes.append(
                f"The HD95 of {label} includes empty-mask penalties (the image's diagonal). Cases with one: "
                f"{', '.join(f'{count} for {name}' for name, count in counts.items())}."
            )
    if any(row.verdict == TOO_FEW_CASES for row in rows):
        notes.append(
            f'"{TOO_FEW_CASES.capitalize()}" means that so few cases differ that p could not fall below '
            f"{SIGNIFICANCE_LEVEL} even if one model were better in all of them. That takes at least 6."
        )
    return notes
