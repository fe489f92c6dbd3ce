"""The cost of each variant of MBPO over MBPO's, with default sizes. The runs alternate twice per round.

python -m benchmarks.speed.variant_cost --env-id HalfCheetah-v4 --num-threads 1
"""

import sys
from typing import Any

import numpy as np
import tyro

from benchmarks.speed.config import configure_benchmark
from benchmarks.speed.probe import Phase
from benchmarks.speed.timing import format_header, summarize_ratios
from benchmarks.speed.whole_run import TimedRun, time_runs

# p2p_rl's flags put DualDICE's updates in every timed round, and omit its warm-up, which a run has once.
SCRIPT_FLAGS: dict[str, dict[str, Any]] = {
    "mbpo": {},
    "p2p_mpc": {},
    "p2p_rl": dict(dice_start_step=1, dice_warmup_updates=1),
    "dhmbpo": {},
}


def get_round_seconds(run: TimedRun) -> list[float]:
    """Return the time of each round's steps and the next fit and rollouts. The first compiles, and is omitted."""
    fit_seconds = run.seconds[Phase.LATER_ROUND][1:]
    step_seconds = run.seconds[Phase.STEPS][-len(fit_seconds) :]  # DualDICE's warm-up adds a phase at the start
    return np.add(step_seconds, fit_seconds).tolist()


def print_table(runs: list[TimedRun], steps_per_round: int) -> None:
    print("script,milliseconds_per_step,median_ratio,min_ratio,max_ratio")
    for run in runs:
        milliseconds = 1000 * np.median(get_round_seconds(run)) / steps_per_round
        ratios = summarize_ratios(get_round_seconds(run), get_round_seconds(runs[0]))
        print(run.name, f"{milliseconds:.1f}", *ratios, sep=",")


def main(env_id: str = "HalfCheetah-v4", round_count: int = 3, num_threads: int | None = None) -> None:
    """Print a CSV table. Compilation and evaluation are not counted.

    Args:
        env_id: the task
        round_count: number of timed rounds
        num_threads: CPU threads (None: torch's default)
    """
    if round_count < 1:
        sys.exit(f"error: --round-count must be positive, but is {round_count}")
    args = configure_benchmark(env_id, num_threads=num_threads, compile=False)
    step_count = args.learning_starts + (round_count + 1) * args.model_train_frequency
    common_flags = dict(total_timesteps=step_count, eval_frequency=step_count, num_threads=num_threads)
    common_flags["checkpoint_seconds"] = 10**9  # the interval includes the time for which a run is paused
    flags_by_name = {name: common_flags | flags for name, flags in SCRIPT_FLAGS.items()}
    runs = time_runs(flags_by_name, env_id, use_cold_cache=False)
    print(f"{format_header(args)}, {round_count} rounds")
    print_table(runs, args.model_train_frequency)


if __name__ == "__main__":
    tyro.cli(main)
