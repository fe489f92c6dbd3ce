"""Compare two variants by the mean return over the start of their curves, on each task and pooled.

python -m benchmarks.learning_speed benchmarks/results/{Hopper,HalfCheetah}-v4 --method p2p_mpc --baseline mbpo
"""

from pathlib import Path

import numpy as np
import tyro

from p2p_utils.errors import UsageError, exit_on_usage_error
from p2p_utils.intervals import estimate_contrast, format_confidence_interval, format_mean_and_margin
from p2p_utils.runs import Run, find_runs
from p2p_utils.table import format_markdown_table


def compute_scores(runs: list[Run], task: str, name: str, last_step: int) -> np.ndarray:
    """Return the mean return up to `last_step` of each run of `name` on `task` that has reached that step."""
    selected_runs = [run for run in runs if (run.task, run.name) == (task, name) and run.last_step >= last_step]
    seeds = sorted(run.seed for run in selected_runs)
    if len(set(seeds)) < max(len(seeds), 2):
        raise UsageError(f"{name} on {task} needs 2 or more runs to step {last_step:,}, one per seed, but has {seeds}")
    return np.array([np.mean([x for step, x in run.curve.items() if step <= last_step]) for run in selected_runs])


def format_effect(score_pairs: list[tuple[np.ndarray, np.ndarray]]) -> list[str]:
    """Each pair is a task's scores of the method and the baseline. Tasks have equal weights."""
    weights = [100 / abs(baseline_scores.mean()) / len(score_pairs) for _, baseline_scores in score_pairs]
    samples = [scores for pair in score_pairs for scores in pair]
    contrast = estimate_contrast(samples, [sign * weight for weight in weights for sign in (1, -1)])
    return [format_mean_and_margin(contrast.mean, contrast.margin, "+.0f"), f"{contrast.detectable_effect:.0f}"]


def format_comparison(runs: list[Run], method: str, baseline: str, last_step: int) -> str:
    rows = []
    score_pairs = []
    for task in sorted({run.task for run in runs}):
        pair = compute_scores(runs, task, method, last_step), compute_scores(runs, task, baseline, last_step)
        score_pairs.append(pair)
        cells = [f"{format_confidence_interval(scores)} ({len(scores)} seeds)" for scores in pair]
        rows.append([task, *cells, *format_effect([pair])])
    rows.append(["Pooled", "", "", *format_effect(score_pairs)])
    return format_markdown_table(["Task", method, baseline, "Difference, %", "Detectable, %"], rows)


def main(
    directories: tuple[Path, ...], /, method: str = "p2p_mpc", baseline: str = "mbpo", last_step: int = 30_000
) -> None:
    """Print a Markdown table. Differences are relative to the baseline's mean, with 95% Welch intervals.

    A true difference below the detectable one has over a 20% probability of being missed with these seeds.

    Args:
        directories: searched recursively for ENV_ID/NAME/seedN.csv
        method: NAME of the compared runs
        baseline: NAME of the reference runs
        last_step: the last step of the mean; shorter runs are excluded
    """
    with exit_on_usage_error():
        print(format_comparison(find_runs(directories), method, baseline, last_step))


if __name__ == "__main__":
    tyro.cli(main)
