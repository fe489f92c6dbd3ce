"""Evaluation and resuming, in environments whose state outlives an episode or an instance."""

import random

import numpy as np
import pytest
import torch

import mbpo
from tests.fault_envs import SharedSimulatorEnv
from tests.helpers import make_tiny_args, make_tiny_flags, read_eval_returns, read_real_rows, train_until_interrupted


def train_without_learning(script, env_id, total_timesteps, **settings):
    """Return the real transitions."""
    settings |= dict(run_dir="run", resume=True, learning_starts=1000, total_timesteps=total_timesteps)
    script.train(make_tiny_args(script, env_id, **settings))
    return read_real_rows(script, "run")


def assert_obeys_dynamics(rows):
    torch.testing.assert_close(rows.next_obs, (rows.obs + 0.2 * rows.action).clamp(-2, 2))


def find_episode_starts(rows):
    return ((rows.obs[1:] != rows.next_obs[:-1]).any(1).nonzero()[:, 0] + 1).tolist()


@pytest.mark.slow(except_for=["mbpo"])
def test_data_cursor_covers_every_day(script):
    rows = train_without_learning(script, "DataCursor-v0", 140, eval_frequency=20, eval_episodes=2)
    assert rows.obs[::20, 1].tolist() == list(range(7))
    assert len(set(read_eval_returns("run"))) == 1


@pytest.mark.parametrize("lengths", [[300], [230, 300]], ids=["uninterrupted", "resumed"])
def test_curriculum_counts_only_training_steps(lengths):
    for total_timesteps in lengths:
        rows = train_without_learning(mbpo, "Curriculum-v0", total_timesteps, eval_frequency=50, eval_episodes=5)
    assert rows.obs[:, 1].tolist() == [0] * 100 + [1] * 100 + [2] * 100


@pytest.mark.parametrize("lengths", [[70], [33, 70]], ids=["uninterrupted", "resumed"])
def test_unseeded_start_keeps_episodes_continuous(lengths):
    for total_timesteps in lengths:
        rows = train_without_learning(mbpo, "UnseededStart-v0", total_timesteps, eval_frequency=7)
    assert find_episode_starts(rows) == [20, 40, 60]


def test_robot_receives_no_old_action(register_stub_env):
    """It starts each episode at one position, and its steps are not reproducible."""
    commands = []

    class RobotEnv(SharedSimulatorEnv):
        def reset(self, *, seed=None, options=None):
            self.position = 0.0
            return self.get_observation(), {}

        def step(self, action):
            commands.append((np.float32(self.position), np.float32(action[0])))
            self.position += random.SystemRandom().gauss(0, 0.01)
            return super().step(action)

    env_id = register_stub_env(env=RobotEnv)
    train_until_interrupted(
        mbpo, make_tiny_args(mbpo, env_id, run_dir="run", learning_starts=1000, eval_frequency=7), 17
    )
    with pytest.warns(UserWarning, match="did not repeat its episode"):
        rows = train_without_learning(mbpo, env_id, 20, eval_frequency=7)
    assert find_episode_starts(rows) == [7, 14, 17]
    chosen_positions = dict(zip(rows.action[:, 0].numpy(), rows.obs[:, 0].numpy(), strict=True))
    training_commands = [(position, action) for position, action in commands if action in chosen_positions]
    assert len(training_commands) >= 20
    assert all(position == chosen_positions[action] for position, action in training_commands)


@pytest.mark.parametrize("single_env", [False, True])
def test_shared_simulator_transitions_obey_dynamics(script, single_env, capsys):
    rows = train_without_learning(script, "SharedSimulator-v0", 44, eval_frequency=25, single_env=single_env)
    assert_obeys_dynamics(rows)
    assert find_episode_starts(rows) == [20, 25]
    assert "evaluation: ends the training episode" in capsys.readouterr().out


@pytest.mark.slow(except_for=["mbpo"])
def test_single_instance_needs_flag_then_trains_resumes_and_evaluates(script, run_cli, capsys):
    flags = make_tiny_flags(script, env_id="SingleInstance-v0", run_dir="run", total_timesteps=5, eval_frequency=3)
    with pytest.raises(SystemExit, match="add --single-env: the device is in use"):
        run_cli(script, *flags)
    run_cli(script, *flags, "--single-env")
    run_cli(script, "--run-dir", "run", "--resume", "--total-timesteps", 9)
    run_cli(script, "--evaluate", "run")
    assert "after 9 steps" in capsys.readouterr().out
    assert_obeys_dynamics(read_real_rows(script, "run"))
