"""Project the duration of a whole run of mbpo.py from the measured costs of its parts, in seconds."""

import math
from typing import Any, NamedTuple

import numpy as np

import mbpo
from benchmarks.speed.config import VALIDATION_INTERVAL


class RoundCosts(NamedTuple):
    fit_setup: float  # the part of a fit that processes the whole buffer: the split, the scalers and the scaling
    update: float
    validation_row: float
    holdout_size: float  # in rows
    rollout_step: float  # one step of all the rollouts


class StepCosts(NamedTuple):
    step: float  # one environment step and its SAC updates
    evaluation: float
    checkpoint: float


def count_validations(update_count: int) -> int:
    """A fit validates at its start, after each interval, and once more to select the elites."""
    return math.ceil(update_count / VALIDATION_INTERVAL) + 2


def project_fit(costs: RoundCosts, args: Any) -> float:
    """Return the seconds of the default fit when it uses its whole budget, which is its maximum."""
    validation_rows = count_validations(args.model_max_updates) * costs.holdout_size
    return costs.fit_setup + args.model_max_updates * costs.update + validation_rows * costs.validation_row


def project_hours(costs_by_size: dict[int, RoundCosts], step_costs: StepCosts, args: Any) -> float:
    """`costs_by_size` is in increasing order of buffer size, and is interpolated linearly."""
    learning_steps = args.total_timesteps - args.learning_starts
    seconds = learning_steps * (step_costs.step + step_costs.evaluation / args.eval_frequency)
    columns = np.transpose(list(costs_by_size.values()))
    for global_step in range(args.learning_starts, args.total_timesteps + 1, args.model_train_frequency):
        costs = RoundCosts(*(float(np.interp(global_step, list(costs_by_size), column)) for column in columns))
        seconds += project_fit(costs, args)
        seconds += costs.rollout_step * mbpo.get_rollout_length(global_step, args)
    return seconds * (1 + step_costs.checkpoint / args.checkpoint_seconds) / 3600
