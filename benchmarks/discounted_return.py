"""A saved agent's return beside its discounted return, which is the quantity that SAC maximises.

python -m benchmarks.discounted_return runs/lander --episodes 30
"""

from pathlib import Path

import numpy as np
import tyro

import mbpo


def run_episode(trained: mbpo.Trained, seed: int) -> list[float]:
    """Return the rewards of the deterministic policy."""
    obs, _ = trained.env.reset(seed=seed)
    rewards = []
    is_done = False
    while not is_done:
        obs, reward, terminated, truncated, _ = trained.env.step(trained.policy(obs))
        rewards.append(reward)
        is_done = terminated or truncated
    return rewards


def main(run_dirs: tuple[Path, ...], /, episodes: int = 30) -> None:
    """Print one CSV row of means for each run of mbpo.py. All runs use the same episode seeds."""
    print("env_id,real_ratio,seed,step,return,discounted_return,length")
    for run_dir in run_dirs:
        args, _ = mbpo.read_checkpoint(run_dir)
        with mbpo.make_env(args) as env:
            trained = mbpo.Trained(run_dir, env.env)
            episode_rewards = [np.array(run_episode(trained, seed)) for seed in range(episodes)]
        rows = [(x.sum(), x @ args.gamma ** np.arange(len(x)), len(x)) for x in episode_rewards]
        print(args.env_id, args.real_ratio, args.seed, trained.step, *np.mean(rows, 0).round(1), sep=",", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
