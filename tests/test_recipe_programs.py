"""The programs in recipes/, which reuse a finished run."""

import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import mbpo
from recipes import export_policy, model_env, plan_with_cem
from tests.helpers import ROOT, make_tiny_args


def test_model_env_follows_point_dynamics(point_run_dir):
    env = model_env.ModelEnv(mbpo.Trained(point_run_dir, gym.make("Point-v0"), cuda=False))
    start_obs, _ = env.reset(seed=3)
    for action in 1.0, -0.5, 7.0:  # the last is clipped
        obs, reward, terminated, *_ = env.step(np.array([action]))
    assert obs == pytest.approx(start_obs + 0.2 * 1.5, abs=0.05)
    assert reward == pytest.approx(-abs(obs[0]), abs=0.1)
    assert not terminated


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_model_env_samples_by_seed_and_terminates(capsys):
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=41))
    env = model_env.ModelEnv(mbpo.Trained("run", gym.make("Hopper-v4"), cuda=False))
    check_env(env, skip_render_check=True)  # includes equal steps for equal seeds
    steps = []
    for _ in range(30):
        env.obs = np.float32([0.7] + [0] * 10)  # at the height that terminates
        steps.append(env.step(np.zeros(3)))
    assert {(obs[0] <= 0.7, terminated) for obs, _, terminated, *_ in steps} == {(False, False), (True, True)}
    model_env.main("run", "Hopper-v4", max_episode_steps=2)
    assert "Return of 2 steps" in capsys.readouterr().out


def test_planning_reaches_optimal_point_return(point_run_dir, capsys):
    """The optimal policy moves 0.2 towards the origin at each step."""
    plan_with_cem.main(point_run_dir, "Point-v0", max_episode_steps=10)
    distance = abs(gym.make("Point-v0").reset(seed=0)[0][0])
    optimal_return = -sum(max(distance - 0.2 * step, 0) for step in range(1, 11))
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(optimal_return, abs=0.5)


def test_planning_uses_task_flags_of_run(capsys):
    mbpo.train(make_tiny_args(mbpo, "Point-v0", run_dir="run", total_timesteps=41, action_repeat=5))
    plan_with_cem.main("run", "Point-v0")
    assert "Return of 4 planned steps" in capsys.readouterr().out


def test_exported_policy_runs_without_project():
    """The task has actions in [-0.4, 0.4], and observations that the preset truncates."""
    mbpo.train(make_tiny_args(mbpo, "Humanoid-v4", run_dir="run", total_timesteps=41))
    export_policy.main("run", "Humanoid-v4")
    env = gym.make("Humanoid-v4")
    obs = np.float32([env.reset(seed=seed)[0] for seed in range(3)])
    np.save("obs.npy", obs)
    expression = re.search(r"`(torch\.export\.load.*?)`", (ROOT / "docs/extending.md").read_text())[1]
    code = f"""
import numpy, torch
rows = torch.tensor(numpy.load("obs.npy"))
numpy.save("actions.npy", torch.cat([{expression} for obs in (rows[:1], rows)]))
"""
    subprocess.run([sys.executable, "-I", "-c", code], check=True)
    expected = mbpo.Trained("run", env, cuda=False).act(obs[[0, 0, 1, 2]])
    np.testing.assert_allclose(np.load("actions.npy"), expected, atol=1e-6)
