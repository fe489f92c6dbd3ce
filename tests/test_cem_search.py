"""The search functions of cem_planner.py, against the worked examples of the practice text and hand arithmetic."""

import math

import pytest
import torch

import cem_planner
from cem_planner import Plan, cem, choose_horizon, fit_elite_gaussian, random_shooting, sample_colored_noise

BOUNDS = torch.tensor([-2.0]), torch.tensor([2.0])


def make_plan(std, horizon=1, action_dim=1):
    shape = horizon, action_dim
    return Plan(torch.zeros(shape), torch.full(shape, std), torch.zeros(0, *shape))


def make_score(target, scored_samples=None):
    """Score actions from s = 0, where s' = a in both worked examples. Append each population to `scored_samples`."""

    def score_samples(samples):
        if scored_samples is not None:
            scored_samples.append(samples)
        return -((samples - target) ** 2).sum((1, 2))

    return score_samples


def patch_noise(monkeypatch, *noise):
    monkeypatch.setattr(cem_planner, "sample_colored_noise", lambda *_: torch.tensor(noise).view(-1, 1, 1))


def test_first_example_iteration(monkeypatch):
    patch_noise(monkeypatch, -0.75, 0.25, 0.5, 0.9, 1.3)  # the last sample is clipped from 2.6
    samples = []
    plan = cem(make_score(2, samples), make_plan(2.0), *BOUNDS, population_size=5, elite_fraction=0.4, iterations=1)
    assert samples[0].flatten().tolist() == pytest.approx([-1.5, 0.5, 1.0, 1.8, 2.0])
    assert plan.best.flatten().tolist() == pytest.approx([2.0, 1.8])
    assert (plan.mean.item(), plan.std.item()) == pytest.approx((1.9, 0.1), abs=1e-6)


def test_first_example_converges():
    start = make_plan(0.1)._replace(mean=torch.tensor([[1.9]]))
    second_plan = cem(make_score(2), start, *BOUNDS, population_size=10_000, elite_fraction=0.4, iterations=1)
    assert 1.95 < second_plan.mean < 2  # the text's approximate values are a mean of 1.95 and a std of 0.05
    assert second_plan.std < 0.05
    assert cem(make_score(2), make_plan(2.0), *BOUNDS).mean.item() == pytest.approx(2, abs=1e-3)


def test_second_example_iteration(monkeypatch):
    patch_noise(monkeypatch, -0.5, 0.0, 0.5, 0.8)
    plan = cem(make_score(1), make_plan(1.0), *BOUNDS, population_size=4, elite_fraction=0.5, iterations=1)
    assert plan.best.flatten().tolist() == pytest.approx([0.8, 0.5])
    assert (plan.mean.item(), plan.std.item()) == pytest.approx((0.65, 0.15))


def test_second_example_needs_larger_population():
    def measure_convergence_rate(population_size, elite_fraction):
        plans = (cem(make_score(1), make_plan(1.0), *BOUNDS, population_size, elite_fraction, 5) for _ in range(100))
        return sum(abs(plan.mean.item() - 1) < 0.01 for plan in plans) / 100

    assert measure_convergence_rate(64, 0.125) == 1
    assert measure_convergence_rate(4, 0.5) < 0.3


@pytest.mark.parametrize(
    ("errors", "expected_horizon"),
    [
        ({1: 0.02, 5: 0.12, 10: 0.35, 20: 0.75, 30: 1.10}, 5),  # the text's table
        ({h: 1.05**h - 1 for h in range(1, 51)}, 5),  # its 5% per step, compounded: 28% at 5 and 34% at 6
        ({1: 0.1, 2: 0.4, 3: 0.1}, 1),
        ({1: 0.5, 2: 0.6}, 1),
    ],
)
def test_horizon_is_longest_under_error_limit(errors, expected_horizon):
    assert choose_horizon(errors, cem_planner.Args.max_relative_error) == expected_horizon


def test_smoothing_applies_to_mean_and_variance(monkeypatch):
    patch_noise(monkeypatch, -0.75, 0.25, 0.5, 0.9, 1.0)
    plan = cem(make_score(2), make_plan(2.0), *BOUNDS, 5, 0.4, iterations=1, smoothing=0.25)
    assert (plan.mean.item(), plan.std.item() ** 2) == pytest.approx((0.75 * 1.9, 0.25 * 4 + 0.75 * 0.01))


def test_single_elite_is_finite():
    plan = cem(make_score(1), make_plan(1.0), *BOUNDS, population_size=10, elite_fraction=0.1)
    assert plan.mean.isfinite().all()
    assert plan.std == 0


def test_non_finite_score_is_not_selected():
    scores = torch.tensor([math.nan, -1e30, math.inf])
    assert fit_elite_gaussian(torch.arange(3.0).view(3, 1, 1), scores, 1).mean == 1


def test_scored_actions_respect_asymmetric_bounds():
    low = torch.tensor([2.0, -1.0])
    high = torch.tensor([10.0, -0.5])
    samples = []
    start = make_plan(5.0, 4, 2)._replace(best=torch.full((3, 4, 2), 99.0))
    cem(make_score(20, samples), start, low, high, 50, 0.2, noise_beta=2, keep_fraction=0.3, population_decay=1.25)
    random_shooting(make_score(20, samples), 4, low, high)
    actions = torch.cat(samples).flatten(0, 1)
    assert torch.equal(actions.amin(0), low)
    assert torch.equal(actions.amax(0), high)


def test_random_shooting_selects_best_uniform_sample():
    populations = []
    plan = random_shooting(make_score(1, populations), 1, torch.tensor([-1.0]), torch.tensor([3.0]), 4000)
    [samples] = populations
    assert samples.histc(4, -1, 3).tolist() == pytest.approx([1000] * 4, rel=0.1)
    assert (plan.mean - 1).abs() == (samples - 1).abs().min()


def test_icem_decays_population_and_reuses_elites():
    populations = []
    cem(make_score(1, populations), make_plan(1.0, 3), *BOUNDS, 40, 0.25, 6, keep_fraction=0.3, population_decay=1.25)
    assert [len(samples) for samples in populations] == [40, 32, 26, 20, 20, 20]
    first, second = populations[:2]
    assert torch.equal(second[:3], first[make_score(1)(first).topk(3).indices])
    assert not (second[3] == first).all(1).any()


@pytest.mark.parametrize("beta", [0, 1, 2.5])
def test_colored_noise_variance_and_spectrum(beta):
    noise = sample_colored_noise(5000, torch.zeros(16, 2), beta)
    torch.testing.assert_close(noise.var(0), torch.ones(16, 2), atol=0.08, rtol=0)
    assert abs(noise.flatten(0, 1).T.corrcoef()[0, 1]) < 0.03
    power = torch.fft.rfft(noise, dim=1).abs().square().mean((0, 2))
    assert (power[1:] / power[1]).tolist() == pytest.approx([k**-beta for k in range(1, 9)], rel=0.1)
    assert sample_colored_noise(5000, torch.zeros(1, 1), beta).var() == pytest.approx(1, abs=0.08)
