"""The control loop of cem_planner.py: scores, warm starts, the measured horizon, and control with true dynamics."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cem_planner
from cem_planner import Controller, EnsembleDynamics, ParticleDynamics, TerminationModel, TrajectoryScorer
from tests.helpers import make_tiny_args, read_scalars, train_until_return


def make_dynamics(compute_next_obs, compute_reward):
    """Return the function (s, a) -> (r, s' - s), from s'(s, a) and r(s, a, s')."""

    def compute_outcome(obs, action):
        next_obs = compute_next_obs(obs, action)
        return torch.cat([compute_reward(obs, action, next_obs), next_obs - obs], -1)

    return compute_outcome


def make_controller(dynamics, horizon, value=None, **settings):
    settings = dict(compile=False, cuda=False, num_particles=1, terminal_value=bool(value)) | settings
    args = cem_planner.preset("Pendulum-v1", **settings)
    return Controller(TrajectoryScorer(dynamics, TerminationModel(1, 1, args), value, args), 1, horizon, args)


@pytest.mark.parametrize(
    ("decay", "target", "actions", "expected_scores"),
    [
        (0.8, 2, [-1.5, 0.5, 1.0, 1.8, 2.0], [-12.25, -2.25, -1, -0.04, 0]),
        (1.0, 1, [-0.5, 0, 0.5, 0.8], [-2.25, -1, -0.25, -0.04]),
    ],
)
def test_scores_match_worked_examples(decay, target, actions, expected_scores):
    dynamics = make_dynamics(lambda s, a: decay * s + a, lambda s, a, next_s: -((next_s - target) ** 2))
    scores = make_controller(dynamics, 1).scorer(torch.zeros(1), torch.tensor(actions).view(-1, 1, 1))
    assert scores.tolist() == pytest.approx(expected_scores, abs=1e-6)


@pytest.mark.parametrize(("terminal_value", "value_term"), [(True, 0.125 * 100 * 0.15), (False, 0)])
def test_score_is_discounted_and_stops_at_termination(terminal_value, value_term):
    """The action is added to the pole's angle, and the episode terminates above 0.2."""
    args = make_tiny_args(cem_planner, "InvertedPendulum-v4", gamma=0.5, terminal_value=terminal_value)
    dynamics = make_dynamics(lambda s, a: s + a, lambda s, a, next_s: torch.ones_like(a))
    scorer = TrajectoryScorer(dynamics, TerminationModel(4, 1, args), lambda obs: 100 * obs[:, 1], args)
    sequences = torch.tensor([[0.05, 0.05, 0.05], [0.3, -0.3, 0], [0.1, 0.2, -0.3], [0.1, 0, 0.2]])[..., None]
    assert scorer(torch.zeros(4), sequences).tolist() == pytest.approx([1.75 + value_term, 1, 1.5, 1.75])


@pytest.mark.parametrize("particle_count", [3, 5, 7])
def test_each_particle_uses_one_elite(particle_count):
    args = make_tiny_args(cem_planner, "Pendulum-v1", num_particles=particle_count, gamma=1.0, terminal_value=False)
    model = EnsembleDynamics(1, 1, args)
    particles = ParticleDynamics(1, 1, args)
    model.elite_indices.copy_(torch.tensor([6, 1, 4, 2, 5]))
    with torch.no_grad():  # elite m predicts the reward 10 m + 1 with negligible noise; the other members predict NaN
        model.net.weights[-1].zero_()[[0, 3]] = math.nan
        model.net.biases[-1][:, 0, 0] = torch.arange(7.0)
        model.net.biases[-1][:, 0, 2:] = -99
        model.min_log_var.fill_(-40)
    model.outcome_scaler.mean.fill_(1)
    model.outcome_scaler.std.fill_(10)
    particles.load_elites(model)
    expected_rewards = torch.tensor([61.0, 11, 41, 21, 51, 61, 11])[:particle_count]
    zeros = torch.zeros(particle_count, 2, 1)
    torch.testing.assert_close(particles(zeros, zeros)[:, 0, 0], expected_rewards)
    scorer = TrajectoryScorer(particles, TerminationModel(1, 1, args), None, args)
    torch.testing.assert_close(scorer(torch.zeros(1), torch.zeros(1, 4, 1))[0], 4 * expected_rewards.mean())


def test_particles_sample_model_distribution():
    args = make_tiny_args(cem_planner, ensemble_size=1, num_elites=1, num_particles=2000, model_hidden_size=3)
    model = EnsembleDynamics(2, 1, args)
    particles = ParticleDynamics(2, 1, args)
    model.input_scaler.fit(5 * torch.randn(9, 3) + 9)
    model.outcome_scaler.fit(5 * torch.randn(9, 3))
    particles.load_elites(model)
    scaled_mean, log_var = model(model.make_inputs(torch.ones(1, 2), torch.ones(1, 1)))
    mean = model.outcome_scaler.inverse_transform(scaled_mean[0])
    std = model.outcome_scaler.std * log_var[0].exp().sqrt()
    standardised = (particles(torch.ones(2000, 1, 2), torch.ones(2000, 1, 1))[:, 0] - mean) / std
    assert standardised.mean(0).abs().max() < 0.07
    assert (standardised.std(0) - 1).abs().max() < 0.07


@pytest.mark.parametrize(("horizon", "expected"), [(3, [2, 3, 0]), (1, [2]), (5, [2, 3, 0, 0, 0])])
def test_plan_is_shifted_to_new_horizon(horizon, expected):
    agent = make_controller(None, horizon, initial_std=0.7)
    actions = torch.tensor([[1.0], [2], [3]])
    agent.plan = cem_planner.Plan(actions, 0 * actions, -actions[None])
    start = agent.shift_plan()
    assert start.mean[:, 0].tolist() == (-start.best[0, :, 0]).tolist() == expected
    assert (start.std == 0.7).all()


def test_reset_discards_plan():
    def get_first_action(agent):
        torch.manual_seed(1)
        return agent.act(np.float32([1]))

    dynamics = make_dynamics(lambda s, a: s + a, lambda s, a, next_s: -(next_s**2))
    agent = make_controller(dynamics, 4)
    agent.act(np.float32([-3]))
    expected = get_first_action(make_controller(dynamics, 4))
    assert get_first_action(agent) != expected
    agent.reset()
    assert get_first_action(agent) == expected


def test_every_episode_resets_plan(register_stub_env, monkeypatch):
    original_act = Controller.act
    calls = []

    def record_call(self, obs):
        calls.append((obs[0], len(self.plan.best)))
        return original_act(self, obs)

    monkeypatch.setattr(Controller, "act", record_call)
    cem_planner.train(make_tiny_args(cem_planner, register_stub_env(), learning_starts=40, eval_episodes=2))
    assert len(calls) == 45 + 2 * 2 * 20  # in training, and in two evaluations
    assert all((episode_step == 0) == (elite_count == 0) for episode_step, elite_count in calls)


def test_open_loop_errors_compound_within_segments():
    obs = torch.tensor([0.0, 1, 2, 3, 0, 1, 7, 8])[:, None]  # s' = s + 1, in segments of 4, 2, 1 and 1 steps
    data = cem_planner.Transitions(obs, torch.ones(8, 1), torch.zeros(8), obs + 1, torch.arange(8) == 6)
    biased_model = make_dynamics(lambda s, a: 1.1 * s + a, lambda s, a, next_s: a)
    starts = {1: [0, 1, 2, 3, 0, 1, 7, 8], 2: [0, 1, 2, 0], 3: [0, 1], 4: [0]}
    expected = [np.mean([1.1**h * s + (1.1**h - 1) / 0.1 - (s + h) for s in starts[h]]) / h for h in starts]
    errors = cem_planner.compute_open_loop_errors(biased_model, data, make_tiny_args(cem_planner))
    assert errors == pytest.approx(expected, rel=1e-4)


def test_horizon_is_measured_with_the_planner_dynamics(monkeypatch):
    """These dynamics predict no change, so their relative error is 1 at every horizon."""
    monkeypatch.setattr(ParticleDynamics, "forward", lambda self, obs, action, **_: F.pad(0 * obs, (1, 0)))
    cem_planner.train(make_tiny_args(cem_planner, "Pendulum-v1", run_dir="run", total_timesteps=41))
    errors = [values[41] for tag, values in read_scalars("run").items() if tag.startswith("open_loop_error/")]
    assert errors == pytest.approx([1] * 5)


@pytest.mark.slow
def test_horizon_follows_logged_errors():
    settings = dict(learning_starts=300, total_timesteps=300, eval_frequency=300, model_max_updates=500, max_horizon=60)
    settings |= dict(model_hidden_size=64, plan_horizon=None, max_relative_error=0.25)
    agent = cem_planner.train(make_tiny_args(cem_planner, "Pendulum-v1", run_dir="run", **settings))
    scalars = read_scalars("run")
    errors = [scalars[f"open_loop_error/{horizon:02}"][300] for horizon in range(1, 61)]
    assert 1 < agent.horizon == scalars["model/plan_horizon"][300] < 60
    assert max(errors[: agent.horizon]) < 0.25 <= errors[agent.horizon]


@pytest.mark.parametrize(
    ("horizon", "has_value", "is_optimal"), [(15, False, True), (1, True, True), (1, False, False)]
)
def test_true_dynamics_reach_riccati_optimum(horizon, has_value, is_optimal):
    """The system is s' = A s + B u, with the cost s^T s + u^2. The optimal cost from s is s^T P s."""
    a = torch.tensor([[1.0, 0.2], [0, 1]])
    b = torch.tensor([[0.02], [0.2]])
    p = torch.eye(2)
    for _ in range(500):
        p = torch.eye(2) + a.T @ p @ a - a.T @ p @ b @ b.T @ p @ a / (1 + b.T @ p @ b)
    dynamics = make_dynamics(lambda s, u: s @ a.T + u @ b.T, lambda s, u, _: -(s**2).sum(-1, keepdim=True) - u**2)
    value = (lambda s: -((s @ p) * s).sum(1)) if has_value else None
    agent = make_controller(dynamics, horizon, value, gamma=1.0, population_size=400, cem_iterations=10)
    obs = torch.tensor([1.0, 0])
    cost = 0
    for _ in range(50):
        outcome = dynamics(obs, torch.tensor(agent.act(obs.numpy())))
        obs = obs + outcome[1:]
        cost -= outcome[0]
    assert (0.999 < cost / p[0, 0] < 1.02) == is_optimal


@pytest.mark.parametrize(
    ("settings", "max_angle"), [({}, 0.15), (dict(planner="random-shooting", population_size=1000), 0.4)]
)
def test_true_dynamics_swing_pendulum_up(settings, max_angle):
    def compute_next_state(state, action):
        velocity = (state[..., 1:] + 0.75 * state[..., :1].sin() + 0.3 * action).clamp(-8, 8)
        return torch.cat([state[..., :1] + 0.05 * velocity, velocity], -1)

    def compute_reward(state, action, _):
        return -(state[..., :1].cos().acos() ** 2) - 0.1 * state[..., 1:] ** 2 - 0.004 * action**2

    agent = make_controller(make_dynamics(compute_next_state, compute_reward), 20, **settings)
    env = gym.make("Pendulum-v1").unwrapped
    env.reset(seed=0)
    env.state = np.array([math.pi, 0])
    angles = [math.acos(env.step(2 * agent.act(env.state))[0][0]) for _ in range(130)]
    assert max(angles[-30:]) < max_angle


@pytest.mark.parametrize("reward_scale", [1.0, 2.0])
def test_terminal_value_learns_known_return(reward_scale):
    """State 0 leads to state 1 with a reward of 1, and state 1 terminates with a reward of 4."""
    args = make_tiny_args(cem_planner, gamma=0.5, tau=0.2, alpha=1e-6, autotune=False, q_lr=1e-2)
    value = cem_planner.StateValue(1, 1, args)
    value.reward_scale.fill_(reward_scale)  # the value is in the environment's units, as a plan's rewards are
    obs = torch.tensor([[0.0], [1.0]]).repeat(16, 1)
    for _ in range(300):
        value.update_critics(obs, 2 * torch.rand(32, 1) - 1, 1 + 3 * obs[:, 0], obs + 1, obs[:, 0] == 1)
        value.update_actor(obs)
    assert value(obs[:2]).tolist() == pytest.approx([3, 4], abs=0.15)


@pytest.mark.slow
def test_planner_learns_inverted_pendulum():
    """Only the sizes differ from the defaults."""
    settings = dict(hidden_size=32, batch_size=64, model_hidden_size=32, max_episode_steps=300)
    settings |= dict(compile=False, cuda=False, total_timesteps=2000, eval_frequency=125, eval_episodes=1)
    returns = train_until_return(cem_planner, cem_planner.preset("InvertedPendulum-v4", **settings), 300)
    assert returns[0] < 50
    assert returns[-1] == 300
