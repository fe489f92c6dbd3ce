"""Instrument a training run, so that it counts its work and pauses after each phase."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import torch

WORK_COUNTERS = ("ensemble_updates", "validation_rows", "sac_updates", "rollout_rows", "evaluation_steps")


class Phase(StrEnum):
    STARTUP = "startup and warm-up"
    FIRST_ROUND = "first fit and rollouts"
    FIRST_UPDATES = "first step's SAC updates"
    STEPS = "steps and SAC updates"
    LATER_ROUND = "later fits and rollouts"
    SHUTDOWN = "last step and shutdown"


@dataclass
class Probe:
    """Sends each completed phase, with the work counted so far, and blocks until the parent process replies."""

    connection: Connection
    updates_per_step: int
    round_count: int = 0
    work: Counter[str] = field(default_factory=Counter)

    def end_phase(self, phase: Phase) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.connection.send((phase, self.work))
        if phase != Phase.SHUTDOWN:
            self.connection.recv()

    def start_round(self) -> None:
        self.end_phase(Phase.STEPS if self.round_count else Phase.STARTUP)

    def end_round(self, rollout_row_count: int) -> None:
        self.work["rollout_rows"] += rollout_row_count
        self.end_phase(Phase.LATER_ROUND if self.round_count else Phase.FIRST_ROUND)
        self.round_count += 1

    def add_sac_updates(self, count: int) -> None:
        self.work["sac_updates"] += count
        if self.work["sac_updates"] == self.updates_per_step:
            self.end_phase(Phase.FIRST_UPDATES)

    def count_work(
        self, function: Callable[..., Any], counter_name: str, get_amount: Callable[[Any], int] = lambda _: 1
    ) -> Callable[..., Any]:
        """Wrap `function` to add `get_amount` of its first argument to a counter at each call."""

        def call_and_count(*inputs: Any, **options: Any) -> Any:
            self.work[counter_name] += get_amount(inputs[0])
            return function(*inputs, **options)

        return call_and_count


def train_script(script: Any, args: Any, probe: Probe) -> None:
    """Run `script.train`, and report its phases and its work to `probe`."""
    build_networks = script.build_networks
    split_holdout = script.split_holdout
    evaluate_policy = script.evaluate_policy
    time_phase = script.Run.time_phase

    def build_counted_networks(*inputs: Any) -> dict[str, Any]:
        networks = build_networks(*inputs)
        model = networks["model"]
        model.compiled_update = probe.count_work(model.compiled_update, "ensemble_updates")
        model.compute_errors = probe.count_work(model.compute_errors, "validation_rows", count_rows)
        return networks

    def split_and_report(*inputs: Any) -> Any:
        probe.start_round()
        return split_holdout(*inputs)

    def evaluate_and_count(make_policy: Callable, env: Any, *inputs: Any) -> Any:
        with patch.object(env, "step", probe.count_work(env.step, "evaluation_steps")):
            return evaluate_policy(make_policy, env, *inputs)

    @contextmanager
    def time_and_report(run: Any, phase: str) -> Iterator[None]:
        with time_phase(run, phase):
            yield
        if phase == "rollout":
            generator = next(x for x in run.components.values() if isinstance(x, script.RolloutGenerator))
            probe.end_round(generator.buffer.added_count - generator.round_starts[-1])
        if phase == "policy":
            probe.add_sac_updates(args.updates_per_step)

    with (
        patch.object(script, "build_networks", build_counted_networks),
        patch.object(script, "split_holdout", split_and_report),
        patch.object(script, "evaluate_policy", evaluate_and_count),
        patch.object(script.Run, "time_phase", time_and_report),
    ):
        script.train(args)


def count_rows(batch: Any) -> int:
    return len(batch.obs)
