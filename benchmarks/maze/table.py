"""Print the maze's Table 1 with paired intervals, after making the runs for which --input-table has no row.

python -m benchmarks.maze.table
python -m benchmarks.maze.table --input-table None --jobs 2
"""

import csv
import sys
from itertools import product
from pathlib import Path

import numpy as np
import tyro

from benchmarks.common import RESULTS_DIRECTORY, write_csv
from benchmarks.maze.runs import METHODS, complete_jobs, make_maze_job, validate_options
from p2p_utils.curves import read_curve
from p2p_utils.intervals import format_confidence_interval
from p2p_utils.table import format_markdown_table

type Returns = dict[tuple[str, float, int], float]  # by method, discard fraction and seed

FRACTIONS = (0.25, 0.5, 0.75, 1.0)
COLUMNS = ("method", "discard_fraction", "seed", "eval_return")


def read_returns(path: Path) -> Returns:
    returns = {}
    try:
        for row in csv.DictReader(path.read_text("utf-8-sig").splitlines()):
            returns[row["method"], float(row["discard_fraction"]), int(row["seed"])] = float(row["eval_return"])
    except (OSError, KeyError, TypeError, ValueError) as error:
        sys.exit(f"error: cannot read the columns {', '.join(COLUMNS)} from --input-table {path}: {error!r}")
    return returns


def format_summary(returns: Returns, seeds: range) -> str:
    """Differences are paired by seed, because both methods and all fractions share a seed's offline data."""
    values = np.array([returns[key] for key in product(METHODS, FRACTIONS, seeds)])
    mbpo_returns, p2p_returns = values.reshape(len(METHODS), len(FRACTIONS), len(seeds))
    mean_returns = (mbpo_returns + p2p_returns) / 2
    differences = [format_confidence_interval(row, "+.0f") for row in p2p_returns - mbpo_returns]
    changes = [format_confidence_interval(row, "+.0f") for row in mean_returns[1:] - mean_returns[0]]
    rows = [
        ["P2P-MPC", *map(format_confidence_interval, p2p_returns)],
        ["MBPO", *map(format_confidence_interval, mbpo_returns)],
        ["P2P-MPC minus MBPO", *differences],
        ["Change from 25%, mean of both", "", *changes],
    ]
    return format_markdown_table(["Discarded", *(f"{fraction:.0%}" for fraction in FRACTIONS)], rows)


def main(
    input_table: Path | None = RESULTS_DIRECTORY / "maze" / "table1.csv",
    output_directory: Path = Path("runs/maze"),
    seeds: int = 5,
    jobs: int = 2,
) -> None:
    """Print Table 1 in Markdown. Repeat the command to resume runs that were stopped.

    Args:
        input_table: rows to reuse, by default the committed ones (None: make every run)
        output_directory: receives the new runs, and table1.csv with the reused and the new rows
        seeds: number of seeds, from 1
        jobs: concurrent runs
    """
    validate_options(output_directory, seeds)
    seed_range = range(1, seeds + 1)
    returns = read_returns(input_table) if input_table else {}
    new_jobs = {}
    for seed, fraction, method in product(seed_range, FRACTIONS, METHODS):
        if (method, fraction, seed) not in returns:
            directory = output_directory / method / str(fraction)
            flags = ["--discard-fraction", str(fraction)]
            new_jobs[method, fraction, seed] = make_maze_job(directory, method, seed, flags)

    if new_jobs:
        if returns:
            print(f"warning: the rows of {input_table} may be from another version than the new runs", file=sys.stderr)
        complete_jobs(new_jobs.values(), jobs)
        for key, job in new_jobs.items():
            curve = read_curve(job.run_directory / "progress.csv")
            returns[key] = curve[max(curve)]
        write_csv(output_directory / "table1.csv", COLUMNS, ([*key, value] for key, value in returns.items()))
    print(format_summary(returns, seed_range))


if __name__ == "__main__":
    tyro.cli(main)
