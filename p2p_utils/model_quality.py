"""Measure a run's dynamics model on new episodes of its policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

import cem_planner
from p2p_mpc import compute_error_norm
from p2p_utils.checkpoints import convert_run_errors, open_run
from p2p_utils.errors import UsageError

FIRST_EPISODE_INDEX = 2**40  # selects reset seeds that training has not used
ERROR_PARTICLE_COUNT = 20
TRAJECTORY_PARTICLE_COUNT = 500


class Ranking(NamedTuple):
    """One estimate of the model's error, and the true error, of each transition."""

    estimates: np.ndarray
    errors: np.ndarray

    def compute_correlation(self) -> float:
        return float(stats.spearmanr(self.estimates, self.errors).statistic)


class Trajectory(NamedTuple):
    """The reward and the next observation after each of H real actions."""

    true_values: np.ndarray  # [H, 1 + obs_dim]
    particles: np.ndarray  # [H, particles, 1 + obs_dim]


@dataclass
class Diagnosis:
    step: int
    open_loop_errors: dict[int, float]
    """by horizon, relative to the true change of state"""
    coverage: float
    """of the varying dimensions of one-step outcomes, the fraction that are within two standard deviations"""
    rankings: dict[str, Ranking]
    trajectory: Trajectory

    def find_longest_horizon(self, max_error: float) -> int:
        """Return the horizon that the CEM planner's rule selects, or 0 if one step already exceeds `max_error`."""
        is_accurate = self.open_loop_errors[1] < max_error
        return cem_planner.choose_horizon(self.open_loop_errors, max_error) if is_accurate else 0


def predict_gaussians(model: Any, obs: Tensor, action: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Return the means and the standard deviations of the outcome in the task's units, [members, rows, 1 + obs_dim]."""
    mean, log_var = model(model.make_inputs(obs, action), members)
    return model.outcome_scaler.inverse_transform(mean), model.outcome_scaler.std * (log_var / 2).exp()


def predict_ensemble_mean(model: Any, obs: Tensor, action: Tensor) -> Tensor:
    """Return the mean outcome of all the elites, with no noise."""
    return predict_gaussians(model, obs, action, model.elite_indices)[0].mean(0)


def sample_particles(model: Any, obs: Tensor, action: Tensor) -> Tensor:
    """Sample outcomes for `obs` [particles, rows, obs_dim]. Each particle uses one elite at every call."""
    members = model.elite_indices[torch.arange(len(obs)) % len(model.elite_indices)]
    return torch.normal(*predict_gaussians(model, obs, action, members))


def collect_episodes(script: Any, trained: Any, collector: Any, step_count: int) -> Any:
    """Return `step_count` transitions of the deterministic policy, in order."""
    buffer = script.ReplayBuffer(step_count, trained.env.obs_dim, trained.env.action_dim, torch.device("cpu"))
    collector.start_episode(FIRST_EPISODE_INDEX)
    for _ in cem_planner.show_progress(range(step_count), "collecting episodes"):
        if not collector.episode_actions:
            trained.reset()
        buffer.add(collector.step(trained.policy(collector.obs))[0])
    return buffer.storage


def measure_open_loop_errors(model: Any, data: Any, max_horizon: int) -> dict[int, float]:
    """Apply the CEM planner's measure. The horizons end at the length of the longest episode."""
    settings = cem_planner.Args(num_particles=ERROR_PARTICLE_COUNT, max_horizon=max_horizon)
    with cem_planner.show_progress(desc="predicting", total=max_horizon) as progress:

        def sample_with_progress(obs: Tensor, action: Tensor) -> Tensor:
            progress.update()
            return sample_particles(model, obs, action)

        return dict(enumerate(cem_planner.compute_open_loop_errors(sample_with_progress, data, settings), start=1))


def predict_trajectory(model: Any, data: Any, max_horizon: int) -> Trajectory:
    """Replay the actions in the middle of the longest episode through the model."""
    episode_ends = (~cem_planner.get_continuation_mask(data)).nonzero()[:, 0] + 1
    episode = max(torch.arange(len(data.obs)).tensor_split(episode_ends), key=len)
    rows = data.select(episode[max(len(episode) - max_horizon, 0) // 2 :][:max_horizon])
    obs = rows.obs[:1].expand(len(model.elite_indices), TRAJECTORY_PARTICLE_COUNT // len(model.elite_indices) + 1, -1)
    particles = []
    for action in rows.action:
        outcome = sample_particles(model, obs, action.expand(*obs.shape[:2], -1))
        obs = obs + outcome[..., 1:]
        particles.append(torch.cat([outcome[..., :1], obs], -1).flatten(0, 1))
    return Trajectory(torch.cat([rows.reward[:, None], rows.next_obs], 1).numpy(), torch.stack(particles).numpy())


def measure_uncertainty(trained: Any, data: Any) -> tuple[float, dict[str, Ranking]]:
    """Return the coverage and the rankings. A constant estimate, such as one elite's disagreement, ranks nothing."""
    means, stds = predict_gaussians(trained.model, data.obs, data.action, trained.model.elite_indices)
    residuals = means.mean(0) - data.outcome
    noise = stds.square().mean(0).sqrt()
    disagreement = means.std(0, correction=0)
    is_covered = residuals.abs() <= 2 * noise.hypot(disagreement)
    is_varying = data.outcome.diff(dim=0).any(0)
    errors = compute_error_norm(residuals)
    pairs = {
        "Predicted noise": (compute_error_norm(noise), errors),
        "Disagreement": (compute_error_norm(disagreement), errors),
    }
    if hasattr(trained, "error_predictor"):  # it scores one sample of the model, not the elites' mean
        outcome, predicted_errors = trained.error_predictor(data.obs, data.action)
        pairs["Error predictor"] = predicted_errors, compute_error_norm(outcome - data.outcome)
    rankings = {name: Ranking(*map(Tensor.numpy, pair)) for name, pair in pairs.items() if all(map(Tensor.std, pair))}
    return is_covered[:, is_varying].float().mean().item(), rankings


@torch.no_grad()
def diagnose_run(script: Any, run_dir: Path, env_id: str | None, step_count: int, max_horizon: int) -> Diagnosis:
    with convert_run_errors(script):
        trained, collector = open_run(script, run_dir, env_id)
        torch.manual_seed(trained.args.seed)
        with collector.env:
            if (trained.model.input_scaler.std == 1).all():
                raise UsageError(f"{run_dir} has no fitted model: it is still in its warm-up, or has --real-ratio 1")
            data = collect_episodes(script, trained, collector, step_count)
    errors = measure_open_loop_errors(trained.model, data, max_horizon)
    trajectory = predict_trajectory(trained.model, data, max_horizon)
    return Diagnosis(trained.step, errors, *measure_uncertainty(trained, data), trajectory)
