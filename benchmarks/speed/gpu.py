"""SAC updates per second on one GPU, summed over concurrent runs of mbpo.py that the sweep packs on it.

python -m benchmarks.speed.gpu
"""

import csv
import sys
import tempfile
from pathlib import Path

import tyro

import mbpo
from benchmarks.speed.config import configure_benchmark
from benchmarks.speed.timing import format_header
from p2p_utils.jobs import Job, allocate_slots, execute_jobs, warm_compile_cache


def read_rates(run_dir: Path, args: mbpo.Args) -> tuple[float, float]:
    """Return a run's SAC updates per second of wall time: after its first round, and since it opened its directory."""
    with open(run_dir / "progress.csv") as file:
        seconds = {int(row["step"]): float(row["wall_seconds"]) for row in csv.DictReader(file)}
    first_step = min(step for step in seconds if step > args.learning_starts)
    last_step = max(seconds)
    steady_rate = args.updates_per_step * (last_step - first_step) / (seconds[last_step] - seconds[first_step])
    return steady_rate, args.updates_per_step * (last_step - args.learning_starts) / seconds[last_step]


def main(env_id: str = "Hopper-v4", jobs: tuple[int, ...] = (1, 4, 8, 16), steps: int = 2000, mps: bool = True) -> None:
    """Print a CSV row for each number of `jobs`. Each run has default flags, and goes `steps` past the warm-up.

    The steady rate includes fits, rollouts, environment steps and evaluations, so a long run approaches it.
    """
    args = configure_benchmark(env_id, compile=False)
    if steps <= args.eval_frequency:
        sys.exit(f"error: --steps must exceed {args.eval_frequency}, the interval between timed evaluations")
    print(format_header(args))
    print("jobs,mps,steady_updates_per_second,updates_per_second_with_startup", flush=True)
    flags = ["--env-id", env_id, "--total-timesteps", str(args.learning_starts + steps)]
    with tempfile.TemporaryDirectory() as directory:
        for job_count in sorted(jobs, reverse=True):
            seeds = map(str, range(1, job_count + 1))
            runs = [Job("mbpo", Path(directory, str(job_count), seed), [*flags, "--seed", seed]) for seed in seeds]
            with allocate_slots(runs, job_count, mps) as slots:
                if job_count == max(jobs):
                    warm_compile_cache(runs, slots)
                for failed_run in execute_jobs(runs, slots, verbose=False):
                    sys.exit(f"error: a run failed: {failed_run.read_last_message()}")
            rates = zip(*(read_rates(run.run_directory, args) for run in runs), strict=True)
            print(job_count, slots.uses_mps, *(f"{sum(column):.0f}" for column in rates), sep=",", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
