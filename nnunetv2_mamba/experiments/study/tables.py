"""The report's tables, as text that both HTML and LaTeX show."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nnunetv2_mamba.evaluation.compare import Comparison
from nnunetv2_mamba.evaluation.report import format_interval, format_number
from nnunetv2_mamba.evaluation.statistics import Estimate, estimate_mean, estimate_ratio
from nnunetv2_mamba.evaluation.summary import LESION_METRICS, METRICS
from nnunetv2_mamba.experiments.study.design import Ablation, Study
from nnunetv2_mamba.experiments.study.records import read_record
from nnunetv2_mamba.experiments.study.scores import ScoredSet, average_repeated_cases

TABLE_METRICS = ("dice", "iou", "precision", "recall", "hd95_mm", "nsd", "lesion_f1", "false_positives")
CALIBRATION_METRICS = ("dice", "lesion_f1", "false_positives")
ROBUSTNESS_METRICS = ("dice", "hd95_mm")
COSTS = {"parameters_millions": "Parameters (M)", "gflops": "GFLOPs", "steps": "Steps", "minutes": "Training (min)"}
PENALTY_NOTE = "* includes the empty-mask penalty, which is the image's diagonal."


class Cell(NamedTuple):
    """A value, and the smaller text below it that only HTML shows."""

    text: str
    detail: str = ""


@dataclass(frozen=True)
class Table:
    """Rows of cells. The first `text_column_count` columns are aligned left."""

    caption: str
    headings: list[str]
    rows: list[list[Cell]]
    text_column_count: int = 1

    @property
    def note(self) -> str:
        """The explanation of the table's markers, if it has any."""
        has_penalty = any(cell.text.endswith("*") for row in self.rows for cell in row[self.text_column_count :])
        return PENALTY_NOTE if has_penalty else ""


@dataclass(frozen=True)
class Result:
    """One model's scores for one label of one test set."""

    estimates: dict[str, Estimate]  # by key of `METRICS`, or by heading for a size class
    costs: dict[str, float | None]  # by key of `COSTS`: the mean over the model's runs
    case_count: int
    dice_sd_over_seeds: float | None
    hd95_penalties: int
    prompt_is_oracle: bool

    def format_metric(self, metric: str) -> Cell:
        """Format an estimate with its interval."""
        estimate, marker = self.estimates[metric], "*" if metric == "hd95_mm" and self.hd95_penalties else ""
        return Cell(format_number(estimate.mean) + marker, format_interval(estimate))

    def format_cost(self, key: str) -> Cell:
        """Format an entry of `costs`."""
        value = self.costs[key]
        return Cell("n/a" if value is None else f"{value:.{0 if key == 'steps' else 2}f}")

    def format_name(self, name: str) -> Cell:
        """Format a row's name, with a marker that stays on it when the table is copied."""
        return Cell(f"{name} (oracle prompt)" if self.prompt_is_oracle else name)


def compute_result(study: Study, scored: ScoredSet, model: str, label: str) -> Result:
    """Aggregate a model's scores over cases.

    Args:
        study: The study.
        scored: One of its test sets.
        model: A key of `study.models`.
        label: One of the test set's labels. An organ gets no lesion-level estimates.

    Returns:
        The estimates, with intervals over cases.
    """
    summaries, is_organ = scored.list_summaries(model), label in scored.baseline.organs
    rows = [row for row in average_repeated_cases(summaries) if row.label == label]
    estimates = {
        metric: estimate_mean(getattr(row, metric) for row in rows)
        for metric in TABLE_METRICS
        if not (is_organ and metric in LESION_METRICS)
    }
    for title, field in {} if is_organ else {"Lesion Dice": "dice_sum", "Lesion recall": "detected"}.items():
        for index, size in enumerate(scored.baseline.rules.size_names):
            terms = [(getattr(row.by_size[index], field), row.by_size[index].lesions) for row in rows]
            estimates[f"{title}, {size}"] = estimate_ratio(terms)
    seed_dice = [
        estimate_mean(row.dice for row in average_repeated_cases(by_fold) if row.label == label).mean
        for by_fold in scored.summaries[model].values()
    ]
    means = [mean for mean in seed_dice if mean is not None]
    return Result(
        estimates,
        _average_costs(study, model),
        len(rows),
        statistics.stdev(means) if len(means) > 1 else None,
        sum(summary.labels[label].hd95_penalties or 0 for summary in summaries),
        any(summary.prompt_is_oracle for summary in summaries),
    )


def make_result_tables(title: str, results: Mapping[str, Result]) -> list[Table]:
    """Make the model-by-metric table of a label and, unless it is an organ, the table by lesion size.

    Args:
        title: The test set and the label.
        results: The label's results by model.

    Returns:
        One or two tables.
    """
    first = next(iter(results.values()))
    metrics, sizes = ([key for key in first.estimates if (key in METRICS) == is_mean] for is_mean in (True, False))
    has_seeds = any(result.dice_sd_over_seeds is not None for result in results.values())
    headings = ["Model", *map(METRICS.__getitem__, metrics), *["Dice SD over seeds"] * has_seeds]
    rows = [
        [
            result.format_name(name),
            *map(result.format_metric, metrics),
            *[Cell(format_number(result.dice_sd_over_seeds))] * has_seeds,
            *map(result.format_cost, COSTS),
        ]
        for name, result in results.items()
    ]
    table = Table(f"{title}: means over {first.case_count} case(s).", [*headings, *COSTS.values()], rows)
    size_rows = [[result.format_name(name), *map(result.format_metric, sizes)] for name, result in results.items()]
    return [table, Table(f"{title}: by lesion size.", ["Model", *sizes], size_rows)] if sizes else [table]


def make_ablation_table(ablation: Ablation, label: str, results: Mapping[str, Result]) -> Table:
    """Make an ablation's table from the validation `results` of `label`, by model."""
    metrics, costs = [key for key in TABLE_METRICS if key in next(iter(results.values())).estimates], list(COSTS)[:2]
    rows = [
        [result.format_name(name), *map(result.format_metric, metrics), *map(result.format_cost, costs)]
        for name, result in ((name, results[trainer]) for trainer, name in ablation.variants.items())
    ]
    headings = ["Variant", *(METRICS[key] for key in metrics), *(COSTS[key] for key in costs)]
    return Table(f"Ablation of {ablation.title}, {label}.", headings, rows)


def make_robustness_table(label: str, results: Mapping[str, Mapping[str, Result]]) -> Table:
    """Make the table of `label` under each perturbation, from `results` by condition and model, "clean" first."""
    clean, rows = results["clean"], []
    for model in clean:
        row = [clean[model].format_name(model)]
        for metric in ROBUSTNESS_METRICS:
            for condition, by_model in results.items():
                cell = by_model[model].format_metric(metric)
                before, after = (each[model].estimates[metric].mean for each in (clean, by_model))
                if metric == "dice" and condition != "clean" and before is not None and after is not None:
                    cell = cell._replace(text=f"{cell.text} ({format_number(after - before, '+')})")
                row.append(cell)
        rows.append(row)
    headings = ["Model", *(f"{METRICS[metric]}, {condition}" for metric in ROBUSTNESS_METRICS for condition in results)]
    return Table(f"Robustness, {label}. In parentheses: the change from the clean scans.", headings, rows)


def make_calibration_table(label: str, uncalibrated: Mapping[str, Result], calibrated: Mapping[str, Result]) -> Table:
    """Make the table of `label` with and without calibration, from both sets of results by model."""
    conditions = {"uncalibrated": uncalibrated, "calibrated": calibrated}
    metrics = [metric for metric in CALIBRATION_METRICS if metric in next(iter(calibrated.values())).estimates]
    columns = [(metric, condition) for metric in metrics for condition in conditions]
    rows = [
        [
            result.format_name(model),
            *(conditions[condition][model].format_metric(metric) for metric, condition in columns),
        ]
        for model, result in calibrated.items()
    ]
    headings = ["Model", *(f"{METRICS[metric]}, {condition}" for metric, condition in columns)]
    return Table(f"Calibration, {label}.", headings, rows)


def make_operating_point_table(scored: ScoredSet) -> Table:
    """Make the table of the operating point that is stored with each model and seed of the calibrated set."""
    rows = [
        [Cell(str(value)) for value in (model, seed, label, criteria)]
        for model, by_seed in scored.calibrations.items()
        for seed, calibration in by_seed.items()
        for label, criteria in calibration.criteria.items()
    ]
    caption = "The stored operating points, which all validation cases chose. The scores use held-out ones."
    return Table(caption, ["Model", "Seed", "Label", "Criteria"], rows, 4)


def make_test_table(title: str, comparison: Comparison) -> Table:
    """Make the table of a comparison's paired tests."""
    headings, *rows = comparison.format_table()
    oracle = " Oracle prompts." if any(row.prompt_is_oracle for row in comparison.rows) else ""
    caption = f"{title}: paired tests against {comparison.rows[0].baseline}. HD95 includes any penalties.{oracle}"
    return Table(caption, headings, [list(map(Cell, row)) for row in rows], 3)


def _average_costs(study: Study, model: str) -> dict[str, float | None]:
    runs = [run for run in study.runs if run.model == study.models[model]]
    records = [read_record(study.get_fold_directory(run)) for run in runs]
    costs = {}
    for key, field, unit in zip(COSTS, ["parameters", "flops", "steps", "seconds"], [1e6, 1e9, 1, 60], strict=True):
        values = [value for record in records if (value := getattr(record, field, None)) is not None]
        costs[key] = statistics.fmean(values) / unit if values else None
    return costs
