"""Loading a saved agent with `Trained`."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import cem_planner
import mbpo
import p2p_mpc
from tests.fault_envs import PointEnv
from tests.helpers import make_tiny_args


def train_and_load(script, env_id, **settings):
    script.train(make_tiny_args(script, env_id, run_dir="run", total_timesteps=41, max_episode_steps=9, **settings))
    return script.Trained("run", gym.make(env_id), cuda=False)


@pytest.mark.parametrize("row_count", [1, 3, 5])
@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Hopper-v4"])
def test_batch_matches_single_rows(env_id, row_count):
    trained = train_and_load(mbpo, env_id)
    env = gym.make(env_id)
    obs = np.stack([env.reset(seed=seed)[0] for seed in range(row_count)])
    actions = trained.act(obs)
    next_obs, rewards = trained.predict(obs, actions)
    assert (actions.shape, next_obs.shape, rewards.shape) == (
        (row_count, *env.action_space.shape),
        obs.shape,
        (row_count,),
    )
    for index in range(row_count):
        expected_next_obs, expected_reward = trained.predict(obs[index], actions[index])
        assert isinstance(expected_reward, float)
        assert actions[index] == pytest.approx(trained.act(obs[index]), abs=1e-5)
        assert next_obs[index] == pytest.approx(expected_next_obs, abs=1e-5)
        assert rewards[index] == pytest.approx(expected_reward, abs=1e-5)


def test_planner_batch_uses_independent_plans():
    trained = train_and_load(cem_planner, "Pendulum-v1")
    obs = np.float32([[1, 0, 0], [0, 1, 3]])
    torch.manual_seed(1)
    actions = trained.act(obs)
    torch.manual_seed(1)
    for row, action in zip(obs, actions, strict=True):
        trained.reset()
        assert trained.act(row).tolist() == action.tolist()


def test_every_network_is_loaded():
    trained = train_and_load(p2p_mpc, "Hopper-v4")
    _, state = p2p_mpc.read_checkpoint("run")
    for name in "agent", "model", "termination", "error_predictor":
        torch.testing.assert_close(getattr(trained, name).state_dict(), state[name], atol=0, rtol=0)
    assert trained.error_predictor.model is trained.model
    assert trained.step == 41


def test_wrong_environment_is_rejected():
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5))
    with pytest.raises(mbpo.RunError, match=r"had 11 observations .* have 3 observations"):
        mbpo.Trained("run", gym.make("Pendulum-v1"))


def test_planner_accepts_new_horizon():
    cem_planner.train(make_tiny_args(cem_planner, run_dir="run", total_timesteps=5))
    assert cem_planner.Trained("run", gym.make("Hopper-v4"), plan_horizon=7).agent.horizon == 7


def test_trained_rejects_nan_observation(script):
    script.train(make_tiny_args(script, "Point-v0", run_dir="run", total_timesteps=1))
    with pytest.raises(script.RunError, match="observation has NaN"):
        script.Trained("run", PointEnv()).act(np.array([np.nan]))
