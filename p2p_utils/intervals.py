"""The 95% confidence intervals behind every published mean and difference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def compute_mean_and_margin(values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Over the first axis, the seeds: the mean, and half of its 95% Student interval (NaN for one seed)."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return values.mean(0), np.nan * values.mean(0)
    return values.mean(0), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


class Contrast(NamedTuple):
    mean: float
    margin: float
    """half of the 95% interval"""
    detectable_effect: float
    """the true value at which the interval excludes 0 with a probability of about 80%"""


def estimate_contrast(samples: Sequence[np.ndarray], weights: Sequence[float]) -> Contrast:
    """A weighted sum of the means of independent samples, with Welch's interval (NaN if a sample has one seed)."""
    mean = float(np.dot(weights, [sample.mean() for sample in samples]))
    seed_counts = np.array([len(sample) for sample in samples])
    if seed_counts.min() < 2:
        return Contrast(mean, np.nan, np.nan)
    variances = np.square(weights) * [sample.var(ddof=1) for sample in samples] / seed_counts
    if not variances.any():  # identical returns are common at a task's maximum
        return Contrast(mean, 0, 0)
    degrees_of_freedom = 1 / np.sum((variances / variances.sum()) ** 2 / (seed_counts - 1))
    margin, power_margin = stats.t.ppf([0.975, 0.8], degrees_of_freedom) * np.sqrt(variances.sum())
    return Contrast(mean, margin, margin + power_margin)


def format_mean_and_margin(mean: float, margin: float, format_spec: str) -> str:
    """`mean ± margin`, or the mean alone if `margin` is NaN. A `+` in `format_spec` applies to the mean only."""
    if np.isnan(margin):
        return f"{mean:{format_spec}}"
    return f"{mean:{format_spec}} ± {margin:{format_spec.lstrip('+')}}"


def format_confidence_interval(values: ArrayLike, format_spec: str = ",.0f") -> str:
    """The mean of `values` with its 95% Student interval."""
    mean, margin = compute_mean_and_margin(values)
    return format_mean_and_margin(float(mean), float(margin), format_spec)
