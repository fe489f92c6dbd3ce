"""The cost of mbpo.py's rounds as the buffer grows, its memory at the end of a preset, and the whole run's hours.

python -m benchmarks.speed.late_run --env-id HalfCheetah-v4

The buffers hold copies of random transitions, and no rollout terminates.
"""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import psutil
import tyro

import mbpo
from benchmarks.common import collect_random_transitions, get_dims
from benchmarks.speed import projection, workloads
from benchmarks.speed.config import VALIDATION_INTERVAL, configure_benchmark, fix_update_count
from benchmarks.speed.projection import RoundCosts, StepCosts
from benchmarks.speed.timing import Workload, format_header, get_peak_gigabytes, measure_milliseconds

BUFFER_SIZES = (10_000, 100_000)
TIMED_STEP_COUNT = 10


class SyntheticRun:
    """The components of a run of mbpo.py, whose buffers can be filled without training."""

    def __init__(self, args: Any) -> None:
        self.args = args
        self.transitions = collect_random_transitions(args).storage
        self.collector = mbpo.Collector(args)
        env = self.collector.env
        self.device = mbpo.get_device(args)
        self.real_buffer = mbpo.ReplayBuffer(args.total_timesteps, env.obs_dim, env.action_dim, self.device)
        self.real_buffer.add(self.transitions)
        self.termination = mbpo.TerminationModel(*get_dims(self.real_buffer), args).to(self.device)
        self.rollouts = workloads.make_rollout_generator(args, self.real_buffer)
        self.agent = self.rollouts.agent
        self.model = self.rollouts.model

        # Compile each function before it is timed. A GPU captures its graph at the fourth call.
        self.fit_model(4)
        self.rollouts.generate_rollouts(4 if args.cuda else 1)
        self.update_agent = workloads.make_agent_updater(self.agent, self.real_buffer, self.rollouts.buffer, args)
        self.step_env(4, is_learning=True)

    def measure_seconds(self, function: Callable[..., object], *inputs: Any) -> float:
        return measure_milliseconds(Workload(partial(function, *inputs)), self.device) / 1000

    def fit_model(self, update_count: int) -> None:
        """Do all that a round of `train` does before its rollouts."""
        data, holdout = mbpo.split_holdout(self.real_buffer, self.args)
        self.agent.fit_scalers(data)
        self.termination.fit(data, holdout)
        self.model.args = fix_update_count(self.args, update_count)
        self.model.fit(data, holdout)

    def step_env(self, step_count: int, is_learning: bool = False) -> None:
        for _ in range(step_count):
            self.collector.step(self.agent.act(self.collector.obs))
            if is_learning:
                self.update_agent()

    def measure_round(self, buffer_size: int, update_count: int) -> RoundCosts:
        """Grow the real buffer. Separate a fit's costs by timing fits of 1 and of `update_count` updates."""
        workloads.fill_buffer(self.real_buffer, self.transitions, buffer_size)
        _, holdout = mbpo.split_holdout(self.real_buffer, self.args)
        validation = min(self.measure_seconds(self.model.compute_errors, holdout) for _ in range(3))
        short_fit = self.measure_seconds(self.fit_model, 1) - projection.count_validations(1) * validation
        long_fit = self.measure_seconds(self.fit_model, update_count)
        long_fit -= projection.count_validations(update_count) * validation
        update = (long_fit - short_fit) / (update_count - 1)
        length = mbpo.get_rollout_length(buffer_size, self.args)
        return RoundCosts(
            fit_setup=short_fit - update,
            update=update,
            validation_row=validation / len(holdout.obs),
            holdout_size=len(holdout.obs),
            rollout_step=self.measure_seconds(self.rollouts.generate_rollouts, length) / length,
        )

    def fill_model_buffer(self) -> None:
        """Fill it as if every retained round had the final rollout length."""
        buffer = self.rollouts.buffer
        workloads.fill_buffer(buffer, self.transitions, buffer.capacity)
        round_size = self.args.rollout_batch_size * mbpo.get_rollout_length(self.args.total_timesteps, self.args)
        self.rollouts.round_starts.extend(range(buffer.added_count - buffer.capacity, buffer.added_count, round_size))

    def measure_steps(self, directory: Path) -> StepCosts:
        """Every evaluation episode is assumed to reach the time limit. This writes a checkpoint to `directory`."""
        spec: Any = self.collector.env.spec
        components = dict(real_buffer=self.real_buffer, agent=self.agent, model=self.model, rollouts=self.rollouts)
        run = mbpo.Run(replace(self.args, run_dir=directory), components | dict(collector=self.collector))
        run.writer = Mock()
        return StepCosts(
            step=self.measure_seconds(self.step_env, TIMED_STEP_COUNT, True) / TIMED_STEP_COUNT,
            evaluation=self.measure_seconds(self.step_env, spec.max_episode_steps) * self.args.eval_episodes,
            checkpoint=self.measure_seconds(run.save),
        )


def print_rows(buffer_size: int, **values: float) -> None:
    for quantity, value in values.items():
        print(buffer_size, quantity, value if isinstance(value, int) else f"{value:.3g}", sep=",", flush=True)


def print_round(costs: RoundCosts, buffer_size: int, args: Any) -> None:
    fit_seconds = projection.project_fit(costs, args)
    length = mbpo.get_rollout_length(buffer_size, args)
    print_rows(
        buffer_size,
        update_ms=1000 * costs.update,
        fit_seconds=fit_seconds,
        rollout_length=length,
        rollout_seconds=length * costs.rollout_step,
        round_seconds=fit_seconds + length * costs.rollout_step,
    )


def print_report(args: Any, timed_updates: int, round_count: int) -> None:
    run = SyntheticRun(args)
    last_size = args.total_timesteps
    print(f"{format_header(args)}, {timed_updates} of {args.model_max_updates} updates timed")
    print("buffer_size,quantity,value")
    costs_by_size = {}
    for size in BUFFER_SIZES:
        if size < last_size:
            costs_by_size[size] = run.measure_round(size, timed_updates)
            print_round(costs_by_size[size], size, args)

    run.fill_model_buffer()
    with tempfile.TemporaryDirectory() as directory:
        for _ in range(round_count):
            costs_by_size[last_size] = run.measure_round(last_size, timed_updates)
            print_round(costs_by_size[last_size], last_size, args)
            step_costs = run.measure_steps(Path(directory))
            print_rows(
                last_size,
                **{f"{name}_seconds": seconds for name, seconds in step_costs._asdict().items()},
                model_rows=run.rollouts.buffer.size,
                resident_gb=psutil.Process().memory_info().rss / 1e9,
                peak_gb=get_peak_gigabytes(),
                checkpoint_gb=Path(directory, "checkpoint.pt").stat().st_size / 1e9,
                hours=projection.project_hours(costs_by_size, step_costs, args),
            )


def main(env_id: str = "Hopper-v4", timed_updates: int = 200, rounds: int = 1, num_threads: int | None = None) -> None:
    """Print CSV rows, on Linux. fit_seconds and hours are for the default fit without early stopping.

    Args:
        env_id: the task, whose preset gives the sizes
        timed_updates: updates per timed fit; fit_seconds is extrapolated unless this equals --model-max-updates
        rounds: repetitions at the last buffer size, which show whether memory grows
        num_threads: CPU threads (None: torch's default)
    """
    if timed_updates < VALIDATION_INTERVAL or rounds < 1:
        sys.exit(f"error: --timed-updates must be at least {VALIDATION_INTERVAL}, and --rounds at least 1")
    print_report(configure_benchmark(env_id, num_threads=num_threads), timed_updates, rounds)


if __name__ == "__main__":
    tyro.cli(main)
