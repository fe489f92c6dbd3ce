import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import stats

import cem_planner
import mbpo
from benchmarks.model.fit import compute_row_errors
from tests.fault_envs import PointEnv
from tests.helpers import collect_transitions, make_buffer, make_random_transitions, make_tiny_args
from tests.references import ReferenceEnsemble


def fit_model(data, **settings):
    """Return the fitted model, its holdout set and the metrics of the fit."""
    args = make_tiny_args(mbpo, **dict(model_batch_size=64, model_hidden_size=32, model_max_updates=600) | settings)
    model = mbpo.EnsembleDynamics(data.obs.shape[1], data.action.shape[1], args)
    training_data, holdout = mbpo.split_holdout(make_buffer(mbpo, data), args)
    return model, holdout, model.fit(training_data, holdout)


def make_numbered_buffer(row_count):
    """Return a buffer in which each row's reward is its index."""
    return make_buffer(mbpo, make_random_transitions(mbpo, row_count, reward=torch.arange(row_count)))


def split_rows(buffer, **settings):
    """Return the indices of a numbered buffer's training rows and holdout rows."""
    return [data.reward.tolist() for data in mbpo.split_holdout(buffer, make_tiny_args(mbpo, **settings))]


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("settings", [{}, dict(model_weight_decay=(0.1, 0.0, 0.5))])
def test_update_matches_reference(settings, beta):
    args = make_tiny_args(mbpo, model_nll_beta=beta, **settings)
    model = mbpo.EnsembleDynamics(11, 3, args)
    reference = ReferenceEnsemble(model, args)
    for _ in range(20):
        inputs = torch.randn(7, 13, 14)
        targets = torch.randn(7, 13, 12)
        targets[:, 0] *= 50  # outliers
        model.update(inputs, targets)
        reference.update(reference.predict_gaussians(inputs), targets)
    reference.assert_matches(model)


def test_small_and_large_outputs_are_fitted():
    data = make_random_transitions(mbpo, 1500, 2, 2, reward=torch.zeros(1500))
    scale = torch.tensor([0.01, 100])
    data = data._replace(next_obs=data.obs + scale * (data.action + 0.1 * torch.randn(1500, 2)))
    model, holdout, _ = fit_model(data)
    with torch.no_grad():
        mean, std = model.predict_outcome(holdout.obs, holdout.action)
        noise = model.sample_outcome(holdout.obs, holdout.action)[:, 1:] / scale - holdout.action
    assert (mean[:, 1:] / scale - holdout.action).abs().mean(0).max() < 0.04
    assert (std[:, 1:] / scale).mean(0).tolist() == pytest.approx([0.1, 0.1], rel=0.25)
    assert noise.std(0).tolist() == pytest.approx([0.1, 0.1], rel=0.3)


def test_constant_dimension_stays_constant():
    data = make_random_transitions(mbpo, 200, 2, 1)
    data.obs[:, 1] = 0.3
    data.next_obs[:, 1] = 0.3
    model, _, _ = fit_model(data, model_max_updates=9)
    outcome = model.sample_outcome(torch.tensor([[0.0, -10.0]]), torch.zeros(1, 1))
    assert outcome.abs().max() < 20
    assert outcome[0, 2] == 0


def test_members_have_distinct_batches_and_weights():
    model = mbpo.EnsembleDynamics(11, 3, make_tiny_args(mbpo))
    batches = []

    def record_update(inputs, targets):
        batches.append(inputs)
        return model.update(inputs, targets)

    model.compiled_update = record_update
    model.fit(make_random_transitions(mbpo, 100), make_random_transitions(mbpo, 20))
    assert len(batches) == model.args.model_max_updates
    assert all(len(batch.unique(dim=0)) == 7 for batch in batches)
    assert len(model.net.weights[0].unique(dim=0)) == 7


def test_only_best_members_are_used():
    model, holdout, metrics = fit_model(make_random_transitions(mbpo, 200))
    errors = model.compute_errors(holdout).mean(1)
    assert model.elite_indices.tolist() == errors.argsort()[:5].tolist()
    assert metrics["model/holdout_error"] == pytest.approx(errors[model.elite_indices].mean())
    torch.manual_seed(1)
    expected = model.sample_outcome(holdout.obs, holdout.action)
    for param in model.optimizer.params:
        param.data[errors.argsort()[5:]] = math.nan
    torch.manual_seed(1)
    assert torch.equal(model.sample_outcome(holdout.obs, holdout.action), expected)


@pytest.mark.parametrize("row_count", [1, 7])
def test_each_row_uses_uniformly_random_elite(row_count):
    model = mbpo.EnsembleDynamics(11, 3, make_tiny_args(mbpo))
    data = make_random_transitions(mbpo, row_count)
    model.elite_indices.copy_(torch.tensor([6, 1, 4, 2, 5]))
    member_means, _ = model(model.make_inputs(data.obs, data.action))
    means = torch.stack([model.predict_outcome(data.obs, data.action)[0] for _ in range(500)])
    is_used = (means[:, None] - member_means).norm(dim=-1) < 1e-6  # [calls, members, rows]
    assert (is_used.sum(1) == 1).all()
    expected = torch.tensor([0, 0.2, 0.2, 0, 0.2, 0.2, 0.2])[:, None].expand(7, row_count)
    torch.testing.assert_close(is_used.float().mean(0), expected, atol=0.07, rtol=0)


@pytest.mark.parametrize(
    ("max_updates", "max_epochs", "expected_updates"), [(None, None, 9 * 3), (None, 4, 4 * 3), (1000, None, 9 * 50)]
)
def test_early_stopping_restores_best_weights(max_updates, max_epochs, expected_updates):
    """An epoch has 3 updates. Member 0 last improves by 1% at the second validation, and member 1 at the third."""
    settings = dict(ensemble_size=2, num_elites=1, model_max_updates=max_updates, model_max_epochs=max_epochs)
    model = mbpo.EnsembleDynamics(11, 3, make_tiny_args(mbpo, **settings))
    errors = iter([[9.0, 9.0], [1.0, 1.0], [0.5, 0.995], [0.499, 0.4], *[[0.6, 0.399]] * 10])
    weight_history = []

    def get_next_errors(holdout):
        weight_history.append(model.net.weights[0].detach().clone())
        return torch.tensor(next(errors))[:, None]

    model.compute_errors = get_next_errors
    assert model.fit(make_random_transitions(mbpo, 30), None)["model/epochs"] == expected_updates / 3
    assert torch.equal(model.net.weights[0], torch.stack([weight_history[2][0], weight_history[3][1]]))


@pytest.mark.parametrize(
    ("row_count", "max_updates", "max_epochs", "expected_validations"),
    [
        (130, 120, None, [50, 100, 120]),
        (13_000, 120, None, [50, 100, 120]),
        (130, 120, 7, [50, 70]),
        (130, 120, 20, [50, 100, 120]),
        (130, None, 3, [10, 20, 30]),
        (1300, None, 3, [100, 200, 300]),
    ],
)
def test_fit_respects_update_and_epoch_limits(row_count, max_updates, max_epochs, expected_validations):
    """The batch size is 13. Every validation improves, so only a limit can end the fit."""
    args = make_tiny_args(mbpo, model_max_updates=max_updates, model_max_epochs=max_epochs)
    model = mbpo.EnsembleDynamics(11, 3, args)
    model.compiled_update = Mock()
    model.select_elites = lambda holdout: {}
    validations = []

    def record_validation(holdout):
        validations.append(model.compiled_update.call_count)
        return torch.full([7, 1], 0.5 ** len(validations))

    model.compute_errors = record_validation
    metrics = model.fit(make_random_transitions(mbpo, row_count), None)
    assert validations == [0, *expected_validations]
    assert metrics["model/epochs"] == pytest.approx(expected_validations[-1] * 13 / row_count)


# 20 updates: a linear warm-up over the first 15%, times a linear decay.
ANNEALED_RATES = [min(fraction / 0.15, 1) * (1 - fraction) * 5e-3 for fraction in np.arange(0.5, 20) / 20]


@pytest.mark.parametrize(
    ("settings", "holdout_error", "expected_rates"),
    [
        (dict(model_max_updates=20, compile=True), 0.5, ANNEALED_RATES),
        (dict(model_max_updates=200, model_max_epochs=2), 0.5, ANNEALED_RATES),
        (dict(model_max_updates=20), 0.01**2, [0.2 * rate for rate in ANNEALED_RATES]),
        (dict(model_max_updates=20, model_peak_lr_ratio=None), 0.02**2, [1e-3] * 20),
        (dict(model_max_updates=None, model_max_epochs=2), 0.02**2, [1e-3] * 20),
    ],
)
def test_each_budgeted_fit_warms_up_and_anneals(settings, holdout_error, expected_rates):
    """With a constant gradient, Adam's step equals its learning rate. An epoch has 10 updates."""
    model = mbpo.EnsembleDynamics(11, 3, make_tiny_args(mbpo, **settings))
    model.compute_loss = lambda *_: sum(param.sum() for param in model.optimizer.params)
    model.compute_errors = lambda holdout: torch.full([7, 1], holdout_error)
    compiled_update = model.compiled_update
    steps = []

    def record_step(inputs, targets):
        bias = model.net.biases[1].double().mean().item()
        compiled_update(inputs, targets)
        steps.append(bias - model.net.biases[1].double().mean().item())

    model.compiled_update = record_step
    for _ in range(2):
        model.fit(make_random_transitions(mbpo, 130), None)
    assert steps == pytest.approx(2 * expected_rates, rel=1e-2)


@pytest.mark.parametrize(("bootstrap", "expected_fraction"), [(False, 1), (True, 1 - 1 / math.e)])
def test_bootstrap_gives_each_member_its_own_rows(bootstrap, expected_fraction):
    args = make_tiny_args(mbpo, bootstrap=bootstrap, model_batch_size=2000)
    model = mbpo.EnsembleDynamics(11, 3, args)
    model.compiled_update = Mock()
    data = make_random_transitions(mbpo, 1000)
    model.fit(data, data)
    inputs = torch.cat([call.args[0] for call in model.compiled_update.call_args_list], 1)
    row_sets = [frozenset(rows[:, 0].tolist()) for rows in inputs]
    assert [len(rows) / 1000 for rows in row_sets] == pytest.approx([expected_fraction] * 7, abs=0.04)
    assert len(set(row_sets)) == (7 if bootstrap else 1)


def test_refitted_scalers_preserve_predictions():
    model = mbpo.EnsembleDynamics(11, 3, make_tiny_args(mbpo))
    data = make_random_transitions(mbpo, 100)
    means = []
    for gain, shift in (1, 0), (3, 0.5), (0.7, -1):
        model.fit_scalers(mbpo.Transitions(*(gain * column + shift for column in data)))
        means.append(model.outcome_scaler.inverse_transform(model(model.make_inputs(data.obs, data.action))[0]))
        assert model.input_scaler.std[0].item() == pytest.approx(gain * data.obs[:, 0].std(correction=0).item())
    torch.testing.assert_close(means[1:], means[:1] * 2)


def test_one_outlier_does_not_ruin_a_refit():
    """One row of a linear system becomes an outlier. Every flag but the sizes has its default."""
    args = mbpo.preset("Pendulum-v1", compile=False, cuda=False, model_hidden_size=32, ensemble_size=2, num_elites=2)
    data = make_random_transitions(mbpo, 1000, 2, 1)
    data = data._replace(reward=data.action[:, 0], next_obs=data.obs + 0.1 * data.obs.flip(1))
    holdout = data.select(slice(500, None))
    model = mbpo.EnsembleDynamics(2, 1, args)
    for _ in range(3):
        model.fit(data.select(slice(500)), holdout)
    data.next_obs[0] += 0.7
    assert model.fit(data.select(slice(500)), holdout)["model/holdout_error"] < 1e-3


@pytest.mark.slow
def test_second_fit_improves_every_member():
    """Every flag has its default."""
    args = mbpo.preset("Pendulum-v1", compile=False, cuda=False)
    data = collect_transitions("Pendulum-v1", 750)
    unseen_data = collect_transitions("Pendulum-v1", 2000, seed=2)
    model = mbpo.EnsembleDynamics(3, 1, args)
    errors = []
    for row_count in 500, 750:
        model.fit(*mbpo.split_holdout(make_buffer(mbpo, data.select(slice(row_count))), args))
        errors.append(compute_row_errors(model, unseen_data, unseen_data.outcome.std(0)).mean(1))
    assert (errors[1] < errors[0]).all()


@pytest.mark.parametrize(("stable_holdout", "block_count"), [(True, 10), (False, 20)])
def test_holdout_blocks_are_contiguous(stable_holdout, block_count):
    args = make_tiny_args(mbpo, stable_holdout=stable_holdout)
    _, holdout = mbpo.split_holdout(make_numbered_buffer(1000), args, block_size=10)
    blocks = holdout.reward.view(-1, 10)
    assert len(blocks) == pytest.approx(block_count, abs=1)
    assert (blocks.diff() == 1).all()


@pytest.mark.parametrize(("row_count", "window_size"), [(2, 2), (100, 50), (600, 300), (2000, 500)])
def test_stable_holdout_is_fraction_of_newest_rows(row_count, window_size):
    """The window is the newer half of the rows, up to max_holdout / holdout_ratio. Every older row is trained on."""
    training_rows, holdout_rows = split_rows(make_numbered_buffer(row_count), max_holdout=100)
    assert sorted(training_rows + holdout_rows) == list(range(row_count))
    assert len(holdout_rows) == pytest.approx(window_size / 5, abs=2)
    assert training_rows
    assert row_count - window_size <= min(holdout_rows) < row_count - window_size + 10
    assert max(holdout_rows) >= row_count - 10


@pytest.mark.parametrize(("row_count", "holdout_count"), [(2, 1), (100, 20), (2000, 100)])
def test_random_holdout_is_fraction_of_all_rows(row_count, holdout_count):
    training_rows, holdout_rows = split_rows(make_numbered_buffer(row_count), max_holdout=100, stable_holdout=False)
    assert sorted(training_rows + holdout_rows) == list(range(row_count))
    assert len(holdout_rows) == holdout_count
    assert stats.kstest(holdout_rows, stats.uniform(-0.5, row_count).cdf).pvalue > 0.01


@pytest.mark.parametrize("capacity", [2000, 307])
@pytest.mark.parametrize("stable_holdout", [True, False])
def test_stable_holdout_excludes_trained_rows(stable_holdout, capacity):
    data = make_numbered_buffer(2000).storage
    buffer = make_buffer(mbpo, data.select(slice(2)), capacity)
    trained_rows = set()
    leaked_rows = set()
    for start in range(2, 2000, 37):
        training_rows, holdout_rows = split_rows(buffer, max_holdout=100, stable_holdout=stable_holdout)
        leaked_rows |= trained_rows.intersection(holdout_rows)
        trained_rows.update(training_rows)
        buffer.add(data.select(slice(start, start + 37)))
    assert bool(leaked_rows) != stable_holdout
    assert trained_rows >= set(range(1400))


@pytest.mark.slow(except_for=["mbpo"])
def test_later_fit_trains_on_holdout_row(script, monkeypatch):
    is_trained_on = []
    is_held_out = []
    fit = script.EnsembleDynamics.fit

    def record_and_fit(model, data, holdout):
        is_trained_on.append(bool(data.reward.any()))
        is_held_out.append(bool(holdout.reward.any()))
        return fit(model, data, holdout)

    monkeypatch.setattr(script.EnsembleDynamics, "fit", record_and_fit)
    settings = dict(learning_starts=100, total_timesteps=200, model_train_frequency=50, eval_frequency=1000)
    settings |= dict(max_horizon=1, plan_horizon=1, cem_iterations=1) if script is cem_planner else {}
    script.train(make_tiny_args(script, "RareReward-v0", run_dir="run", updates_per_step=1, **settings))
    assert is_held_out == [True, True, False]
    assert is_trained_on == [False, False, True]
    assert script.Trained("run", PointEnv()).model.outcome_scaler.std[0] > 1
