"""The H-step return of dhmbpo.py, its gradient, and the update that uses both."""

import difflib
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import dhmbpo
import mbpo
from tests.helpers import ROOT, make_random_transitions, make_tiny_args, read_scalars

# The system s' = A s + B a, with the reward -|s|^2 - a^2, under the policy a = K s.
A = np.array([[1.0, 0.2], [-0.1, 0.9]])
B = np.array([[0.1], [0.3]])
GAIN = np.array([[-0.4, -0.7]])
GAMMA = 0.9
ALPHA = 0.25
LOG_PROB = -1.5


def make_linear_agent(horizon, is_terminal=lambda obs: obs[:, 0] > np.inf):
    """Return the agent and its gain. From a terminal state, the model predicts NaN."""
    gain = torch.tensor(GAIN, requires_grad=True)

    def compute_outcome(obs, action):
        reward = -(obs**2).sum(1, keepdim=True) - action**2
        outcome = torch.cat([reward, obs @ torch.tensor(A).T + action @ torch.tensor(B).T - obs], 1)
        return outcome * torch.where(is_terminal(obs), np.nan, 1)[:, None]

    args = make_tiny_args(dhmbpo, value_horizon=horizon, gamma=GAMMA, alpha=ALPHA)
    model = SimpleNamespace(args=args, sample_outcome=compute_outcome)
    agent = dhmbpo.DHMBPO(model, lambda obs, action, outcome: is_terminal(obs + outcome[:, 1:]), 2, 1)
    agent.get_action = lambda obs: (obs @ gain.T, torch.full((len(obs),), LOG_PROB))
    return agent, gain


def compute_exact_return(gain, start_obs, reward_count, entropy_count):
    """The state at step t is (A + B K)^t s, and its reward is a quadratic form."""
    states = [np.linalg.matrix_power(A + B @ gain, step) @ start_obs for step in range(reward_count)]
    rewards = [-(GAMMA**step) * state @ (np.eye(2) + gain.T @ gain) @ state for step, state in enumerate(states)]
    return sum(rewards) - ALPHA * LOG_PROB * GAMMA * (1 - GAMMA**entropy_count) / (1 - GAMMA)


def assert_exact_return_and_gradient(agent, gain, start_obs, step_counts):
    obs = torch.tensor(start_obs)
    totals, discounts, last_obs, _ = agent.compute_return(obs, obs @ gain.T)
    for total, row, counts in zip(totals, start_obs, step_counts, strict=True):
        assert total.item() == pytest.approx(compute_exact_return(GAIN, row, *counts), rel=1e-5)
        differences = [
            compute_exact_return(GAIN + shift, row, *counts) - compute_exact_return(GAIN - shift, row, *counts)
            for shift in 1e-6 * np.eye(2)
        ]
        [gradient] = torch.autograd.grad(total, gain, retain_graph=True)
        assert gradient[0].numpy() == pytest.approx(np.array(differences) / 2e-6, rel=1e-4)
    return discounts.detach().numpy(), last_obs.detach().numpy()


@pytest.mark.parametrize("horizon", [1, 5])
def test_return_and_gradient_match_linear_system(horizon):
    start_obs = np.array([[1.0, -0.5], [-2, 3]])
    discounts, last_obs = assert_exact_return_and_gradient(*make_linear_agent(horizon), start_obs, [[horizon] * 2] * 2)
    assert discounts == pytest.approx(GAMMA**horizon)
    assert last_obs == pytest.approx(start_obs @ np.linalg.matrix_power(A + B @ GAIN, horizon).T)


def test_return_and_gradient_end_at_termination():
    """The first coordinate exceeds 1 after the first step of one row, after the third of another, and never."""
    start_obs = np.array([[0.99, 2], [0.6, 2], [-1, 0]])
    agent, gain = make_linear_agent(5, lambda obs: obs[:, 0] > 1)
    discounts, _ = assert_exact_return_and_gradient(agent, gain, start_obs, [(1, 0), (3, 2), (5, 5)])
    assert discounts == pytest.approx([0, 0, GAMMA**5])


def test_update_regresses_on_target_minimum_and_ascends_mean():
    agent = dhmbpo.build_networks(11, 3, make_tiny_args(dhmbpo, "HalfCheetah-v4"))["agent"]
    agent.fit_scalers(make_random_transitions(dhmbpo, 9))
    agent.reward_scale.fill_(3)
    for param in agent.critics.target_net.parameters():
        param += 0.1 * torch.randn_like(param)
    original = SimpleNamespace(actor=deepcopy(agent.actor), critics=deepcopy(agent.critics), alpha=agent.temperature())
    obs = torch.randn(31, 11)
    torch.manual_seed(1)
    metrics = agent.update_networks(obs)
    first_moments = list(agent.actor_optimizer.exp_avgs)  # after one step, Adam's first moment is the gradient

    def compute_q_values(net, obs, action):
        return agent.args.q_scale * net(torch.cat([agent.scaler(obs), action], 1))[..., 0]

    agent.actor = original.actor
    agent.temperature.forward = lambda: original.alpha
    torch.manual_seed(1)
    action, log_prob = agent.get_action(obs)
    total, discount, *last_inputs = agent.compute_return(obs, action)
    td_target = total + discount * compute_q_values(original.critics.target_net, *last_inputs).amin(0)
    expected_loss = 2 * (compute_q_values(original.critics.net, obs, action) - td_target).square().mean()
    torch.testing.assert_close(metrics["losses/qf_loss"], expected_loss)
    objective = total - original.alpha * log_prob + discount * compute_q_values(agent.critics.net, *last_inputs).mean(0)
    torch.testing.assert_close(first_moments, torch.autograd.grad(-objective.mean(), [*original.actor.parameters()]))


@pytest.mark.parametrize("learn_termination", [False, True])
def test_diverged_rows_keep_gradients_finite(learn_termination):
    """Some start states are near float32's maximum, and the model's outcomes are a million times their usual size."""
    networks = dhmbpo.build_networks(11, 3, make_tiny_args(dhmbpo, learn_termination=learn_termination))
    networks["model"].outcome_scaler.std[1:] = 1e6
    networks["termination"].is_fitted.fill_(True)
    agent = networks["agent"]
    agent.scaler.std.fill_(0.01)
    obs = torch.randn(31, 11)
    obs[:6] = torch.tensor([3e38, -3e38, 1e30, -1e30, 1e20, 1e10])[:, None]
    agent.update_networks(obs)
    assert all(tensor.isfinite().all() for tensor in agent.state_dict().values())
    assert all(moment.any() for moment in agent.actor_optimizer.exp_avgs)


def test_real_start_states_still_use_a_fitted_model():
    dhmbpo.train(make_tiny_args(dhmbpo, run_dir="run", real_ratio=1.0, total_timesteps=41))
    assert list(read_scalars("run")["model/holdout_error"]) == [41]


@pytest.mark.parametrize("task", dhmbpo.PAPER_PRESETS)
def test_paper_target_entropy_is_minus_action_count(task):
    args = dhmbpo.preset(f"{task}-v4", paper=True)
    assert args.target_entropy == -dhmbpo.make_env(args).action_dim


def test_mbpo_run_cannot_be_resumed():
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5))
    with pytest.raises(dhmbpo.RunError, match="written by another script"):
        dhmbpo.train(make_tiny_args(dhmbpo, run_dir="run", resume=True))


def test_diff_adds_at_most_70_lines():
    sources = [(ROOT / name).read_text().splitlines() for name in ("mbpo.py", "dhmbpo.py")]
    assert sum(line.startswith("+") for line in list(difflib.unified_diff(*sources))[2:]) <= 70
