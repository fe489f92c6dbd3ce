"""Tabulate each run's mean return over the steps up to a given one, its duration, and the published return.

python -m benchmarks.final_returns benchmarks/results/{Hopper,HalfCheetah}-v4 --last-step 30000
"""

from pathlib import Path

import tyro

from benchmarks.curves import group_runs_until
from p2p_utils import published
from p2p_utils.curves import read_curve
from p2p_utils.errors import UsageError, exit_on_usage_error
from p2p_utils.table import format_markdown_table
from p2p_utils.variants import Variant


def format_row(task: str, variant: Variant, window_steps: int) -> list[str]:
    last_step = variant.steps[-1]
    scores = variant.get_returns([step for step in variant.steps if step > last_step - window_steps]).mean(1)
    minutes = [read_curve(run.path, column="wall_seconds")[last_step] / 60 for run in variant.runs]
    published_returns = (published.DHMBPO if variant.label.startswith("dhmbpo") else published.MBPO).get_curve(task)
    return [
        task,
        variant.label,
        "; ".join(f"{score:,.0f}" for score in scores),
        f"{scores.mean():,.0f}",
        f"{published_returns[last_step]:,}" if last_step in published_returns else "",
        "; ".join(f"{duration:.0f}" for duration in minutes),
    ]


def main(directories: tuple[Path, ...], /, last_step: int = 100_000, window_steps: int = 10_000) -> None:
    """Print a Markdown table, with the runs of a row in the order of their seeds.

    The published return is DHMBPO's for `dhmbpo`, and otherwise MBPO's. It is at --last-step, with no window.

    Args:
        directories: searched recursively for run directories, and for ENV_ID/NAME/seedN.csv
        last_step: the last step of the score; runs that were not evaluated at it are excluded
        window_steps: number of steps over which the score is a mean
    """
    with exit_on_usage_error():
        if window_steps < 1:
            raise UsageError(f"--window-steps must be positive, but is {window_steps}")
        variants_by_task = group_runs_until(directories, last_step)
        rows = [format_row(task, x, window_steps) for task, variants in variants_by_task.items() for x in variants]
    print(format_markdown_table(["Task", "Script", "Each seed", "Mean", "Published", "Minutes"], rows))


if __name__ == "__main__":
    tyro.cli(main)
