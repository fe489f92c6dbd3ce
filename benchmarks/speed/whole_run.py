"""Time whole runs of the scripts and of mbrl-lib's MBPO, from process start, including compilation and evaluation.

python -m benchmarks.speed.whole_run --env-id Hopper-v4

Each run is a process. They alternate phase by phase, so that a change in the machine's speed affects all of them.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import tyro

from benchmarks.speed.config import NO_EARLY_STOPPING, configure_benchmark, get_equal_work_flags, require_baselines
from benchmarks.speed.probe import WORK_COUNTERS, Phase
from benchmarks.speed.timing import format_header, summarize_ratios
from benchmarks.speed.worker import BASELINE, run_implementation

TOTALS = {
    "whole run": list(Phase),
    "time to first SAC update": [Phase.STARTUP, Phase.FIRST_ROUND, Phase.FIRST_UPDATES],
}


class TimedRun:
    """A training run in a child process, which executes only during `run_phase`."""

    def __init__(self, name: str, env_id: str, flags: dict[str, Any], directory: Path, use_cold_cache: bool) -> None:
        self.name = name
        self.seconds: dict[Phase, list[float]] = defaultdict(list)
        self.work: Counter[str] = Counter()
        self.variables = {"TORCHINDUCTOR_CACHE_DIR": str(directory / "cache" / name)} if use_cold_cache else {}
        context = multiprocessing.get_context("spawn")
        self.connection, self.child_connection = context.Pipe()
        inputs = name, env_id, flags | dict(run_dir=directory / name), self.child_connection
        self.process = context.Process(target=run_implementation, args=inputs)

    def run_phase(self) -> Phase:
        start_time = time.perf_counter()
        if self.process.pid is None:
            with patch.dict(os.environ, self.variables):
                self.process.start()
            self.child_connection.close()  # so that `recv` raises EOFError if the child exits
        else:
            self.connection.send(None)
        try:
            phase, self.work = self.connection.recv()
        except EOFError:
            sys.exit(f"error: the run of {self.name} failed")
        self.seconds[phase].append(time.perf_counter() - start_time)
        if phase == Phase.SHUTDOWN:
            self.process.join()  # its exit must not compete with the next run's phase
        return phase

    def sum_seconds(self, phases: list[Phase]) -> float:
        return sum(sum(self.seconds[phase]) for phase in phases)


def time_runs(flags_by_name: dict[str, dict[str, Any]], env_id: str, use_cold_cache: bool) -> list[TimedRun]:
    with tempfile.TemporaryDirectory() as directory:
        runs = [TimedRun(name, env_id, flags, Path(directory), use_cold_cache) for name, flags in flags_by_name.items()]
        active_runs = runs
        try:
            while active_runs:
                active_runs = [run for run in active_runs if run.run_phase() != Phase.SHUTDOWN]
        finally:
            for run in runs:
                if run.process.is_alive():
                    run.process.kill()  # a paused script would defer SIGTERM to the end of its step
                    run.process.join()
    return runs


def print_table(runs: list[TimedRun]) -> None:
    reference = runs[0]
    for run in runs:
        print(f"# {run.name}:", ", ".join(f"{run.work[name]} {name}" for name in WORK_COUNTERS))
        excess = [name for name in WORK_COUNTERS if reference.work[name] > run.work[name]]
        if excess:
            print(f"# warning: unequal work, as {reference.name} has more {' and '.join(excess)} than {run.name}")
    print("implementation,phase,seconds,speed_up,median_speed_up,min_speed_up,max_speed_up")
    for run in runs:
        for label, phases in (TOTALS | {phase.value: [phase] for phase in Phase}).items():
            if seconds := run.sum_seconds(phases):
                is_repeated = label in (Phase.STEPS, Phase.LATER_ROUND)
                phase = phases[0]
                ratios = summarize_ratios(reference.seconds[phase], run.seconds[phase]) if is_repeated else [""] * 3
                speed_up = reference.sum_seconds(phases) / seconds
                print(run.name, label, f"{seconds:.1f}", f"{speed_up:.2f}", *ratios, sep=",")


def main(
    env_id: str = "Hopper-v4",
    steps: int = 2000,
    num_threads: int | None = None,
    precision: Literal["auto", "float32", "bfloat16"] = "auto",
    implementations: tuple[Literal["mbrl-lib", "mbpo", "p2p_mpc"], ...] = ("mbrl-lib", "mbpo", "p2p_mpc"),
    cold_cache: bool = True,
) -> None:
    """Print each run's work and a CSV table. A speed-up is the first implementation's time over the row's.

    The median, minimum and maximum are over the rounds. Fits use their whole budget, and rollouts have length 1.

    Args:
        env_id: the task, for which MBPO's published sizes are used
        steps: environment steps after the warm-up, a multiple of the preset's --model-train-frequency
        num_threads: CPU threads (None: torch's default)
        precision: the scripts'; mbrl-lib uses float32
        implementations: the runs to time
        cold_cache: give each run an empty compiler cache
    """
    if BASELINE in implementations:
        require_baselines()
    sizes = get_equal_work_flags(env_id)
    args = configure_benchmark(env_id, num_threads=num_threads, precision=precision, compile=False, **sizes)
    if steps < 0 or steps % args.model_train_frequency:
        sys.exit(f"error: --steps must be a non-negative multiple of {args.model_train_frequency}, but is {steps}")
    flags = dict(
        sizes,
        total_timesteps=args.learning_starts + steps,
        rollout_schedule=(0, 1, 1, 1),
        model_patience=NO_EARLY_STOPPING,
        num_threads=num_threads,
        precision=precision,
    )
    runs = time_runs(dict.fromkeys(implementations, flags), env_id, cold_cache)
    print(f"{format_header(args)}, {steps} steps, {'cold' if cold_cache else 'warm'} cache")
    print_table(runs)


if __name__ == "__main__":
    tyro.cli(main)
