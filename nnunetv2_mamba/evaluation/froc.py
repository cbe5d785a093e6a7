"""Free-response ROC curves: lesion recall against false positives per scan, as the minimum confidence falls."""

import statistics
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from nnunetv2_mamba.evaluation.metrics import LesionScore

FALSE_POSITIVE_RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # per scan
FROC_CONVENTION = (
    "A predicted lesion's confidence is the mean probability of its voxels. The curve removes predicted lesions in "
    "order of confidence, without matching the others again, so it ends at the masks' own recall. The recall at a rate "
    "is the highest with at most that many false positives per scan."
)


class FrocCurve(BaseModel):
    """One label's curve, pooled over cases. The three lists have one entry per distinct confidence, descending."""

    min_confidences: list[float]
    false_positives_per_scan: list[float]
    recalls: list[float]
    recall_at_rates: dict[float, float]  # by false positives per scan
    mean_recall: float  # over those rates


def compute_froc(lesions: Sequence[LesionScore], case_count: int) -> FrocCurve | None:
    """Compute a FROC curve.

    Args:
        lesions: One label's reference lesions and false positives in all cases.
        case_count: The number of cases, including those without lesions.

    Returns:
        The curve, or None if there is no reference lesion, or a predicted lesion has no confidence.
    """
    reference_count = sum(lesion.status != "false_positive" for lesion in lesions)
    predicted = [lesion for lesion in lesions if lesion.status != "missed"]
    if not reference_count or any(lesion.confidence is None for lesion in predicted):
        return None
    is_detected = np.array([lesion.status == "detected" for lesion in predicted], bool)
    negated, ranks = np.unique(-np.array([lesion.confidence for lesion in predicted], float), return_inverse=True)
    recalls = np.bincount(ranks, is_detected).cumsum() / reference_count
    rates = np.bincount(ranks, ~is_detected).cumsum() / case_count
    recall_at_rates = {rate: float(recalls[rates <= rate].max(initial=0)) for rate in FALSE_POSITIVE_RATES}
    return FrocCurve(
        min_confidences=(-negated).tolist(),
        false_positives_per_scan=rates.tolist(),
        recalls=recalls.tolist(),
        recall_at_rates=recall_at_rates,
        mean_recall=statistics.fmean(recall_at_rates.values()),
    )
