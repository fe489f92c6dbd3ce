"""Use a run's learned model as a Gymnasium environment.

python -m recipes.model_env --run-dir runs/hopper --env-id Hopper-v4
"""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

import mbpo


class ModelEnv(gym.Env):
    """Starts from the real environment's reset, then samples the model. Observations are flat, actions in [-1, 1]."""

    def __init__(self, trained: mbpo.Trained) -> None:
        self.trained = trained
        self.observation_space = trained.env.observation_space
        self.action_space = trained.env.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.obs, _ = self.trained.env.reset(seed=seed, options=options)
        return self.obs, {}

    @torch.no_grad()
    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        inputs = [torch.tensor(x, dtype=torch.float32)[None] for x in (self.obs, np.clip(action, -1, 1))]
        with mbpo.isolate_rng(self.trained.args, int(self.np_random.integers(2**31))):  # follows the seed of `reset`
            outcome = self.trained.model.sample_outcome(*inputs)
            terminated = self.trained.termination(*inputs, outcome)
        self.obs = self.obs + outcome[0, 1:].numpy()
        return self.obs, outcome[0, 0].item(), terminated.item(), False, {}


def main(run_dir: Path, env_id: str, max_episode_steps: int = 200) -> None:
    """Print the return of the run's policy in its model."""
    real_env = mbpo.make_env(mbpo.preset(env_id, evaluate=run_dir)).env  # with the run's own task flags
    trained = mbpo.Trained(run_dir, real_env, cuda=False)
    env = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(ModelEnv(trained), max_episode_steps))
    obs, info = env.reset(seed=0)
    while "episode" not in info:
        obs, *_, info = env.step(trained.agent.act(obs, deterministic=True))
    print(f"Return of {info['episode']['l']} steps in the model: {info['episode']['r']:.1f}")


if __name__ == "__main__":
    tyro.cli(main)
