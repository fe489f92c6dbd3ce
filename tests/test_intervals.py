"""Confidence intervals, against SciPy's test and a simulation."""

import numpy as np
import pytest
from scipy import stats

from p2p_utils.intervals import estimate_contrast


def test_difference_matches_scipy():
    samples = np.array([1.0, 5, 9]), np.array([2.0, 2.5, 3, 2, 1, 4])
    contrast = estimate_contrast(samples, [1, -1])
    expected = stats.ttest_ind(*samples, equal_var=False).confidence_interval()
    assert (contrast.mean - contrast.margin, contrast.mean + contrast.margin) == pytest.approx(expected)


def test_pooled_contrast_has_stated_coverage_and_power():
    generator = np.random.default_rng(0)
    contrasts = []
    for _ in range(2000):
        samples = [generator.normal(0, std, seed_count) for std, seed_count in ((1, 8), (3, 8), (20, 5), (10, 8))]
        contrasts.append(estimate_contrast(samples, [1, -1, 0.1, -0.1]))
    means, margins, detectable_effects = np.transpose(contrasts)
    assert np.mean(abs(means) < margins) == pytest.approx(0.95, abs=0.015)
    assert np.mean(means + detectable_effects.mean() > margins) == pytest.approx(0.8, abs=0.03)
