"""Theorem 1 (the appendix's Eq. 9) on tabular MDPs, with every infinite sum solved as a linear system."""

import numpy as np
import pytest


def compute_discounted_sum(values, dynamics, policy, start, gamma):
    """Return E[sum over t >= 0 of gamma^t values(s_t, a_t)]."""
    transition_matrix = np.einsum("sa,san->sn", policy, dynamics)
    return start @ np.linalg.solve(np.eye(len(start)) - gamma * transition_matrix, (policy * values).sum(1))


def compute_gap_and_bound(reward, dynamics, model, data_policy, policy, start, gamma):
    model_return = compute_discounted_sum(reward, model, policy, start, gamma)
    true_return = compute_discounted_sum(reward, dynamics, data_policy, start, gamma)
    policy_shift = np.abs(policy - data_policy).sum(-1).max() / 2
    # The error of step t >= 1 is that of the t-th transition, which starts from (s_{t-1}, a_{t-1}).
    model_error = gamma * compute_discounted_sum(np.abs(model - dynamics).sum(-1) / 2, model, policy, start, gamma)
    bound = 2 * np.abs(reward).max() / (1 - gamma) ** 2 * (policy_shift + (1 - gamma) * model_error)
    return abs(model_return - true_return), bound


def sample_problem(seed):
    rng = np.random.default_rng(seed)
    state_count = rng.integers(2, 7)
    action_count = rng.integers(1, 4)
    concentration = rng.choice([0.05, 1.0])

    def sample_pair(*shape):
        """Return two distributions that are equal, close or independent."""
        first, second = rng.dirichlet(np.full(shape[-1], concentration), (2, *shape[:-1]))
        return first, first + rng.choice([0, 0.01, 0.3, 1]) * (second - first)

    reward = rng.choice([-1.0, 0.3, 1.0], (state_count, action_count))
    gamma = rng.choice([0.1, 0.5, 0.9, 0.99])
    dynamics, model = sample_pair(state_count, action_count, state_count)
    data_policy, policy = sample_pair(state_count, action_count)
    start, _ = sample_pair(state_count)
    return reward, dynamics, model, data_policy, policy, start, gamma


def test_bound_holds_on_random_mdps():
    gaps, bounds = np.array([compute_gap_and_bound(*sample_problem(seed)) for seed in range(5000)]).T
    assert (gaps <= bounds + 1e-9).all(), f"counterexamples at seeds {np.flatnonzero(gaps > bounds + 1e-9)}"
    assert (gaps > 0.9 * bounds + 1e-9).any()  # so a bound that is 10% smaller would fail


def test_bound_is_tight():
    """From state 0, the dynamics reach an absorbing state with reward 1, and the model one with reward -1."""
    dynamics = np.eye(3)[[1, 1, 2], None]
    model = np.eye(3)[[2, 1, 2], None]
    policy = np.ones((3, 1))
    reward = np.array([[0.0], [1], [-1]])
    assert compute_gap_and_bound(reward, dynamics, model, policy, policy, np.eye(3)[0], 0.9) == pytest.approx((18, 18))
