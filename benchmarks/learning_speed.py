"""Compare two variants by the mean return over the start of their curves, on each task and pooled.

python -m benchmarks.learning_speed benchmarks/results/{Hopper,HalfCheetah}-v4 --method p2p_mpc --baseline mbpo
"""

from pathlib import Path

import numpy as np
import tyro

from benchmarks.curves import group_runs_until
from p2p_utils.errors import UsageError, exit_on_usage_error
from p2p_utils.intervals import estimate_contrast, format_confidence_interval, format_mean_and_margin
from p2p_utils.table import format_markdown_table
from p2p_utils.variants import Variant


def compute_score_pair(method: Variant, baseline: Variant) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's mean return over the steps that both variants have."""
    steps = sorted(set(method.steps) & set(baseline.steps))
    return method.get_returns(steps).mean(1), baseline.get_returns(steps).mean(1)


def format_effect(score_pairs: list[tuple[np.ndarray, np.ndarray]]) -> list[str]:
    """Each pair is a task's scores of the method and the baseline. Tasks have equal weights."""
    weights = [100 / abs(baseline_scores.mean()) / len(score_pairs) for _, baseline_scores in score_pairs]
    samples = [scores for pair in score_pairs for scores in pair]
    contrast = estimate_contrast(samples, [sign * weight for weight in weights for sign in (1, -1)])
    return [format_mean_and_margin(contrast.mean, contrast.margin, "+.0f"), f"{contrast.detectable_effect:.0f}"]


def format_comparison(variants_by_task: dict[str, list[Variant]], method: str, baseline: str) -> str:
    rows = []
    score_pairs = []
    for task, variants in variants_by_task.items():
        variant_by_label = {variant.label: variant for variant in variants}
        if not {method, baseline} <= variant_by_label.keys():
            raise UsageError(f"{task} needs {method} and {baseline} at --last-step, but has {[*variant_by_label]}")
        pair = compute_score_pair(variant_by_label[method], variant_by_label[baseline])
        score_pairs.append(pair)
        cells = [f"{format_confidence_interval(scores)} ({len(scores)} seeds)" for scores in pair]
        rows.append([task, *cells, *format_effect([pair])])
    rows.append(["Pooled", "", "", *format_effect(score_pairs)])
    return format_markdown_table(["Task", method, baseline, "Difference, %", "Detectable, %"], rows)


def main(
    directories: tuple[Path, ...], /, method: str = "p2p_mpc", baseline: str = "mbpo", last_step: int = 30_000
) -> None:
    """Print a Markdown table. A difference and its 95% Welch interval are in % of the baseline's observed mean.

    A true difference below the detectable one has over a 20% probability of being missed with these seeds.

    Args:
        directories: searched recursively for run directories, and for ENV_ID/NAME/seedN.csv
        method: the compared variant, as p2p-plot names it
        baseline: the reference variant
        last_step: the last step of the mean; runs that were not evaluated at it are excluded
    """
    with exit_on_usage_error():
        print(format_comparison(group_runs_until(directories, last_step), method, baseline))


if __name__ == "__main__":
    tyro.cli(main)
