"""The schema of summary.json, and the aggregation of case scores into it.

Stored files must open in every later release: give a new field a default, and never rename or redefine one.
"""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, field_validator

from nnunetv2_mamba.evaluation.froc import FrocCurve
from nnunetv2_mamba.evaluation.metrics import DETECTION_FIELDS, EMPTY_MASK_RULE, CaseScore, SizeCount
from nnunetv2_mamba.evaluation.organs import is_organ
from nnunetv2_mamba.evaluation.settings import LesionRules
from nnunetv2_mamba.evaluation.statistics import CONFIDENCE, NUM_RESAMPLES, Estimate, estimate_mean, estimate_ratio
from nnunetv2_mamba.utils.files import read_json

FORMAT_VERSION = 1

LESION_METRICS = {
    "lesion_precision": "Lesion precision",
    "lesion_recall": "Lesion recall",
    "lesion_f1": "Lesion F1",
    "false_positives": "False positives per scan",
}
METRICS = {
    "dice": "Dice",
    "iou": "IoU",
    "precision": "Precision",
    "recall": "Recall",
    "hd95_mm": "HD95 (mm)",
    "nsd": "NSD",
    **LESION_METRICS,
}
HEADLINE_METRICS = ("dice", "hd95_mm", "lesion_f1", "false_positives")
LOWER_IS_BETTER = ("hd95_mm", "false_positives")

CONVENTIONS = {
    "HD95": "The larger of the two directed 95th percentiles (interpolated) of the distances, in mm, "
    "between the centres of surface voxels. A surface voxel has a face on the background.",
    "NSD": "Normalised surface Dice: the fraction of both masks' surface voxels that lie within the tolerance of "
    "the other mask's surface.",
    "Empty masks": EMPTY_MASK_RULE,
    "Lesions": "26-connected components, of any size. A lesion is detected when its IoU with one predicted "
    "component is above the threshold, one to one. Every other predicted component is a false positive.",
    "Lesion Dice": "With the matched component, or else the one with the highest IoU; 0 if none overlaps.",
    "Ignore label": "Voxels that have it in the reference are removed from both masks before any scoring.",
    "Intervals": f"{CONFIDENCE:.0%} percentile bootstrap over cases, {NUM_RESAMPLES} seeded resamples. "
    "With fewer than about 20 cases they are too narrow.",
}


class SizeSummary(BaseModel):
    """The reference lesions of one size class, pooled over cases."""

    size: str
    lesions: int
    detected: int
    recall: Estimate
    dice: Estimate


class DetectionSummary(BaseModel):
    """Lesion detection at one IoU threshold, pooled over cases. A threshold of 0 accepts any overlap."""

    iou_threshold: float
    detected_lesions: int
    false_positives: int
    pooled: dict[str, Estimate]  # the keys of `LabelSummary.pooled`
    recall_by_size: list[Estimate]


class LabelSummary(BaseModel):
    """The scores of one label over a set of cases."""

    cases: int
    empty_predictions: int  # among the cases whose reference has the label
    reference_lesions: int
    detected_lesions: int
    false_positives: int
    means: dict[str, Estimate]  # every case has the same weight
    pooled: dict[str, Estimate]  # every lesion has the same weight
    by_size: list[SizeSummary]
    detection: list[DetectionSummary] = []
    hd95_penalties: int | None = None  # the cases in means["hd95_mm"] with exactly one empty mask
    hd95_without_penalties: Estimate | None = None


class Spread(BaseModel):
    """The mean and sample standard deviation of the folds' means."""

    mean: float | None
    sd: float | None
    folds: int


class Summary(BaseModel):
    """The result of `evaluate`."""

    format: Literal["nnunetv2-mamba evaluation"]
    format_version: int
    reference: str
    prediction: str
    prompt_is_oracle: bool
    notes: list[str]
    rules: LesionRules
    conventions: dict[str, str]
    label_values: dict[str, tuple[int, ...]]
    ignore_label: int | None
    labels: dict[str, LabelSummary]
    over_folds: dict[str, dict[str, Spread]]  # by label and metric
    folds: dict[str, dict[str, LabelSummary]]  # by fold and label
    sources: dict[str, dict[str, LabelSummary]]  # by source and label
    cases: list[CaseScore]
    surface_tolerance_mm: float | None = None
    froc: dict[str, FrocCurve] = {}  # by lesion label, if every prediction has probabilities

    @field_validator("format_version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version > FORMAT_VERSION:
            raise ValueError(f"version {version} comes from a later release; upgrade nnunetv2-mamba")
        return version

    @property
    def organs(self) -> list[str]:
        """The labels for which lesion-level scores are not reported. They are inferred if none are stored."""
        return [
            label
            for label, scores in group_scores(self.cases, "label").items()
            if (is_organ(label, scores) if scores[0].is_organ is None else scores[0].is_organ)
        ]


def load_summary(path: Path | str) -> Summary:
    """Open a stored result of `evaluate`.

    Args:
        path: Its directory, or its summary.json.

    Returns:
        The result. Fields that were added after it was stored have their defaults.
    """
    path = Path(path)
    return read_json(path / "summary.json" if path.is_dir() else path, Summary, "a result of `nnUNetv2_mamba evaluate`")


def group_scores(scores: Sequence[CaseScore], field: str) -> dict[str, list[CaseScore]]:
    """Group scores by a field, skipping those where it is None.

    Args:
        scores: Case scores.
        field: "label", "fold" or "source".

    Returns:
        The scores by the field's value as text, in order of first occurrence.
    """
    groups = defaultdict(list)
    for score in scores:
        if (key := getattr(score, field)) is not None:
            groups[str(key)].append(score)
    return dict(groups)


def summarize_labels(scores: Sequence[CaseScore], rules: LesionRules) -> dict[str, LabelSummary]:
    """Aggregate scores over cases.

    Args:
        scores: Results of `score_label`, for any labels.
        rules: The rules that they were computed with.

    Returns:
        A summary per label.
    """
    return {label: _summarize_label(rows, rules) for label, rows in group_scores(scores, "label").items()}


def compute_fold_spread(folds: dict[str, dict[str, LabelSummary]]) -> dict[str, dict[str, Spread]]:
    """Aggregate the folds' means.

    Args:
        folds: Summaries by fold and label.

    Returns:
        The spread by label and metric.
    """

    def compute_spread(label: str, metric: str) -> Spread:
        means = [mean for fold in folds.values() if (mean := fold[label].means[metric].mean) is not None]
        return Spread(
            mean=statistics.fmean(means) if means else None,
            sd=statistics.stdev(means) if len(means) > 1 else None,
            folds=len(means),
        )

    labels = next(iter(folds.values()), {})
    return {label: {metric: compute_spread(label, metric) for metric in METRICS} for label in labels}


def _summarize_label(rows: list[CaseScore], rules: LesionRules) -> LabelSummary:
    size_classes = list(zip(*(row.by_size for row in rows), strict=True))  # (size class, case)
    return LabelSummary(
        cases=len(rows),
        empty_predictions=sum(row.reference_voxels > 0 and row.predicted_cm3 == 0 for row in rows),
        reference_lesions=sum(row.reference_lesions for row in rows),
        detected_lesions=sum(row.detected_lesions for row in rows),
        false_positives=sum(row.false_positives for row in rows),
        means={metric: estimate_mean(getattr(row, metric) for row in rows) for metric in METRICS},
        pooled=_pool_detections(rows, "detected_lesions"),
        by_size=[
            SizeSummary(
                size=name,
                lesions=sum(count.lesions for count in counts),
                detected=sum(count.detected for count in counts),
                recall=estimate_ratio([(count.detected, count.lesions) for count in counts]),
                dice=estimate_ratio([(count.dice_sum, count.lesions) for count in counts]),
            )
            for name, counts in zip(rules.size_names, size_classes, strict=True)
        ],
        detection=[_summarize_detection(rows, size_classes, index) for index in range(len(DETECTION_FIELDS))],
        hd95_penalties=sum(row.hd95_is_penalty for row in rows),
        hd95_without_penalties=estimate_mean(row.hd95_mm for row in rows if not row.hd95_is_penalty),
    )


def _summarize_detection(
    rows: list[CaseScore], size_classes: list[tuple[SizeCount, ...]], threshold_index: int
) -> DetectionSummary:
    threshold, field = list(DETECTION_FIELDS.items())[threshold_index]
    detected = sum(getattr(row, field) for row in rows)
    return DetectionSummary(
        iou_threshold=threshold,
        detected_lesions=detected,
        false_positives=sum(row.detected_lesions + row.false_positives for row in rows) - detected,
        pooled=_pool_detections(rows, field),
        recall_by_size=[
            estimate_ratio([(count.detected_by_threshold[threshold_index], count.lesions) for count in counts])
            for counts in size_classes
        ],
    )


def _pool_detections(rows: list[CaseScore], detected_field: str) -> dict[str, Estimate]:
    counts = [
        (getattr(row, detected_field), row.reference_lesions, row.detected_lesions + row.false_positives)
        for row in rows
    ]
    return {
        "lesion_precision": estimate_ratio([(detected, predicted) for detected, _, predicted in counts]),
        "lesion_recall": estimate_ratio([(detected, true) for detected, true, _ in counts]),
        "lesion_f1": estimate_ratio([(2 * detected, true + predicted) for detected, true, predicted in counts]),
    }
