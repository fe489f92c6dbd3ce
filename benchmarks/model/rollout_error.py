"""The true error of a checkpoint's rollouts at each depth, measured by stepping the simulator from the model's states.

python -m benchmarks.model.rollout_error runs/hopper --length 8
"""

import sys
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor

import mbpo
import p2p_mpc
import p2p_rl
from p2p_utils.checkpoints import load_script
from p2p_utils.errors import UsageError
from p2p_utils.model_quality import predict_ensemble_mean

type Sampler = Callable[[Tensor, Tensor], Tensor]  # (s, a) -> (r, s' - s)

# The tasks whose observation is the full state, except for this many leading positions that do not affect the dynamics.
OMITTED_POSITION_COUNTS = {"Hopper": 1, "HalfCheetah": 1, "InvertedPendulum": 0}


class Simulator:
    """Computes true outcomes at arbitrary observations."""

    def __init__(self, args: Any) -> None:
        task_name = mbpo.get_task_name(args.env_id)
        task_names = ", ".join(OMITTED_POSITION_COUNTS)
        mbpo.require(task_name in OMITTED_POSITION_COUNTS, f"the task is {task_name}, but must be one of {task_names}")
        is_unmodified = not args.obs_dims and not args.obs_noise_std and args.action_repeat == 1
        mbpo.require(is_unmodified, "the run must not use --obs-dims, --obs-noise-std or --action-repeat")
        self.omitted_position_count = OMITTED_POSITION_COUNTS[task_name]
        self.env = mbpo.make_env(args)

    def compute_outcome(self, obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        """Return (r, s' - s), or NaN if MuJoCo finds the state unstable and resets itself."""
        base_env: Any = self.env.unwrapped
        base_env.reset()
        state = np.pad(obs.astype(float), (self.omitted_position_count, 0))
        base_env.set_state(*np.split(state, [base_env.model.nq]))
        next_obs, reward, *_ = base_env.step(self.env.rescale_action(action))
        is_unstable = base_env.data.warning.number.any()
        return np.append(reward, next_obs - obs) * (np.nan if is_unstable else 1)

    def compute_errors(self, data: Any) -> Tensor:
        pairs = zip(data.obs.numpy(), data.action.numpy(), strict=True)
        true_outcomes = np.array([self.compute_outcome(obs, action) for obs, action in pairs], np.float32)
        return p2p_mpc.compute_error_norm(data.outcome - torch.from_numpy(true_outcomes))


class SavedRun:
    """The networks and real transitions of a run of mbpo.py, p2p_mpc.py or p2p_rl.py, on the CPU."""

    def __init__(self, run_dir: Path) -> None:
        script = load_script(run_dir)
        self.script_name = script.__name__
        saved_args, state = script.read_checkpoint(run_dir)
        planner_flag_names = {field.name for field in fields(p2p_mpc.Args)}
        common_flags = {name: value for name, value in vars(saved_args).items() if name in planner_flag_names}
        self.args = replace(p2p_mpc.Args(**common_flags), cuda=False, compile=False)
        torch.manual_seed(self.args.seed)
        trained = script.Trained(run_dir, p2p_mpc.make_env(self.args).unwrapped, cuda=False)
        self.agent = trained.agent
        self.model = trained.model
        self.termination = trained.termination
        dims = trained.env.obs_dim, trained.env.action_dim
        self.real_buffer = p2p_mpc.ReplayBuffer(self.args.buffer_size, *dims, torch.device("cpu"))
        self.real_buffer.load_state_dict(state["real_buffer"])

    def make_generator(self, sample_outcome: Sampler) -> p2p_mpc.RolloutGenerator:
        return p2p_mpc.RolloutGenerator(
            self.model, sample_outcome, self.termination, self.agent, self.real_buffer, self.args
        )


def make_samplers(run: SavedRun, plans: tuple[tuple[int, int], ...], predictor_updates: int) -> dict[str, Sampler]:
    """Fit new error predictors, and return the samplers by their names in the CSV files."""
    defaults = p2p_mpc.preset(run.args.env_id, compile=False, predictor_updates=predictor_updates)

    def fit_predictor(**flags: Any) -> p2p_mpc.ErrorPredictor:
        predictor = p2p_mpc.ErrorPredictor(run.model, replace(defaults, **flags))
        predictor.fit(*p2p_mpc.split_holdout(run.real_buffer, run.args))
        return predictor

    def make_planned_sampler(predictor: p2p_mpc.ErrorPredictor, **flags: Any) -> Sampler:
        return p2p_mpc.Planner(predictor, run.termination, run.agent, replace(defaults, **flags)).sample_outcome

    predictor = fit_predictor()
    samplers: dict[str, Sampler] = {"sample": run.model.sample_outcome}
    for count, horizon in plans:
        samplers[f"plan L={count} H={horizon}"] = make_planned_sampler(
            predictor, num_candidates=count, plan_horizon=horizon
        )
    literal_predictor = fit_predictor(disagreement_scale=0, predictor_sees_noise=False)
    samplers["plan with Algorithm 1's predictor"] = make_planned_sampler(literal_predictor)
    samplers["elite's mean"] = lambda obs, action: run.model.predict_outcome(obs, action)[0]
    samplers["mean of all elites"] = partial(predict_ensemble_mean, run.model)
    return samplers


@torch.no_grad()
def measure_errors(generator: Any, obs: Tensor, length: int, simulator: Simulator) -> list[Tensor]:
    """Return, for each depth, the true errors of the rollouts that have not ended before it."""
    errors: list[Tensor] = []
    while len(obs) and len(errors) < length:
        transitions, truncated = generator.step_model(obs)
        transitions = transitions.select(~truncated)
        errors.append(simulator.compute_errors(transitions))
        obs = transitions.next_obs[~transitions.terminated]
    return errors


def main(
    run_dir: Path,
    /,
    length: int = 8,
    rollouts: int = 2000,
    plans: tuple[tuple[int, int], ...] = ((4, 1), (4, 3), (4, 6), (6, 3), (16, 3)),
    predictor_updates: int = 5000,
) -> None:
    """Print CSV rows. All samplers use the same model, policy and start states.

    Args:
        run_dir: a run of mbpo.py, p2p_mpc.py or p2p_rl.py
        length: steps per rollout
        rollouts: number of start states
        plans: pairs of L and H for the planner
        predictor_updates: updates of the error predictor, which is fitted here on the run's real transitions
    """
    run = SavedRun(run_dir)
    args = run.args
    simulator = Simulator(args)
    samplers = make_samplers(run, plans, predictor_updates)
    start_obs = run.real_buffer.sample(rollouts).obs
    print("rollouts,depth,rows,unstable_rows,true_error,env_id,script,seed")
    for name, sample_outcome in samplers.items():
        torch.manual_seed(args.seed)
        errors_by_depth = measure_errors(run.make_generator(sample_outcome), start_obs, length, simulator)
        for depth, errors in [*enumerate(errors_by_depth, start=1), ("all", torch.cat(errors_by_depth))]:
            statistics = len(errors), int(errors.isnan().sum()), f"{errors.nanmean():.4f}"
            print(name, depth, *statistics, args.env_id, run.script_name, args.seed, sep=",")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except (mbpo.RunError, p2p_mpc.RunError, p2p_rl.RunError, UsageError, OSError) as error:
        sys.exit(f"error: {error}")
