import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

import mbpo
import p2p_mpc
from tests.helpers import make_buffer, make_random_transitions, make_tiny_args, read_eval_returns, read_scalars


def select_candidates(errors, terminal_steps=None):
    """Return the planner's choices, where candidate j of state i has the error errors[i, j, t] at step t.

    The candidate terminates at terminal_steps[i, j], unless that is negative. An observation is (i, pole angle, j, t),
    and the reward of a first outcome is the index of its candidate.
    """
    state_count, candidate_count, horizon = errors.shape
    terminal_steps = torch.full((state_count, candidate_count), -1) if terminal_steps is None else terminal_steps

    def predict_error(obs, action):
        i, angle, previous_j, t = obs.flatten(0, -2).T.long()
        assert torch.equal(action.flatten(), torch.where(t == 0, -1, 100 * i + t))  # the given one, then the policy's
        j = torch.where(t == 0, torch.arange(len(t)) % candidate_count, previous_j)
        next_angle = (terminal_steps[i, j] == t).long()  # 1 for one step only: the planner must record the termination
        outcome = torch.stack([j, 0 * i, next_angle - angle, j - previous_j, 1 + 0 * t], 1).float()
        return outcome.view(*obs.shape[:-1], -1), errors[i, j, t].view(obs.shape[:-1])

    agent = SimpleNamespace(get_action=lambda obs: (100 * obs[..., :1] + obs[..., 3:], None))
    args = make_tiny_args(p2p_mpc, "InvertedPendulum-v4", num_candidates=candidate_count, plan_horizon=horizon)
    planner = p2p_mpc.Planner(predict_error, p2p_mpc.TerminationModel(4, 1, args), agent, args)
    obs = F.pad(torch.arange(state_count).float()[:, None], (0, 3))
    return planner.sample_outcome(obs, -torch.ones(state_count, 1))[:, 0].long().tolist()


def search_exhaustively(errors, terminal_steps):
    """Return the first candidate to end with the lowest error of those still active. All end at the horizon."""
    horizon = len(errors[0])
    lengths = [step + 1 if step >= 0 else horizon for step in terminal_steps]
    for t, j in itertools.product(range(1, horizon + 1), range(len(errors))):
        active_totals = [sum(steps[:t]) for steps, length in zip(errors, lengths, strict=True) if length >= t]
        if lengths[j] == t and sum(errors[j][:t]) == min(active_totals):
            return j


@pytest.mark.parametrize(("candidate_count", "horizon"), [(1, 3), (2, 1), (4, 3), (7, 6)])
def test_selection_matches_exhaustive_search(candidate_count, horizon):
    errors = torch.rand(200, candidate_count, horizon)
    terminal_steps = torch.randint(-horizon, horizon, (200, candidate_count))
    expected = list(map(search_exhaustively, errors.tolist(), terminal_steps.tolist(), strict=True))
    assert select_candidates(errors, terminal_steps) == expected
    assert set(expected) == set(range(candidate_count))


def test_lookahead_overrides_greedy_choice():
    errors = torch.tensor([[[0.1, 5, 5], [1, 1, 1]], [[1, 1, 1], [0.1, 0.1, 5]]])
    assert select_candidates(errors[..., :1]) == [0, 1]
    assert select_candidates(errors) == [1, 0]


def test_early_termination_is_neutral():
    errors = torch.tensor([[[1.1, 0, 0], [1, 2, 2]], [[0.9, 99, math.nan], [1, 2, 2]]])
    assert select_candidates(errors, terminal_steps=torch.tensor([[0, -1], [0, -1]])) == [1, 0]


def test_planning_preserves_termination_rate():
    terminal_steps = torch.where(torch.rand(20_000, 4) < 0.1, 0, -1)
    chosen_steps = terminal_steps[torch.arange(20_000), select_candidates(torch.rand(20_000, 4, 3), terminal_steps)]
    assert (chosen_steps == 0).float().mean() == pytest.approx(0.1, abs=0.01)


def test_nan_error_is_not_selected():
    assert select_candidates(torch.tensor([[[math.nan, 1], [3, 3]]])) == [1]


def test_error_norm_matches_paper():
    assert p2p_mpc.compute_error_norm(torch.tensor([[-2.0, 3, -4]])).tolist() == [7]


@pytest.mark.parametrize("sees_noise", [True, False])
def test_predictor_learns_known_error(sees_noise):
    """The state is constant and the reward is 0, but the model predicts a reward of N(1 + |a|, 0.2^2)."""
    settings = dict(predictor_updates=600, model_batch_size=128, plan_horizon=1, predictor_lr=2e-3)
    args = make_tiny_args(p2p_mpc, "Pendulum-v1", predictor_sees_noise=sees_noise, **settings)
    data = make_random_transitions(p2p_mpc, 3000, 1, 1, reward=torch.zeros(3000))
    data = data._replace(next_obs=data.obs)
    model = p2p_mpc.EnsembleDynamics(1, 1, args)
    reward_mask = torch.tensor([1.0, 0])
    model.predict_outcome = lambda s, a: ((1 + a.abs()) * reward_mask, 0.2 * reward_mask.expand(len(s), 2))
    model.forward = lambda inputs, members: (torch.zeros(1, len(inputs), 2), torch.full((1, len(inputs), 2), -30))
    predictor = p2p_mpc.ErrorPredictor(model, args)
    training_data, holdout = p2p_mpc.split_holdout(make_buffer(p2p_mpc, data), args)
    assert predictor.fit(training_data, holdout)["model/predictor_rank_correlation"] > 0.98
    outcome, predicted_error = predictor(holdout.obs, holdout.action)
    assert (predicted_error / outcome[:, 0] - 1).abs().mean() < 0.04
    metrics = p2p_mpc.Planner(predictor, None, None, args).compute_holdout_metrics(holdout)
    for kind in "predicted", "true":  # the minimum of 3 standard normal samples has mean -0.846
        mean_error = metrics[f"model/{kind}_error_all"]
        assert mean_error == pytest.approx(1.5, abs=0.06)
        assert mean_error - metrics[f"model/{kind}_error_chosen"] == pytest.approx(0.2 * 0.846, abs=0.025)


@pytest.mark.parametrize(
    ("disagreement_scale", "expected_error"), [(3, stats.foldnorm.mean(1 / 3, scale=3.3)), (0, 0.1)]
)
def test_predictor_foresees_error_where_data_is_missing(disagreement_scale, expected_error):
    """The data has |s| > 1 and a reward of 0. The two elites predict +-0.1 there, and +-1.1 where |s| < 0.5."""
    settings = dict(predictor_updates=600, model_batch_size=128, predictor_lr=2e-3, ensemble_size=2, num_elites=2)
    args = make_tiny_args(p2p_mpc, "Pendulum-v1", disagreement_scale=disagreement_scale, **settings)
    data = make_random_transitions(p2p_mpc, 3000, 1, 1, reward=torch.zeros(3000))
    obs = (1 + torch.rand(3000, 1)) * torch.randn(3000, 1).sign()
    data = data._replace(obs=obs, next_obs=obs)

    def predict_with_disagreement(inputs, members):
        reward = torch.tensor([1.0, -1])[:, None] * (0.1 + (2 - 2 * inputs[..., 0].abs()).clamp(0, 1))
        mean = torch.stack([reward, 0 * reward], -1)
        return mean, torch.full_like(mean, -8)

    model = p2p_mpc.EnsembleDynamics(1, 1, args)
    model.forward = predict_with_disagreement
    predictor = p2p_mpc.ErrorPredictor(model, args)
    predictor.fit(data, data)
    _, predicted_errors = predictor(torch.rand(3000, 1) - 0.5, data.action)
    assert predicted_errors.mean().item() == pytest.approx(expected_error, rel=0.3)
    assert predictor(data.obs, data.action)[1].median() < 0.25


@pytest.mark.parametrize(("obs_dim", "candidate_count"), [(1, 4), (5, 4), (5, 6)])
@pytest.mark.slow(except_for=["5-4"])
def test_chosen_outcomes_keep_the_variance_of_algorithm_1(obs_dim, candidate_count):
    """The task's outcomes are N(0, I), and the model is exact. The reference selects by the true expected error."""
    args = p2p_mpc.preset("Pendulum-v1", compile=False, cuda=False, num_candidates=candidate_count)
    data = make_random_transitions(p2p_mpc, 5000, obs_dim, 1)
    data = data._replace(next_obs=data.obs + torch.randn(5000, obs_dim))
    agent, model, termination, predictor = p2p_mpc.build_networks(obs_dim, 1, args).values()
    model.forward = lambda inputs, members: torch.zeros(2, len(members), inputs.shape[-2], 1 + obs_dim)
    for _ in range(3):
        predictor.fit(data, data)
    outcomes = p2p_mpc.Planner(predictor, termination, agent, args).sample_outcome(data.obs, data.action)

    futures = torch.randn(5000, candidate_count, args.plan_horizon, 1 + obs_dim)
    total_errors = sum(p2p_mpc.compute_error_norm(futures - torch.randn_like(futures)) for _ in range(100)).sum(-1)
    expected_outcomes = futures[torch.arange(5000), total_errors.argmin(1), 0]
    assert outcomes.var(0).mean().item() == pytest.approx(expected_outcomes.var(0).mean().item(), abs=0.04)


@pytest.mark.parametrize("candidate_count", [4, 400])
def test_planner_batch_size_is_bounded(candidate_count):
    settings = dict(num_candidates=candidate_count, rollout_batch_size=400_000 // candidate_count)
    args = p2p_mpc.preset("Humanoid-v4", compile=False, total_timesteps=1, **settings)
    batch_sizes = set()

    def sample_outcome(obs, action):
        batch_sizes.add(len(obs))
        return torch.zeros(len(obs), 46)

    real_buffer = make_buffer(p2p_mpc, make_random_transitions(p2p_mpc, 10, 45, 17))
    agent = p2p_mpc.SAC(45, 17, make_tiny_args(p2p_mpc))
    termination = p2p_mpc.TerminationModel(45, 17, args)
    rollouts = p2p_mpc.RolloutGenerator(None, sample_outcome, termination, agent, real_buffer, args, candidate_count)
    assert rollouts.generate_rollouts(1)["model/buffer_rows"] == args.rollout_batch_size
    assert batch_sizes == {math.ceil(5000 / candidate_count)}


def test_planning_changes_returns_and_logs_errors():
    mbpo.train(make_tiny_args(mbpo, run_dir="mbpo"))
    p2p_mpc.train(make_tiny_args(p2p_mpc, run_dir="p2p_mpc"))
    assert read_eval_returns("p2p_mpc")[-1] != read_eval_returns("mbpo")[-1]
    scalars = read_scalars("p2p_mpc")
    assert list(scalars["model/predictor_rank_correlation"]) == [41, 61, 81]
    assert scalars["model/predicted_error_chosen"][81] < scalars["model/predicted_error_all"][81]
