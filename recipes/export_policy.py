"""Export a run's deterministic policy to a file that needs only torch.

python -m recipes.export_policy --run-dir runs/hopper --env-id Hopper-v4
"""

from pathlib import Path

import gymnasium as gym
import torch
import tyro
from torch import Tensor, nn

import mbpo


class Policy(nn.Module):
    """Maps flat float32 observations [rows, obs_dim] to flat actions in the environment's units."""

    def __init__(self, trained: mbpo.Trained) -> None:
        super().__init__()
        self.obs_dim = trained.env.obs_dim
        self.scaler = trained.agent.scaler
        self.actor = trained.agent.actor.requires_grad_(False)
        self.action_bias = nn.Buffer(torch.tensor(trained.env.action_bias).flatten())
        self.action_scale = nn.Buffer(torch.tensor(trained.env.action_scale).flatten())

    def forward(self, obs: Tensor) -> Tensor:
        mean, _ = self.actor(self.scaler(obs[:, : self.obs_dim]))[0].chunk(2, -1)
        return self.action_bias + self.action_scale * mean.tanh()


def main(run_dir: Path, env_id: str, output: Path = Path("policy.pt2")) -> None:
    """Write the policy to `output`. It accepts any number of rows."""
    env = mbpo.make_env(mbpo.preset(env_id, evaluate=run_dir)).env  # with the run's own task flags
    policy = Policy(mbpo.Trained(run_dir, env, cuda=False, precision="float32"))
    example_obs = torch.zeros(2, gym.spaces.flatdim(env.observation_space))
    program = torch.export.export(policy, (example_obs,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, output)


if __name__ == "__main__":
    tyro.cli(main)
