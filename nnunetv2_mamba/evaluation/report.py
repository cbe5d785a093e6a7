"""Presents results as self-contained HTML pages and as terminal tables."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from nnunetv2_mamba.evaluation.statistics import Estimate
from nnunetv2_mamba.evaluation.summary import HEADLINE_METRICS, LESION_METRICS, METRICS, LabelSummary, Summary


def format_number(value: float | None, sign: str = "") -> str:
    """Format a score with three decimals, or with one from 10 upwards.

    Args:
        value: The score, or None if it is blank.
        sign: "+" to show the sign of positive values too.

    Returns:
        The text, or "n/a".
    """
    return "n/a" if value is None else f"{value:{sign}.{1 if abs(value) >= 10 else 3}f}"


def format_interval(estimate: Estimate, sign: str = "") -> str:
    """Format a confidence interval.

    Args:
        estimate: The estimate.
        sign: "+" to show the sign of positive values too.

    Returns:
        "[low, high]", or an empty string if there is no interval.
    """
    return (
        "" if estimate.low is None else f"[{format_number(estimate.low, sign)}, {format_number(estimate.high, sign)}]"
    )


def format_threshold(iou_threshold: float) -> str:
    """Format a detection criterion.

    Args:
        iou_threshold: The IoU that a match must exceed.

    Returns:
        "any overlap", or a text such as "IoU > 0.5".
    """
    return f"IoU > {iou_threshold:g}" if iou_threshold else "any overlap"


def format_summary_table(summary: Summary) -> tuple[list[list[str]], list[str]]:
    """Format the headline metrics of a new evaluation for the terminal.

    Args:
        summary: A result of `evaluate`.

    Returns:
        The rows, headings first, and the notes to print below them.
    """
    organs, threshold = summary.organs, summary.rules.iou_threshold
    detection = next(iter(summary.labels.values())).detection
    rows = [["Label", "Cases", *(METRICS[metric] for metric in HEADLINE_METRICS), "Lesions detected"]]
    other_thresholds = [entry.iou_threshold for entry in detection if entry.iou_threshold != threshold]
    rows[0] += [f"at {format_threshold(other)}" for other in other_thresholds]
    for source, labels in [("", summary.labels), *summary.sources.items()]:
        for label, result in labels.items():
            name = f"{label} ({source})" if source else label
            cells = [name, str(result.means["dice"].cases), *_format_scores(result, label in organs, threshold)]
            rows.append(cells + ["-"] * (len(rows[0]) - len(cells)))
    notes = [
        f"* The HD95 of {label} includes the empty-mask penalty (the image's diagonal) for "
        f"{result.hd95_penalties} of {result.means['hd95_mm'].cases} cases. "
        f"Without those it is {format_number(result.hd95_without_penalties.mean)}."
        for label, result in summary.labels.items()
        if result.hd95_penalties and result.hd95_without_penalties
    ]
    if organs:
        notes.append(f"Treated as organs, without lesion-level scores: {', '.join(organs)}. --organs changes that.")
    return rows, summary.notes + notes


def write_page(path: Path, template: str, **context: Any) -> None:
    """Render a template to a file. All text is HTML-escaped.

    Args:
        path: The output file.
        template: The name of a file in `templates`.
        context: The template's variables.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": format_number,
        "interval": format_interval,
        "threshold": format_threshold,
        "data_url": lambda png: f"data:image/png;base64,{base64.b64encode(png).decode()}",
    }
    page = environment.get_template(template).render(metrics=METRICS, lesion_metrics=LESION_METRICS, **context)
    path.write_text(page, encoding="utf-8")


def _format_scores(result: LabelSummary, is_organ: bool, iou_threshold: float) -> list[str]:
    cells = []
    for metric in HEADLINE_METRICS:
        if not (is_organ and metric in LESION_METRICS):
            marker = "*" if metric == "hd95_mm" and result.hd95_penalties else ""
            cells.append(f"{format_number(result.means[metric].mean)}{marker} {format_interval(result.means[metric])}")
    if not is_organ:
        cells.append(f"{result.detected_lesions} of {result.reference_lesions}")
        cells += [str(entry.detected_lesions) for entry in result.detection if entry.iou_threshold != iou_threshold]
    return cells
