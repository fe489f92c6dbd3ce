"""Run scripts x tasks x seeds x a grid of flags. Repeat the command to skip finished runs and resume the others.

p2p-sweep --scripts mine.py mbpo --env-ids Hopper-v4 --seeds 1 2 3 --grid num-candidates=2,4,8 --jobs 4

p2p-sweep --flags "--total-timesteps 15000" --jobs 18 --slurm partition gpu gres gpu:1 time 4:00:00
"""

import sys
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import tyro

from p2p_utils.errors import UsageError, exit_on_usage_error
from p2p_utils.grid import build_jobs
from p2p_utils.jobs import check_concurrency, run_jobs


@dataclass
class Args:
    scripts: tuple[str, ...] = ("mbpo", "p2p_mpc", "p2p_rl")
    """paths of scripts, or names of installed ones"""
    env_ids: tuple[str, ...] | None = None
    """tasks, for the scripts that have --env-id (None: Hopper-v4 HalfCheetah-v4)"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """one run of each variant per seed"""
    flags: Annotated[list[str], tyro.conf.UseAppendAction] = field(default_factory=list)
    """fixed flags, as one quoted string; each applies to the scripts that have it"""
    grid: Annotated[list[list[str]], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="NAME=VALUE,VALUE ...")] = field(
        default_factory=list
    )
    """flags to vary; each script runs every combination of the flags that it has"""
    output_directory: Annotated[Path, tyro.conf.arg(aliases=["--folder"])] = Path("runs/sweep")
    """a run's directory is OUTPUT_DIRECTORY/ENV_ID/VARIANT/seedN"""
    jobs: int = 1
    """concurrent runs on each visible GPU, or on the CPU if no GPU is used, or in total on Slurm"""
    mps: bool = True
    """share a GPU through a private daemon of NVIDIA's Multi-Process Service, where it is available"""
    slurm: dict[str, str] = field(default_factory=dict)
    """NAME VALUE pairs for submitit's SlurmExecutor, such as partition, gres, cpus_per_task and time (240 minutes)"""


def escape_option_values(arguments: list[str]) -> list[str]:
    """Prefix a space to the values of --flags and srun_args. tyro takes a value that starts with - for an option."""
    return [
        f" {argument}" if previous in ("--flags", "srun_args", "srun-args") else argument
        for previous, argument in pairwise(["", *arguments])
    ]


def run_sweep(args: Args) -> None:
    check_concurrency(args.jobs)
    grid_entries = [entry for entries in args.grid for entry in entries]
    jobs = build_jobs(args.scripts, args.env_ids, args.seeds, " ".join(args.flags), grid_entries, args.output_directory)
    if args.slurm:
        if find_spec("submitit") is None:
            raise UsageError("--slurm needs submitit: pip install submitit")
        from p2p_utils.slurm import run_jobs_on_slurm

        failed_jobs = run_jobs_on_slurm(jobs, args.jobs, args.slurm, args.output_directory / "slurm")
    else:
        failed_jobs = run_jobs(jobs, args.jobs, args.mps)
    if failed_jobs:
        output_paths = "".join(f"\n  {job.run_directory / 'output.txt'}" for job in failed_jobs)
        message = f"error: {len(failed_jobs)} of {len(jobs)} runs failed. Their output is in:{output_paths}"
        if any("but the run has" in job.read_last_message() for job in failed_jobs):
            message += "\nTo keep both settings, move the changed flag to --grid, or change --output-directory."
        sys.exit(message)


def main(arguments: list[str] | None = None) -> None:
    arguments = escape_option_values(sys.argv[1:] if arguments is None else arguments)
    with exit_on_usage_error():
        run_sweep(tyro.cli(Args, args=arguments, prog="p2p-sweep", description=__doc__))


if __name__ == "__main__":
    main()
