"""Act by planning with `cem` through the model of an MBPO run. Its policy only supplies the value beyond the horizon.

python -m recipes.plan_with_cem --run-dir runs/hopper --env-id Hopper-v4
"""

from functools import partial
from pathlib import Path

import torch
import tyro
from torch import Tensor
from tqdm import trange

import mbpo
from cem_planner import Plan, cem


@torch.no_grad()
def score_sequences(trained: mbpo.Trained, obs: Tensor, sequences: Tensor) -> Tensor:
    """Return the discounted reward of each of `sequences` [N, H, action_dim], plus the value of its last state."""
    obs = obs.expand(len(sequences), -1)
    total = torch.zeros(len(sequences))
    discount = torch.ones(len(sequences))
    for action in sequences.unbind(1):
        outcome, _ = trained.model.predict_outcome(obs, action)
        total += discount * outcome[:, 0]
        discount *= trained.args.gamma * ~trained.termination(obs, action, outcome)
        obs = obs + outcome[:, 1:]
    agent = trained.agent
    action, _ = agent.get_action(obs, deterministic=True)
    return total + discount * agent.reward_scale * agent.critics(agent.scaler(obs), action)


def main(run_dir: Path, env_id: str, horizon: int = 3, max_episode_steps: int = 200) -> None:
    """Print the return of one episode in the real environment."""
    real_env = mbpo.make_env(mbpo.preset(env_id, evaluate=run_dir)).env  # with the run's own task flags
    trained = mbpo.Trained(run_dir, real_env, cuda=False)
    high = torch.ones(horizon, trained.env.action_dim)
    start = Plan(mean=0 * high, std=0.5 * high, best=torch.zeros(0, *high.shape))
    torch.manual_seed(0)
    obs, _ = trained.env.reset(seed=0)
    rewards = []
    for _ in trange(max_episode_steps, leave=False):
        plan = cem(partial(score_sequences, trained, torch.tensor(obs)), start, -high, high)
        obs, reward, terminated, truncated, _ = trained.env.step(plan.mean[0].numpy())
        rewards.append(reward)
        if terminated or truncated:
            break
    print(f"Return of {len(rewards)} planned steps: {sum(rewards):.1f}")


if __name__ == "__main__":
    tyro.cli(main)
