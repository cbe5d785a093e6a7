"""The charts of the reports."""

import io
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nnunetv2_mamba.evaluation.froc import FALSE_POSITIVE_RATES, FrocCurve
from nnunetv2_mamba.evaluation.metrics import CaseScore
from nnunetv2_mamba.evaluation.summary import METRICS, LabelSummary

MAX_PLOTTED_LABELS = 8


def select_plotted_labels(labels: Mapping[str, LabelSummary]) -> list[str]:
    """Select the labels to illustrate.

    Args:
        labels: The summary of each label.

    Returns:
        The `MAX_PLOTTED_LABELS` labels with the lowest mean Dice, in their original order.
    """
    dice = {label: summary.means["dice"].mean for label, summary in labels.items()}
    lowest = sorted(labels, key=lambda label: (dice[label] is None, dice[label] or 0))[:MAX_PLOTTED_LABELS]
    return [label for label in labels if label in lowest]


def plot_results(
    results: Mapping[str, Mapping[str, tuple[Sequence[CaseScore], LabelSummary]]],
    organs: Collection[str] = (),
    oracle_models: Collection[str] = (),
) -> bytes:
    """Plot one row per label: violins of the cases' Dice, HD95 and lesion F1, and lesion recall by size.

    Args:
        results: The case scores and the summary, by label and model name.
        organs: The labels that get no lesion-level plots.
        oracle_models: The models that the legend marks as using oracle prompts.

    Returns:
        A PNG file's content.
    """
    figure = Figure((12, 3.1 * len(results)), layout="constrained")
    num_columns = 2 if all(label in organs for label in results) else 4
    grid = figure.add_gridspec(len(results), num_columns, width_ratios=[1, 1, 1, 1.3][:num_columns])
    for row, (label, models) in enumerate(results.items()):
        for column, metric in enumerate(["dice", "hd95_mm"] + ([] if label in organs else ["lesion_f1"])):
            axes = figure.add_subplot(grid[row, column])
            _plot_violins(axes, [scores for scores, _ in models.values()], metric)
            if column == 0:
                axes.set_ylabel(label, parse_math=False, fontweight="bold", fontsize="large")
        if label not in organs:
            _plot_recall_by_size(figure.add_subplot(grid[row, 3]), [summary for _, summary in models.values()])
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    if len(names := list(next(iter(results.values())))) > 1:
        handles = [figure.axes[0].plot([], "s", color=f"C{index}")[0] for index in range(len(names))]
        names = [f"{name} (oracle prompts)" if name in oracle_models else name for name in names]
        _add_legend(figure, handles, names)
    return _encode_png(figure)


def plot_froc_curves(curves: Mapping[str, FrocCurve]) -> bytes:
    """Plot lesion recall against false positives per scan.

    Args:
        curves: The curve of each label. A dot marks its end, which is the masks' own operating point.

    Returns:
        A PNG file's content.
    """
    figure = Figure((7, 4), layout="constrained")
    axes, handles = figure.add_subplot(), []
    for curve in curves.values():
        points = [0, *curve.false_positives_per_scan], [0, *curve.recalls]
        handles += axes.plot(*points, drawstyle="steps-post", marker="o", markevery=[-1], clip_on=False)
    axes.set_xscale("symlog", base=2, linthresh=FALSE_POSITIVE_RATES[0], linscale=0.5)
    axes.xaxis.set_major_formatter("{x:g}")
    max_rate = max(
        rate for curve in curves.values() for rate in [*curve.false_positives_per_scan, *FALSE_POSITIVE_RATES]
    )
    axes.set(xlabel=METRICS["false_positives"], ylabel=METRICS["lesion_recall"], xlim=(0, max_rate), ylim=(0, 1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    _add_legend(figure, handles, list(curves))
    return _encode_png(figure)


def _add_legend(figure: Figure, handles: Sequence[Artist], names: Sequence[str]) -> None:
    for text in figure.legend(handles, names, loc="outside upper center", ncols=3, frameon=False).get_texts():
        text.set_parse_math(False)


def _encode_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    return png.getvalue()


def _plot_violins(axes: Axes, models: list[Sequence[CaseScore]], metric: str) -> None:
    """HD95 penalties are counted under the axis instead of plotted: they are not distances, and would set the scale."""
    penalty_counts = []
    for index, scores in enumerate(models):
        measured = [score for score in scores if not (metric == "hd95_mm" and score.hd95_is_penalty)]
        penalty_counts.append(len(scores) - len(measured))
        values = [value for score in measured if (value := getattr(score, metric)) is not None]
        colour = f"C{index}"
        if len(values) > 2 and np.ptp(values) > 1e-9:
            for body in axes.violinplot(values, [index], widths=0.8, showextrema=False)["bodies"]:  # type: ignore[attr-defined]
                body.set_facecolor(colour)
        jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(values))
        axes.scatter(index + jitter, values, s=12, color=colour, alpha=0.7, linewidths=0, clip_on=False)
        if values:
            axes.hlines(np.median(values), index - 0.25, index + 0.25, color="black", clip_on=False)
    axes.set(title=METRICS[metric], xticks=[], xlim=(-0.6, len(models) - 0.4))
    axes.set_ylim(0, None if metric == "hd95_mm" else 1)
    if any(penalty_counts):
        axes.set_xticks(range(len(models)), map(str, penalty_counts))
        axes.set_xlabel("empty-mask penalties, not plotted")


def _plot_recall_by_size(axes: Axes, models: list[LabelSummary]) -> None:
    width = 0.8 / len(models)
    for model_index, summary in enumerate(models):
        for size_index, size in enumerate(summary.by_size):
            position = size_index - 0.4 + (model_index + 0.5) * width
            axes.bar(position, size.recall.mean or 0, width, color=f"C{model_index}", alpha=0.7)
            if size.recall.low is not None and size.recall.high is not None:
                axes.vlines(position, size.recall.low, size.recall.high, color="black")
    names = [f"{size.size.removesuffix(' cm3')}\nn = {size.lesions}" for size in models[0].by_size]
    axes.set_xticks(range(len(names)), names)
    axes.set(title="Lesion recall by size (cm³)", ylim=(0, 1))
