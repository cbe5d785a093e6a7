"""Writes a study's report as HTML, CSV and LaTeX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nnunetv2_mamba.evaluation.compare import CONVENTIONS as TEST_CONVENTIONS
from nnunetv2_mamba.evaluation.compare import Comparison, Difference, compare
from nnunetv2_mamba.evaluation.outputs import create_output_directory
from nnunetv2_mamba.evaluation.report import write_page
from nnunetv2_mamba.evaluation.settings import DEGRADATIONS, Degradation
from nnunetv2_mamba.experiments.study import tables
from nnunetv2_mamba.experiments.study.design import ABLATIONS, CALIBRATED, VALIDATION, Study
from nnunetv2_mamba.experiments.study.figures import Figure, draw_figures
from nnunetv2_mamba.experiments.study.latex import format_latex_table
from nnunetv2_mamba.experiments.study.records import read_record
from nnunetv2_mamba.experiments.study.scores import ScoredSet
from nnunetv2_mamba.experiments.study.tables import Result, Table
from nnunetv2_mamba.utils.files import write_csv

LATEX_HEADER = "% Tables of nnUNetv2_mamba study. They need the packages booktabs and graphicx.\n"
OUTPUT_SIGNATURES = {
    "report.html": b"<title>Study of ",
    "results.csv": b"test_set,label,model,cases",
    "paired_tests.csv": b"comparison,label,metric,model",
    "tables.tex": LATEX_HEADER.strip().encode(),
}
CONVENTIONS = {
    "Seeds and folds": "Each case's scores are averaged over the runs that predicted it, so a patient counts once in "
    "intervals and tests. Every fold predicts an external test set on its own; folds are not ensembled.",
    "Costs": "Means per run. FLOPs are those of convolutions, matrix products and scans on one patch, with a "
    "multiply-add as two. Training time includes loading, and excludes compilation and checkpoints.",
    "Perturbations": f"Noise with a standard deviation of {Degradation.sigma:g} of the intensity range, "
    f"{Degradation.motion_mm:g} mm of motion blur, and {Degradation.boxes} masked boxes. A supplied prompt is not "
    "perturbed.",
    "Slices": "The cases with the largest, median and smallest reference, at the slice where it is largest, from the "
    "first seed. Dice is that of the whole case.",
}
CALIBRATED_TITLE = "Validation, calibrated"
Results = dict[str, dict[str, dict[str, Result]]]  # by test set, label and model


@dataclass(frozen=True)
class Section:
    """A part of the report."""

    title: str
    tables: list[Table]
    comparison: Comparison | None = None
    figures: list[Figure] = field(default_factory=list)

    @property
    def test_tables(self) -> list[Table]:
        """The table of paired tests, if there are any."""
        return [tables.make_test_table(self.title, self.comparison)] if self.comparison and self.comparison.rows else []


@dataclass(frozen=True)
class Report:
    """The content of report.html in `directory`. The validation comes first, then its calibrated scores if any."""

    directory: Path
    sections: list[Section]
    notes: list[str]


def write_report(study: Study, scored_sets: Sequence[ScoredSet]) -> Report:
    """Write report.html, results.csv, paired_tests.csv and tables.tex to the study's `report` directory.

    Args:
        study: A study whose runs are complete.
        scored_sets: The result of `score_study`.

    Returns:
        The report's content.
    """
    results: Results = {
        scored.name: {
            label: {model: tables.compute_result(study, scored, model, label) for model in study.models}
            for label in scored.baseline.labels
        }
        for scored in scored_sets
    }
    validation = scored_sets[0]
    notes = [note for model in study.models for each in validation.list_summaries(model) for note in each.notes]
    notes += [
        f"Oracle prompts in {scored.name}: they were made from the reference labels."
        for scored in scored_sets
        if scored.baseline.prompt_is_oracle and not validation.baseline.prompt_is_oracle
    ]
    notes += [
        note
        for scored in scored_sets
        for by_seed in scored.calibrations.values()
        for calibration in by_seed.values()
        for note in calibration.notes
    ]
    report = Report(study.output / "report", _make_sections(study, scored_sets, results), list(dict.fromkeys(notes)))
    hardware = {record.terms.on for run in study.runs if (record := read_record(study.get_fold_directory(run)))}
    with create_output_directory(report.directory, True, "study", OUTPUT_SIGNATURES) as directory:
        assert directory
        write_page(
            directory / "report.html",
            "study.html",
            study=study,
            hardware=sorted(hardware),
            surface_tolerance_mm=validation.baseline.surface_tolerance_mm,
            sections=report.sections,
            notes=report.notes,
            rules=validation.baseline.rules,
            conventions=CONVENTIONS | TEST_CONVENTIONS | validation.baseline.conventions,
        )
        latex = [format_latex_table(table) for each in report.sections for table in each.tables + each.test_tables]
        (directory / "tables.tex").write_text("\n".join([LATEX_HEADER, *latex]), encoding="utf-8")
        _write_results_csv(directory / "results.csv", results)
        differences = [
            SimpleNamespace(comparison=section.title, **row._asdict())
            for section in report.sections
            for row in (section.comparison.rows if section.comparison else ())
        ]
        write_csv(directory / "paired_tests.csv", ["comparison", *Difference._fields], differences)
    return report


def _make_sections(study: Study, scored_sets: Sequence[ScoredSet], results: Results) -> list[Section]:
    def compare_models(scored: ScoredSet, names: Mapping[str, str]) -> Comparison | None:
        return compare({name: scored.merge_runs(model) for model, name in names.items()}) if len(names) > 1 else None

    sections = []
    for scored in scored_sets:
        kind = "Perturbation" if scored.name in DEGRADATIONS else "External test set"
        title = "Validation" if scored.name == VALIDATION else f"{kind}: {scored.name}"
        if scored.calibrations:
            title = CALIBRATED_TITLE
        label_tables = [
            table
            for label, by_model in results[scored.name].items()
            for table in tables.make_result_tables(f"{title}, {label}", by_model)
        ]
        if scored.calibrations:
            by_label = results[CALIBRATED].items()
            overview = [
                tables.make_calibration_table(label, results[VALIDATION][label], each) for label, each in by_label
            ]
            label_tables = [*overview, *label_tables, tables.make_operating_point_table(scored)]
        comparison = compare_models(scored, {model: model for model in study.models})
        sections.append(Section(title, label_tables, comparison, draw_figures(scored)))

    clean, overviews = results[VALIDATION], []
    for ablation in (ABLATIONS[key] for key in dict.fromkeys(study.ablations)):
        label_tables = [tables.make_ablation_table(ablation, label, by_model) for label, by_model in clean.items()]
        comparison = compare_models(scored_sets[0], ablation.variants)
        overviews.append(Section(f"Ablation: {ablation.title}", label_tables, comparison))
    if study.robustness:
        conditions = {"clean": clean} | {kind: results[kind] for kind in DEGRADATIONS}
        label_tables = [
            tables.make_robustness_table(label, {name: by_label[label] for name, by_label in conditions.items()})
            for label in clean
        ]
        overviews.append(Section("Robustness", label_tables))
    validation_count = 1 + study.calibrate
    return [*sections[:validation_count], *overviews, *sections[validation_count:]]


def _write_results_csv(path: Path, results: Results) -> None:
    rows = []
    for test_set, by_label in results.items():
        for label, by_model in by_label.items():
            for model, result in by_model.items():
                row: dict[str, Any] = {"test_set": test_set, "label": label, "model": model, "cases": result.case_count}
                row |= result.costs
                row |= {
                    name: getattr(result, name) for name in ("prompt_is_oracle", "hd95_penalties", "dice_sd_over_seeds")
                }
                for metric, estimate in result.estimates.items():
                    column = metric.lower().replace(",", "").replace(" ", "_")
                    row |= {column: estimate.mean, f"{column}_low": estimate.low, f"{column}_high": estimate.high}
                rows.append(row)
    columns = dict.fromkeys(column for row in rows for column in row)  # an organ's row lacks some
    write_csv(path, list(columns), (SimpleNamespace(**columns | row) for row in rows))
