import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import mbpo
from tests.helpers import (
    StubEnv,
    collect_transitions,
    make_random_transitions,
    make_tiny_args,
    read_scalars,
)

NON_TERMINATING_IDS = ["HalfCheetah-v4", "HalfCheetah-v5", "Swimmer-v5", "Reacher-v5", "Pusher-v5", "Pendulum-v1"]
TERMINATING_IDS = [f"{task}-v{version}" for task in mbpo.PRESETS if task != "HalfCheetah" for version in (4, 5)]


def predict_termination(termination, data):
    return termination(data.obs, data.action, data.outcome)


def make_termination_model(env_id, data):
    return mbpo.TerminationModel(data.obs.shape[1], data.action.shape[1], mbpo.preset(env_id, compile=False))


def fit_classifier(compute_terminated):
    data = make_random_transitions(mbpo, 4000)
    data = data._replace(terminated=compute_terminated(data.next_obs))
    termination = mbpo.TerminationModel(11, 3, make_tiny_args(mbpo, learn_termination=True))
    termination.fit(data, data)
    return termination


@pytest.mark.parametrize("env_id", TERMINATING_IDS + NON_TERMINATING_IDS)
def test_function_matches_simulator(env_id):
    data = collect_transitions(env_id, 1000)
    assert torch.equal(predict_termination(make_termination_model(env_id, data), data), data.terminated)
    assert data.terminated.any() == (env_id in TERMINATING_IDS)


def test_function_matches_mountain_car_goal():
    data = collect_transitions("MountainCarContinuous-v0", 400, lambda obs: np.float32([1 if obs[1] > 0 else -1]))
    assert data.terminated.any()
    termination = make_termination_model("MountainCarContinuous-v0", data)
    assert torch.equal(predict_termination(termination, data), data.terminated)


def test_hopper_terminates_out_of_range():
    obs = torch.zeros(4, 11)
    obs[:, 0] = 1.25
    obs[:, 5] = torch.tensor([99, -150, 150, math.nan])
    data = make_random_transitions(mbpo, 4, next_obs=obs)
    assert predict_termination(make_termination_model("Hopper-v4", data), data).tolist() == [False, True, True, True]


@pytest.mark.slow
def test_classifier_ends_rollouts(register_stub_env, monkeypatch):
    """The environment terminates when obs[0] reaches 4, and this model adds 1 to obs[0] at each step."""
    monkeypatch.setattr(mbpo.EnsembleDynamics, "predict_outcome", lambda _, s, a: (torch.eye(3)[1] + 0 * a, 0 * a))
    settings = dict(rollout_schedule=(0, 1, 9, 9), rollout_batch_size=1000, total_timesteps=41)
    mbpo.train(make_tiny_args(mbpo, register_stub_env(terminal_step=4), run_dir="run", **settings))
    assert read_scalars("run")["model/realised_length"][41] == pytest.approx((4 + 3 + 2 + 1) / 4, abs=0.15)


@pytest.mark.slow
def test_classifier_learns_rare_termination():
    termination = fit_classifier(lambda obs: obs[:, 3].abs() > 2.6)  # about 37 of the 4,000 rows
    data = make_random_transitions(mbpo, 2000)
    delta = data.next_obs - data.obs
    for value, expected in (-9, 1), (-3.2, 1), (-2, 0), (0, 0), (2, 0), (3.2, 1), (9, 1):
        data.next_obs[:, 3] = value
        terminated = predict_termination(termination, data._replace(obs=data.next_obs - delta))
        assert terminated.float().mean() == pytest.approx(expected, abs=0.1 if expected else 0.01)


@pytest.mark.parametrize("rate", [0.0, 0.2, 1.0])
@pytest.mark.slow(except_for=["0.0"])
def test_classifier_matches_stochastic_rate(rate):
    termination = fit_classifier(lambda obs: torch.rand(len(obs)) < rate)
    terminated = predict_termination(termination, make_random_transitions(mbpo, 20_000))
    assert terminated.float().mean() == pytest.approx(rate, abs=0.04 * (rate > 0))


@pytest.mark.parametrize(
    ("settings", "uses_function"),
    [
        ({}, True),
        (dict(obs_dims=5), True),
        (dict(obs_dims=4), False),
        (dict(obs_noise_std=0.1), False),
        (dict(learn_termination=True), False),
        (dict(env_id="Custom-v0"), False),
        (dict(env_id="Custom-v0", preset="Hopper"), True),
    ],
    ids=str,
)
def test_function_or_classifier_is_selected(settings, uses_function):
    expected = mbpo.TERMINATION_FUNCTIONS["Hopper"] if uses_function else None
    assert mbpo.TerminationModel(11, 3, make_tiny_args(mbpo, **settings)).function is expected


def test_missed_termination_raises(script, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Swimmer-v99", StubEnv, max_episode_steps=9, kwargs=dict(terminal_step=3))
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.raises(script.RunError, match=r"TERMINATION_FUNCTIONS is wrong on \d+ rows: add --learn-termination"):
        script.train(make_tiny_args(script, spec.id))


def test_false_termination_raises(monkeypatch):
    monkeypatch.setitem(mbpo.TERMINATION_FUNCTIONS, "Pendulum", lambda obs: obs[:, 0] < 9)
    with pytest.raises(mbpo.RunError, match=r"TERMINATION_FUNCTIONS is wrong on \d+ rows"):
        mbpo.train(make_tiny_args(mbpo, "Pendulum-v1"))
