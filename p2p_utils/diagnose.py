"""Measure the model of a run on new episodes of its policy: draw its errors, and print them as a table.

p2p-diagnose runs/hopper --output model.png

p2p-diagnose runs/mine --script mine.py
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro
from tqdm import tqdm

import cem_planner
from p2p_utils.checkpoints import load_script
from p2p_utils.diagnosis_figure import BIN_COUNT, draw_diagnoses
from p2p_utils.errors import UsageError, exit_on_usage_error
from p2p_utils.files import check_figure_path, find_files, save_figure
from p2p_utils.model_quality import Diagnosis, diagnose_run
from p2p_utils.table import format_markdown_table

MAX_STEPS = 1_000_000
MAX_HORIZON = 1000
TABLE_HORIZONS = (1, 5, 10, 30, 100)


@dataclass
class Args:
    directories: tyro.conf.Positional[list[Path]]
    """run directories, or directories that contain some"""
    output: Path = Path("model.png")
    """the figure's path; its extension selects the format"""
    script: str | None = None
    """path of your own script, which is executed for the runs that no installed script wrote"""
    env_id: str | None = None
    """the run's MODULE:ID, which permits importing that module"""
    steps: int = 2000
    """environment steps of the deterministic policy to measure on"""
    max_horizon: int = 100
    """longest open-loop prediction, in steps"""
    max_relative_error: float = cem_planner.Args.max_relative_error
    """threshold of the open-loop error, relative to the true change of state"""
    dims: tuple[int, ...] = ()
    """indices of the observation to draw a single run's trajectory of (default: 11, evenly spaced)"""


def validate_args(args: Args) -> None:
    check_figure_path(args.output)
    if not BIN_COUNT <= args.steps <= MAX_STEPS:
        raise UsageError(f"--steps is {args.steps}, but must be from {BIN_COUNT} to {MAX_STEPS:,}")
    if not 1 <= args.max_horizon <= MAX_HORIZON:
        raise UsageError(f"--max-horizon is {args.max_horizon}, but must be from 1 to {MAX_HORIZON:,}")
    if not 0 < args.max_relative_error <= 1:
        raise UsageError(f"--max-relative-error is {args.max_relative_error}, but must be a fraction, such as 0.3")


def describe_diagnosis(diagnosis: Diagnosis, max_error: float) -> dict[str, str]:
    errors = diagnosis.open_loop_errors
    horizon = diagnosis.find_longest_horizon(max_error)
    horizon_text = f"at least {horizon}" if horizon == len(errors) else str(horizon or "none")
    return {
        "Training steps": f"{diagnosis.step:,}",
        **{f"Open-loop error, H = {key}": f"{errors[key]:.1%}" for key in TABLE_HORIZONS if key in errors},
        f"Longest H under {max_error:.0%}": horizon_text,
        "Values within 2 deviations": f"{diagnosis.coverage:.1%}",
        **{f"{key}, rank correlation": f"{x.compute_correlation():.2f}" for key, x in diagnosis.rankings.items()},
    }


def format_diagnoses(diagnoses: dict[str, Diagnosis], max_error: float) -> str:
    """Several runs have a row each. A single run has a row per quantity."""
    descriptions = {name: describe_diagnosis(diagnosis, max_error) for name, diagnosis in diagnoses.items()}
    keys = list(dict.fromkeys(key for description in descriptions.values() for key in description))
    rows = [["Run", *keys], *([name, *(cells.get(key, "") for key in keys)] for name, cells in descriptions.items())]
    if len(diagnoses) == 1:
        rows = [list(column) for column in zip(*rows, strict=True)]
    return format_markdown_table(rows[0], rows[1:])


def diagnose_runs(args: Args) -> dict[str, Diagnosis]:
    """Of several runs, one that cannot be measured is skipped with a warning."""
    run_dirs = [path.parent for path in find_files(args.directories, "checkpoint.pt")]
    if not run_dirs:
        raise UsageError(f"found no checkpoint.pt in: {', '.join(map(str, args.directories))}")
    diagnoses = {}
    for run_dir in tqdm(run_dirs, "Measuring", unit="run", leave=False, disable=len(run_dirs) == 1):
        try:
            script = load_script(run_dir, args.script)
            diagnoses[str(run_dir)] = diagnose_run(script, run_dir, args.env_id, args.steps, args.max_horizon)
        except UsageError as error:
            if len(run_dirs) == 1:
                raise
            tqdm.write(f"warning: skipping {run_dir}: {error}", sys.stderr)
    if not diagnoses:
        raise UsageError(f"none of the {len(run_dirs)} runs could be measured")
    return diagnoses


def main(arguments: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=arguments, prog="p2p-diagnose", description=__doc__)
    sys.dont_write_bytecode = True  # importing --script must not change its run directory
    with exit_on_usage_error():
        validate_args(args)
        diagnoses = diagnose_runs(args)
        print(format_diagnoses(diagnoses, args.max_relative_error))
        save_figure(draw_diagnoses(diagnoses, args.max_relative_error, args.dims), args.output)


if __name__ == "__main__":
    main()
