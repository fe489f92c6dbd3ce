"""Train SBX's SAC with its default settings, and write the evaluations to progress.csv as mbpo.py does.

python -m benchmarks.speed.sbx_sac --env-id Hopper-v4 --run-dir runs/sbx
"""

from pathlib import Path

import gymnasium as gym
import sbx
import tyro
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor


def main(
    env_id: str, run_dir: Path, seed: int = 1, total_timesteps: int = 1_000_000, eval_frequency: int = 5000
) -> None:
    """Evaluate 5 episodes of the deterministic policy after every `eval_frequency` steps."""
    agent = sbx.SAC("MlpPolicy", env_id, seed=seed)
    eval_env = Monitor(gym.make(env_id))
    eval_env.reset(seed=seed + 1_000_000)
    run_dir.mkdir(parents=True)
    with open(run_dir / "progress.csv", "w") as file:
        print("step,eval_return", file=file, flush=True)
        while agent.num_timesteps < total_timesteps:
            agent.learn(eval_frequency, reset_num_timesteps=False)
            eval_return, _ = evaluate_policy(agent, eval_env, n_eval_episodes=5)
            print(agent.num_timesteps, eval_return, sep=",", file=file, flush=True)


if __name__ == "__main__":
    tyro.cli(main)
