"""Select the learning curves that a table of returns summarises."""

from dataclasses import replace
from pathlib import Path

from p2p_utils.errors import UsageError
from p2p_utils.runs import find_runs
from p2p_utils.variants import Variant, group_runs


def group_runs_until(directories: tuple[Path, ...], last_step: int) -> dict[str, list[Variant]]:
    """Return each task's variants, from the runs that were evaluated at `last_step`, truncated there."""
    runs = [
        replace(run, total_timesteps=last_step, curve={step: x for step, x in run.curve.items() if step <= last_step})
        for run in find_runs(directories)
        if last_step in run.curve
    ]
    if not runs:
        raise UsageError(f"no run was evaluated at step {last_step:,}")
    return group_runs(sorted(runs, key=lambda run: run.seed))
