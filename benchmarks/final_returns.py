"""Tabulate each run's mean return over the last steps before a given step, beside the published mean and its time.

python -m benchmarks.final_returns benchmarks/results/{Hopper,HalfCheetah}-v4 --step 100000
"""

from itertools import groupby
from pathlib import Path

import numpy as np
import tyro

from p2p_utils import published
from p2p_utils.curves import read_curve
from p2p_utils.errors import exit_on_usage_error
from p2p_utils.runs import Run, find_runs
from p2p_utils.table import format_markdown_table


def format_published_return(task: str, name: str, step: int) -> str:
    """The reference is DHMBPO for `dhmbpo`, and MBPO for every other script."""
    returns = (published.DHMBPO if name == "dhmbpo" else published.MBPO).get_curve(task)
    return f"{returns[step]:,}" if step in returns else ""


def format_row(runs: list[Run], step: int, window: int) -> list[str]:
    scores = [np.mean([x for at_step, x in run.curve.items() if step - window < at_step <= step]) for run in runs]
    minutes = [read_curve(run.path, column="wall_seconds")[step] / 60 for run in runs]
    return [
        runs[0].task,
        runs[0].name,
        "; ".join(f"{score:,.0f}" for score in scores),
        f"{np.mean(scores):,.0f}",
        format_published_return(runs[0].task, runs[0].name, step),
        "; ".join(f"{duration:.0f}" for duration in minutes),
    ]


def main(directories: tuple[Path, ...], /, step: int = 100_000, window: int = 10_000) -> None:
    """Print a Markdown table, with the runs of a row in the order of their seeds.

    Args:
        directories: searched recursively for ENV_ID/NAME/seedN.csv
        step: the last step of the score; runs that were not evaluated at it are excluded
        window: number of steps over which the score is a mean
    """
    with exit_on_usage_error():
        runs = sorted(find_runs(directories), key=lambda run: (run.task, run.name, run.seed))
        groups = groupby((run for run in runs if step in run.curve), lambda run: (run.task, run.name))
        rows = [format_row(list(group), step, window) for _, group in groups]
    print(format_markdown_table(["Task", "Script", "Each seed", "Mean", "Published", "Minutes"], rows))


if __name__ == "__main__":
    tyro.cli(main)
