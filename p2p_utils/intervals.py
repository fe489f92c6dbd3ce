"""The 95% confidence intervals behind every published mean and difference."""

import warnings

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def compute_mean_and_margin(values: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Over the first axis, the seeds: the mean, and half of its 95% Student interval (NaN for one seed)."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return values.mean(0), np.nan * values.mean(0)
    return values.mean(0), stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def compute_difference_and_margin(values: ArrayLike, baseline_values: ArrayLike) -> tuple[float, float]:
    """The difference of two independent means, and half of its 95% Welch interval (NaN if either has one seed)."""
    values = np.asarray(values, float)
    baseline_values = np.asarray(baseline_values, float)
    difference = float(values.mean() - baseline_values.mean())
    if min(len(values), len(baseline_values)) < 2:
        return difference, np.nan
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Precision loss")  # Identical returns are common at a task's maximum.
        interval = stats.ttest_ind(values, baseline_values, equal_var=False).confidence_interval(0.95)
    return difference, float(interval.high - interval.low) / 2


def format_mean_and_margin(mean: float, margin: float, format_spec: str) -> str:
    """`mean ± margin`, or the mean alone if `margin` is NaN. A `+` in `format_spec` applies to the mean only."""
    if np.isnan(margin):
        return f"{mean:{format_spec}}"
    return f"{mean:{format_spec}} ± {margin:{format_spec.lstrip('+')}}"


def format_confidence_interval(values: ArrayLike, format_spec: str = ",.0f") -> str:
    """The mean of `values` with its 95% Student interval."""
    mean, margin = compute_mean_and_margin(values)
    return format_mean_and_margin(float(mean), float(margin), format_spec)
