import gymnasium as gym
import numpy as np
import pytest
import torch

import mbpo
from tests.helpers import collect_transitions


def test_truncation_is_not_termination():
    """The last row of an episode also holds its true last observation, and not the next episode's first."""
    data = collect_transitions("Pendulum-v1", 201, lambda obs: np.float32([0.5]))
    env = gym.make("Pendulum-v1")
    env.reset(seed=mbpo.seed_global_rngs(1, 0, 0) % 2**31)
    last_obs = [env.step(np.float32([1.0]))[0] for _ in range(200)][-1]
    assert not data.terminated.any()
    assert data.next_obs[199].tolist() == last_obs.tolist()
    assert data.obs[200].tolist() == env.reset(seed=mbpo.seed_global_rngs(1, 0, 1) % 2**31)[0].tolist()


def test_actions_are_rescaled_and_observations_copied(register_stub_env):
    actions = iter(np.float32([[-1], [0], [1]]))
    data = collect_transitions(register_stub_env(), 3, lambda obs: next(actions))
    assert data.action.tolist() == [[-1], [0], [1]]
    assert data.obs.tolist() == [[0, 0], [1, 2], [2, 6]]
    assert data.next_obs.tolist() == [[1, 2], [2, 6], [3, 10]]


@pytest.mark.parametrize(
    ("env_id", "obs_dim"), [("Ant-v4", 27), ("Ant-v5", 27), ("Humanoid-v4", 45), ("Humanoid-v5", 45)]
)
def test_contact_forces_are_dropped(env_id, obs_dim):
    assert collect_transitions(env_id, 1).obs.shape == (1, obs_dim)


@pytest.mark.parametrize(
    ("env_id", "settings", "obs_dim"),
    [
        ("tests.fault_envs:GoalAnt-v0", dict(preset="Ant"), 29),
        ("tests.fault_envs:GoalAnt-v0", dict(preset="Ant", obs_dims=27), 27),
        ("Ant-v5", dict(env_kwargs='{"exclude_current_positions_from_observation": false}'), 107),
        ("Ant-v5", dict(env_kwargs='{"ctrl_cost_weight": 0.1}'), 27),
    ],
)
def test_preset_truncates_only_its_own_layout(env_id, settings, obs_dim):
    assert collect_transitions(env_id, 1, **settings).obs.shape == (1, obs_dim)


def test_observation_noise_is_scaled_and_seeded():
    first, second = (collect_transitions("InvertedDoublePendulum-v4", 2000, obs_noise_std=10.0) for _ in range(2))
    assert first.obs[:, :5].std(0).tolist() == pytest.approx([10] * 5, rel=0.1)
    assert torch.equal(first.obs, second.obs)
    has_successor = ~first.terminated[:-1]
    assert torch.equal(first.next_obs[:-1][has_successor], first.obs[1:][has_successor])  # one noise sample per state


def test_env_kwargs_reach_constructor():
    """Pendulum's angular acceleration is 1.5 g sin(theta) without torque, and its time step is 0.05."""
    data = collect_transitions("Pendulum-v1", 5, lambda obs: np.float32([0]), env_kwargs='{"g": 2.0}')
    torch.testing.assert_close(data.next_obs[:, 2] - data.obs[:, 2], 0.05 * 1.5 * 2.0 * data.obs[:, 1])


@pytest.mark.parametrize("terminal_step", [None, 8])
def test_action_repeat_sums_rewards_until_episode_ends(register_stub_env, terminal_step):
    """The episode ends after 8 simulator steps, which is within the third action's repeats."""
    env_id = register_stub_env(20 if terminal_step else 8, terminal_step=terminal_step)
    data = collect_transitions(env_id, 4, action_repeat=3)
    assert data.next_obs[:, 0].tolist() == [3, 6, 8, 3]
    assert data.reward.tolist() == [3, 3, 2, 3]
    assert data.terminated.tolist() == [False, False, bool(terminal_step), False]
