"""The offline experiment: a policy learns from rollouts alone, with a region that has no data on the way to the goal.

python -m benchmarks.maze.rollouts --jobs 2
"""

import shlex
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch
import tyro
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

import maze_uncertainty as script
from benchmarks.common import write_csv
from benchmarks.maze.runs import METHODS, complete_jobs, make_maze_job, validate_options
from benchmarks.maze.saved_run import SavedMazeRun
from p2p_utils.curves import read_curve
from p2p_utils.intervals import format_confidence_interval
from p2p_utils.table import format_markdown_table

type Measurements = dict[tuple[str, str, str], list[float]]  # by model, quantity and subject: one value per seed

MODELS = {"default": "--scale-targets", "unscaled": "--no-scale-targets"}
FLAGS = shlex.split(
    "--offline --real-ratio 0 --scenario on-the-way --discard-fraction 1.0 --num-candidates 8 --plan-horizon 30"
)
NUMBER_FORMATS = {"eval_return": ".0f", "error_ratio": ".1f", "entering_share": ".3f", "true_error": ".3f"}


def compute_error_ratio(errors: Tensor, is_inside: Tensor) -> float:
    return float(errors[is_inside].mean() / errors[~is_inside].mean())


def format_summary(measurements: Measurements) -> str:
    """Changes from MBPO are paired by seed."""
    rows = []
    for (model, quantity, subject), values in sorted(measurements.items(), key=lambda item: item[0][:2]):
        baseline = measurements.get((model, quantity, "MBPO"))
        change = ""
        if baseline and subject != "MBPO":
            change = format_confidence_interval(100 * (np.divide(values, baseline) - 1), "+.1f")
        rows.append([model, quantity, subject, format_confidence_interval(values, NUMBER_FORMATS[quantity]), change])
    return format_markdown_table(["Model", "Quantity", "Of", "Mean", "Against MBPO's, %"], rows)


def draw_figure(run: SavedMazeRun, obs: Tensor, errors_by_name: dict[str, Tensor]) -> Figure:
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    panels = figure.subplots(1, len(errors_by_name))
    for axes, (name, errors) in zip(panels, errors_by_name.items(), strict=True):
        bins = axes.hexbin(
            obs[:, 1], obs[:, 0], errors, gridsize=24, mincnt=1, norm=LogNorm(0.02, 1), cmap="plasma", zorder=0.5
        )
        ratio = compute_error_ratio(errors, run.region.contains_states(obs))
        script.draw_maze(axes, run.maze, run.region, f"{name}\n{ratio:.1f} times as high inside the region")
    figure.colorbar(bins, ax=panels, shrink=0.8, label="Mean error of one model step")
    return figure


def main(
    output_directory: Path = Path("runs/on-the-way"),
    seeds: int = 5,
    jobs: int = 2,
    first_seed: int = 1,
    num_threads: int | None = None,
) -> None:
    """Print the means over the seeds in Markdown. Predictors and samplers are compared within MBPO's runs.

    Args:
        output_directory: receives the runs, offline.csv, and maze_errors.png of the default model's first seed
        seeds: number of seeds
        jobs: concurrent runs
        first_seed: the lowest seed
        num_threads: CPU threads of the measurements (None: torch's default)
    """
    validate_options(output_directory, seeds)
    torch.set_num_threads(num_threads or torch.get_num_threads())
    seed_range = range(first_seed, first_seed + seeds)
    runs = {
        (seed, model, method): make_maze_job(output_directory / model / method, method, seed, [*FLAGS, MODELS[model]])
        for seed, model, method in product(seed_range, MODELS, METHODS)
        if model == "default" or method == "mbpo"
    }
    complete_jobs(runs.values(), jobs)

    measurements: Measurements = defaultdict(list)
    for (seed, model, method), job in runs.items():
        curve = read_curve(job.run_directory / "progress.csv")
        measurements[model, "eval_return", method.upper().replace("_", "-")].append(curve[max(curve)])
        if method != "mbpo":
            continue
        run = SavedMazeRun(job.run_directory)
        obs, errors_by_name = run.probe_errors()
        for name, errors in errors_by_name.items():
            measurements[model, "error_ratio", name].append(
                compute_error_ratio(errors, run.region.contains_states(obs))
            )
        for name, (entering_share, true_error) in run.measure_rollouts().items():
            measurements[model, "entering_share", name].append(entering_share)
            measurements[model, "true_error", name].append(true_error)
        if (seed, model) == (first_seed, "default"):
            draw_figure(run, obs, errors_by_name).savefig(output_directory / "maze_errors.png", dpi=100)

    rows = [
        [*key, seed, f"{value:.4g}"]
        for key, values in measurements.items()
        for seed, value in zip(seed_range, values, strict=True)
    ]
    write_csv(output_directory / "offline.csv", ["model", "quantity", "subject", "seed", "value"], rows)
    print(format_summary(measurements))


if __name__ == "__main__":
    tyro.cli(main)
