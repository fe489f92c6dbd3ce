"""Plot the true error of rollouts against depth, and print its table, from the CSV output of rollout_error.py.

python -m benchmarks.model.plot_rollout_error benchmarks/results/model_error/*.csv --output docs/model_error.png
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

from p2p_utils.intervals import format_confidence_interval
from p2p_utils.table import format_markdown_table

type Errors = dict[str, dict[str, dict[str, float]]]  # by sampler, depth and seed

BASELINE = "sample"  # MBPO's rollouts


def read_errors(paths: tuple[Path, ...]) -> dict[str, Errors]:
    errors_by_task: dict[str, Errors] = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    for path in paths:
        for row in csv.DictReader(path.read_text("utf-8-sig").splitlines()):
            prefix = "P2P-RL's " if row["script"] == "p2p_rl" else ""  # mbpo.py and p2p_mpc.py use the same model fit
            errors_by_seed = errors_by_task[row["env_id"]][prefix + row["rollouts"]][row["depth"]]
            if row["seed"] in errors_by_seed:
                sys.exit(f"error: {path} is a second file for seed {row['seed']} of {row['env_id']}")
            errors_by_seed[row["seed"]] = float(row["true_error"])
    return errors_by_task


def format_relative_change(errors: Errors, sampler: str, depth: str) -> str:
    """Return the change in error from BASELINE in percent, paired by seed."""
    sampler_errors = errors[sampler].get(depth, {})
    baseline_errors = errors.get(BASELINE, {}).get(depth, {})
    common_seeds = [seed for seed in sampler_errors if seed in baseline_errors]
    if sampler == BASELINE or not common_seeds:
        return ""
    changes = [100 * (sampler_errors[seed] / baseline_errors[seed] - 1) for seed in common_seeds]
    return format_confidence_interval(changes, "+.1f")


def format_summary(errors_by_task: dict[str, Errors]) -> str:
    rows = []
    for env_id, errors in errors_by_task.items():
        for sampler, errors_by_depth in errors.items():
            seed_means = list(errors_by_depth["all"].values())
            changes = [format_relative_change(errors, sampler, depth) for depth in ("all", "1")]
            rows.append([env_id, sampler, str(len(seed_means)), f"{np.mean(seed_means):.3f}", *changes])
    header = ["Task", "Rollouts", "Seeds", "True error", "Against MBPO's, %", "At depth 1, %"]
    return format_markdown_table(header, rows)


def draw_figure(errors_by_task: dict[str, Errors], samplers: tuple[str, ...]) -> Figure:
    figure = Figure(figsize=(4.6 * len(errors_by_task), 3.4), layout="constrained")
    for panel_number, (env_id, errors) in enumerate(errors_by_task.items(), start=1):
        axes = figure.add_subplot(1, len(errors_by_task), panel_number)
        for color_index, sampler in enumerate(samplers):
            if sampler in errors:
                means = [np.mean(list(values.values())) for depth, values in errors[sampler].items() if depth != "all"]
                axes.plot(range(1, len(means) + 1), means, ".-", color=f"C{color_index}", label=sampler)
        axes.set(title=env_id, xlabel="Depth in the rollout", ylabel="True error of the step", ylim=(0, None))
        axes.locator_params("x", integer=True)
        axes.legend(fontsize=8)
    return figure


def main(
    paths: tuple[Path, ...],
    /,
    output: Path = Path("model_error.png"),
    samplers: tuple[str, ...] = (BASELINE, "plan with Algorithm 1's predictor", "plan L=4 H=3", "mean of all elites"),
) -> None:
    """Print a Markdown table of every sampler. The baseline, "sample", is MBPO's rollout.

    Args:
        paths: CSV files, one per run
        output: path of the figure
        samplers: values of the `rollouts` column to plot
    """
    try:
        errors_by_task = read_errors(paths)
    except (OSError, KeyError, ValueError) as error:
        sys.exit(f"error: cannot read the output of rollout_error.py: {error!r}")
    if not errors_by_task:
        sys.exit("error: the files contain no rows")
    print(format_summary(errors_by_task))
    draw_figure(errors_by_task, samplers).savefig(output, dpi=100)


if __name__ == "__main__":
    tyro.cli(main)
