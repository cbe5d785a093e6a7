"""Averages with bootstrap intervals. Cases are resampled, never lesions, which are correlated within a patient."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

NUM_RESAMPLES = 5000
CONFIDENCE = 0.95

RatioTerm = tuple[float, float]  # a case's contribution to a numerator and to its denominator


@dataclass(frozen=True)
class Estimate:
    """A mean and its confidence interval. The mean is None without cases, and the interval with fewer than two."""

    mean: float | None
    low: float | None
    high: float | None
    cases: int


def make_mean_term(value: float | None) -> RatioTerm:
    """Express a case's score as a term of an unweighted mean.

    Args:
        value: The score, or None if it is blank.

    Returns:
        The score and its weight, which is 0 for a blank.
    """
    return (0, 0) if value is None else (value, 1)


def estimate_mean(values: Iterable[float | None]) -> Estimate:
    """Estimate the mean of per-case scores.

    Args:
        values: One score per case. None is skipped.

    Returns:
        The mean, with its percentile bootstrap interval.
    """
    return estimate_ratio([make_mean_term(value) for value in values])


def estimate_ratio(terms: Sequence[RatioTerm]) -> Estimate:
    """Estimate a pooled ratio, such as detected lesions over all lesions.

    Args:
        terms: One term per case. A term whose denominator is 0 is skipped.

    Returns:
        The sum of the numerators over the sum of the denominators, with its percentile bootstrap interval.
    """
    table = np.array([term for term in terms if term[1]], float)
    if not len(table):
        return Estimate(None, None, None, 0)
    mean = float(table[:, 0].sum() / table[:, 1].sum())
    if len(table) == 1:
        return Estimate(mean, None, None, 1)
    numerators, denominators = (_draw_resample_counts(len(table)) @ table).T
    low, high = np.quantile(numerators / denominators, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(mean, float(low), float(high), len(table))


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction for multiple tests.

    Args:
        p_values: The p-values of one family of tests.

    Returns:
        The adjusted p-values, in the same order.
    """
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


@lru_cache(maxsize=8)
def _draw_resample_counts(num_cases: int) -> np.ndarray:
    """(resamples, cases): how often each case is drawn. Seeded, so a result always has the same interval."""
    rng = np.random.default_rng(0)
    drawn = rng.integers(num_cases, size=(NUM_RESAMPLES, num_cases)) + num_cases * np.arange(NUM_RESAMPLES)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(float)
