"""Run maze_uncertainty.py several times, outside the committed results."""

import sys
from collections.abc import Iterable
from pathlib import Path

from benchmarks.common import RESULTS_DIRECTORY
from p2p_utils.errors import UsageError
from p2p_utils.jobs import Job, run_jobs

METHODS = ("mbpo", "p2p_mpc")
LENGTH_FLAGS = ["--total-timesteps", "2000", "--eval-frequency", "2000"]  # enough to solve the maze with all its data


def validate_options(output_directory: Path, seed_count: int) -> None:
    if output_directory.resolve().is_relative_to(RESULTS_DIRECTORY):
        sys.exit(f"error: --output-directory must be outside {RESULTS_DIRECTORY}, which holds the committed results")
    if seed_count < 1:
        sys.exit(f"error: --seeds must be positive, but is {seed_count}")


def make_maze_job(parent_directory: Path, method: str, seed: int, flags: list[str]) -> Job:
    flags = ["--method", method, *flags, *LENGTH_FLAGS, "--seed", str(seed)]
    return Job("maze_uncertainty", parent_directory / f"seed{seed}", flags)


def complete_jobs(jobs: Iterable[Job], jobs_per_device: int) -> None:
    """Run or resume the unfinished `jobs`, and exit if any fails."""
    try:
        failed_jobs = run_jobs(list(jobs), jobs_per_device)
    except UsageError as error:
        sys.exit(f"error: {error}")
    if failed_jobs:
        sys.exit(f"error: {len(failed_jobs)} runs failed. See output.txt in their run directories")
