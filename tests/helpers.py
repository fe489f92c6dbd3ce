import csv
import ctypes.util
import signal
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import mbpo
from p2p_utils.events import read_scalars as read_scalars
from tools.sync import ROOT, list_scripts

SCRIPTS = list_scripts(ROOT)
AGENTS = [name for name in SCRIPTS if name != "maze_uncertainty"]  # the scripts that accept any environment
VARIANTS = ["mbpo", "p2p_mpc", "p2p_rl", "dhmbpo"]  # the agents that train a policy on rollouts
CPU = torch.device("cpu")
requires_egl = pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs libEGL")

# Every size is prime, so none divides another. A run has three rounds of rollouts, of lengths 1, 2 and 3.
TINY_SETTINGS = dict(
    compile=False,
    cuda=False,
    precision="float32",
    num_threads=1,
    total_timesteps=85,
    learning_starts=41,
    eval_frequency=43,
    eval_episodes=1,
    updates_per_step=2,
    batch_size=31,
    hidden_size=17,
    model_hidden_size=19,
    model_batch_size=13,
    ensemble_size=7,
    num_elites=5,
    model_max_updates=7,
    model_train_frequency=20,
    rollout_batch_size=101,
    rollout_schedule=(41, 81, 1, 3),
    rollout_retain_steps=40,
    num_candidates=3,
    plan_horizon=2,
    value_horizon=2,
    predictor_updates=5,
    model_updates=3,
    dice_start_step=61,
    dice_warmup_updates=7,
    dice_batch_size=23,
    dice_hidden_size=11,
    population_size=29,
    cem_iterations=2,
    num_particles=3,
    max_horizon=5,
    offline_steps=1500,
    pretrain_epochs=1,
)
# One round, with a model that is large enough for the one-dimensional tasks of fault_envs.py.
MODEL_SETTINGS = dict(
    learning_starts=300,
    total_timesteps=300,
    eval_frequency=1000,
    ensemble_size=2,
    num_elites=2,
    model_hidden_size=32,
    model_weight_decay=(1e-5,) * 3,
    model_batch_size=64,
    model_lr=1e-2,
    model_max_updates=300,
)
POLICY_SETTINGS = MODEL_SETTINGS | dict(
    learning_starts=500,
    total_timesteps=620,
    model_train_frequency=40,
    model_max_updates=100,
    rollout_batch_size=2000,
    rollout_schedule=(0, 1, 1, 1),
    updates_per_step=4,
    hidden_size=32,
    batch_size=64,
    gamma=0.9,
    tau=0.05,
    policy_lr=3e-3,
    q_lr=3e-3,
    eval_episodes=10,
)


def get_tiny_settings(script):
    settings = {field.name: TINY_SETTINGS[field.name] for field in fields(script.Args) if field.name in TINY_SETTINGS}
    maze_settings = dict(model_batch_size=199, max_episode_steps=30, model_max_updates=None)  # its fits count epochs
    return settings if script.__name__ in AGENTS else settings | maze_settings


def make_tiny_args(script, env_id=None, **overrides):
    env_id = env_id or ("Hopper-v4" if script.__name__ in AGENTS else "Maze-v0")
    return script.preset(env_id, **get_tiny_settings(script) | overrides)


def make_tiny_flags(script, **overrides):
    flags = []
    for name, value in (get_tiny_settings(script) | overrides).items():
        flags.append(("--no-" if value is False else "--") + name.replace("_", "-"))
        if not isinstance(value, bool):
            flags += map(str, value if isinstance(value, tuple) else [value])
    return flags


def train_until_interrupted(script, args, step, signal_number=signal.SIGTERM):
    """Raise the signal at `step`, and return the exit code. For SIGKILL, exit without saving a checkpoint."""
    iterate_steps = script.Run.iterate_steps

    def iterate_and_interrupt(run):
        for global_step in iterate_steps(run):
            if global_step == step:
                (sys.exit if signal_number == signal.SIGKILL else signal.raise_signal)(signal_number)
            yield global_step

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(script.Run, "iterate_steps", iterate_and_interrupt)
        script.train(args)
    return exit_info.value.code


def train_until_return(script, args, target_return):
    """Return the evaluations' returns, up to the first that reaches `target_return`."""
    evaluate_policy = script.evaluate_policy
    returns = []

    def evaluate_and_stop(*inputs):
        metrics = evaluate_policy(*inputs)
        returns.append(metrics["eval/return"])
        if returns[-1] >= target_return:
            sys.exit()
        return metrics

    with pytest.MonkeyPatch.context() as patch, suppress(SystemExit):
        patch.setattr(script, "evaluate_policy", evaluate_and_stop)
        script.train(args)
    return returns


def read_rows(buffer_state):
    """Return the transitions in a checkpoint's state of a replay buffer."""
    return mbpo.Transitions(*map(torch.cat, zip(*buffer_state["segments"], strict=True)))


def read_real_rows(script, run_dir):
    return read_rows(script.read_checkpoint(run_dir)[1]["real_buffer"])


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_progress(run_dir):
    with open(Path(run_dir, "progress.csv")) as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def read_eval_returns(run_dir):
    return [row["eval_return"] for row in read_progress(run_dir)]


def get_policy_weights(agent):
    """Return the weights that determine the agent's actions: those of its actor, or of a planner's model."""
    return (agent.actor if hasattr(agent, "actor") else agent.scorer.dynamics.ensemble.net).state_dict()


def have_equal_weights(first_agent, second_agent):
    pairs = zip(get_policy_weights(first_agent).values(), get_policy_weights(second_agent).values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def make_random_transitions(script, row_count, obs_dim=11, action_dim=3, **columns):
    """The default dimensions are Hopper's. `columns` replace the random columns of the same names."""
    obs = torch.randn(row_count, obs_dim)
    action = torch.rand(row_count, action_dim) * 2 - 1
    next_obs = obs + 0.1 * torch.randn_like(obs)
    reward = torch.randn(row_count)
    terminated = torch.rand(row_count) < 0.3
    return script.Transitions(obs, action, reward, next_obs, terminated)._replace(**columns)


def make_buffer(script, data, capacity=None):
    buffer = script.ReplayBuffer(capacity or len(data.obs), data.obs.shape[1], data.action.shape[1], CPU)
    buffer.add(data)
    return buffer


def collect_transitions(env_id, step_count, policy=None, **settings):
    """Return `step_count` real transitions under `policy`, which takes random actions by default."""
    collector = mbpo.Collector(mbpo.preset(env_id, **settings))
    policy = policy or (lambda obs: collector.env.action_space.sample())
    rows = [collector.step(policy(collector.obs))[0] for _ in range(step_count)]
    return mbpo.Transitions(*map(torch.cat, zip(*rows, strict=True)))


class StubEnv(gym.Env):
    """Observes the step count and the last action, in one reused float64 array."""

    def __init__(
        self, action_space=None, observation_space=None, nan_reward_step=None, nan_obs_step=None, terminal_step=None
    ):
        self.action_space = action_space or gym.spaces.Box(2.0, 10.0, (1,), np.float64)
        self.observation_space = observation_space or gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.nan_reward_step = nan_reward_step
        self.nan_obs_step = nan_obs_step
        self.terminal_step = terminal_step
        self.state = np.zeros(2)

    def reset(self, seed=None, options=None):
        self.state[:] = 0
        return self.state, {}

    def step(self, action):
        step = self.state[0] + 1
        self.state[:] = step, np.nan if step == self.nan_obs_step else action[0]
        reward = np.nan if step == self.nan_reward_step else 1.0
        return self.state, reward, step == self.terminal_step, False, {}


def write_curve(path, returns, eval_frequency=1000, seconds_per_row=3600):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = [
        f"{index * eval_frequency},{value},{index * seconds_per_row}\n" for index, value in enumerate(returns, start=1)
    ]
    Path(path).write_text("step,eval_return,wall_seconds\n" + "".join(rows))
