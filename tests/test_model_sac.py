"""The ensemble of p2p_rl.py as an agent in the model MDP."""

import math
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from torch import nn
from torch.distributions import Normal

import p2p_rl
from tests.helpers import (
    MODEL_SETTINGS,
    make_buffer,
    make_random_transitions,
    make_tiny_args,
    read_real_rows,
    read_scalars,
)
from tests.references import ReferenceEnsemble, make_sequential


def make_model_sac(model, policy, args):
    agent = SimpleNamespace(get_action=lambda obs: (policy(obs), None))
    return p2p_rl.ModelSAC(p2p_rl.ModelMDP(model, agent), args)


@pytest.mark.parametrize("critic_on_samples", [True, False])
@pytest.mark.slow(except_for=["True"])
def test_critics_match_exact_policy_evaluation(critic_on_samples):
    """Three states form a cycle. The model predicts the next state exactly, and the reward with errors[s, a]."""
    errors = torch.tensor([[0.2, 1.0], [2.0, 0.5], [1.0, 1.5]])
    terminated = torch.tensor([[0, 0], [0, 0], [0, 1]]).bool()
    policy = torch.tensor([[0.1, 0.9], [0.8, 0.2], [0.5, 0.5]])
    log_var = -8.0
    settings = dict(model_gamma=0.7, model_alpha=0.05, model_q_lr=1e-3, tau=0.05, hidden_size=32)
    args = make_tiny_args(p2p_rl, critic_on_samples=critic_on_samples, **settings)

    def predict_gaussian(inputs):
        state, action = inputs.round().long().T
        return torch.stack([errors[state, action], (state + 1) % 3 - state], 1), torch.full((len(inputs), 2), log_var)

    model = p2p_rl.EnsembleDynamics(1, 1, args)
    model.forward_random_elite = predict_gaussian
    model_sac = make_model_sac(model, lambda obs: policy[obs.round().long(), 1].bernoulli(), args)
    obs, action = torch.cartesian_prod(torch.arange(3.0), torch.arange(2.0)).T[..., None]
    data = p2p_rl.Transitions(obs, action, torch.zeros(6), (obs + 1) % 3, terminated.flatten())
    for _ in range(1200):
        model_sac.update_critics(*p2p_rl.sample_rows(data, 512))

    transition_matrix = (torch.eye(3).roll(1, 1)[..., None] * policy).view(3, 6).repeat_interleave(2, 0)
    discounted_matrix = args.model_gamma * ~terminated.view(6, 1) * transition_matrix
    std = math.exp(log_var / 2)
    entropy_bonus = discounted_matrix.sum(1) * args.model_alpha * Normal(0, std).entropy()
    reward = -errors.flatten() - std * math.sqrt(2 / math.pi) + entropy_bonus
    expected = torch.linalg.solve(torch.eye(6) - discounted_matrix, reward)
    model_state, model_action = model_sac.mdp.encode_transitions(data)
    q_values = model_sac.critics(model_state, predict_gaussian(model_state)[0] if critic_on_samples else model_action)
    relative_error = (q_values / expected - 1).abs().max()
    # Critics that are trained on real outcomes bootstrap from out-of-distribution outcomes.
    assert relative_error < 0.04 if critic_on_samples else relative_error > 0.1


@pytest.mark.parametrize("bc_alpha", [2.0, 0.0])
def test_actor_update_matches_reference(bc_alpha):
    args = make_tiny_args(p2p_rl, model_lr=3e-4, autotune=False, bc_alpha=bc_alpha)
    model = p2p_rl.EnsembleDynamics(11, 3, args)
    model_sac = make_model_sac(model, None, args)
    reference = ReferenceEnsemble(model, args)
    critics = [make_sequential(model_sac.critics.net, member, nn.ReLU, layer_norm=True) for member in (0, 1)]
    for seed in range(10):
        states = torch.randn(7, 13, 14)
        real_actions = torch.randn(7, 13, 12)
        zeta = 2 * torch.rand(7, 13)
        torch.manual_seed(seed)
        model_sac.update_actors(states, real_actions, zeta)
        torch.manual_seed(seed)
        gaussians = reference.predict_gaussians(states)
        noise = torch.randn(7, 13, 12)
        actions = [gaussian.mean + gaussian.stddev * noise[index] for index, gaussian in enumerate(gaussians)]
        pairs = [torch.cat(pair, 1) for pair in zip(states, actions, strict=True)]
        q_values = [torch.min(*(critic(pair)[:, 0] for critic in critics)) for pair in pairs]
        rl_weight = bc_alpha / torch.stack(q_values).abs().mean().item()
        rl_losses = []
        for index, gaussian in enumerate(gaussians):
            log_prob = gaussian.log_prob(actions[index]).mean(1)
            rl_losses.append(rl_weight * (zeta[index] * (0.2 * log_prob - q_values[index])).mean())
        reference.update(gaussians, real_actions, rl_losses if bc_alpha else None)
    reference.assert_matches(model)


def test_error_cloning_has_the_value_and_gradient_of_a_distance():
    """With no noise, the loss is |r - r'| + ||s' - s''|| in the task's units. Only the output bias has a gradient."""
    args = make_tiny_args(p2p_rl, cloning_loss="error", bc_alpha=0.0, ensemble_size=1, num_elites=1)
    model = p2p_rl.EnsembleDynamics(2, 1, args)
    for param in model.net.parameters():
        param.data.zero_()
    model.net.biases[-1].data[..., 3:] = -99
    model.min_log_var.data.fill_(-60)
    model.outcome_scaler.std.fill_(2)
    batch = torch.zeros(1, 5, 3), torch.tensor([1.0, 3, 4]).expand(1, 5, 3), torch.ones(1, 5)
    model_sac = make_model_sac(model, None, args)
    expected_norms = {"model/rl_gradient_norm": 0, "model/bc_gradient_norm": 2 * math.sqrt(2)}
    assert model_sac.compute_gradient_norms(*batch) == pytest.approx(expected_norms)
    assert model_sac.update_actors(*batch)["model/bc_loss"] == pytest.approx(2 * (1 + 5))


@pytest.mark.slow
def test_rl_loss_reduces_multi_step_error():
    """The task is a random walk whose reward is noisy for s > 0. The best one-step fit has no drift."""
    settings = dict(ensemble_size=2, num_elites=2, model_hidden_size=32, hidden_size=32, model_batch_size=128)
    settings |= dict(model_updates=600, model_q_lr=3e-3, model_actor_lr=1e-3, tau=0.05, model_max_updates=600)
    args = make_tiny_args(p2p_rl, model_gamma=0.9, model_alpha=1e-3, **settings)

    def sample_real_transitions(obs):
        reward = (3 * obs[:, 0]).sigmoid() * torch.randn(len(obs))
        next_obs = obs + 0.1 * torch.randn_like(obs)
        return p2p_rl.Transitions(obs, 0 * obs, reward, next_obs, torch.zeros(len(obs), dtype=torch.bool))

    data = sample_real_transitions(torch.randn(4000, 1))
    fitted_model = p2p_rl.EnsembleDynamics(1, 1, args)
    fitted_model.fit(data, sample_real_transitions(torch.randn(1000, 1)))
    drift = {}
    total_error = {}
    for bc_alpha in 0.0, 2.0:
        model = deepcopy(fitted_model)
        make_model_sac(model, torch.zeros_like, replace(args, bc_alpha=bc_alpha)).fit(data, data, torch.ones(4000))
        obs = torch.zeros(4000, 1)
        drift[bc_alpha] = model.predict_outcome(obs, obs)[0][:, 1].mean().item()
        total_error[bc_alpha] = 0
        for _ in range(20):
            outcome = model.sample_outcome(obs, 0 * obs).detach()
            total_error[bc_alpha] += p2p_rl.compute_error_norm(outcome - sample_real_transitions(obs).outcome).mean()
            obs = obs + outcome[:, 1:]
    assert drift[2.0] < -0.01 < -abs(drift[0.0])
    assert total_error[2.0] < 0.9 * total_error[0.0]


def test_next_model_state_uses_current_policy():
    args = make_tiny_args(p2p_rl, critic_on_samples=False)
    data = make_random_transitions(p2p_rl, 13)
    model_sac = make_model_sac(p2p_rl.EnsembleDynamics(11, 3, args), lambda obs: obs[:, :3].tanh(), args)
    target_inputs = []
    model_sac.critics.target_net.register_forward_pre_hook(lambda _, inputs: target_inputs.append(inputs[0]))
    model_sac.update_critics(*data)
    assert torch.equal(target_inputs[0][:, :14], torch.cat([data.next_obs, data.next_obs[:, :3].tanh()], 1))


@pytest.mark.parametrize("likelihood_fit", [True, False])
def test_losses_are_logged(likelihood_fit):
    p2p_rl.train(make_tiny_args(p2p_rl, run_dir="run", likelihood_fit=likelihood_fit))
    scalars = read_scalars("run")
    assert ("model/epochs" in scalars) == likelihood_fit
    for tag in "rl_loss", "bc_loss", "lambda", "qf_values", "error_after_rl", "rl_gradient_norm", "bc_gradient_norm":
        assert list(scalars[f"model/{tag}"]) == [41, 61, 81]


def test_holdout_error_is_that_of_the_rollout_model():
    args = make_tiny_args(p2p_rl, run_dir="run", total_timesteps=41, model_actor_lr=1e-2)
    p2p_rl.train(args)
    _, holdout = p2p_rl.split_holdout(make_buffer(p2p_rl, read_real_rows(p2p_rl, "run")), args)
    model = p2p_rl.Trained("run", gym.make("Hopper-v4"), cuda=False).model
    expected = model.compute_errors(holdout)[model.elite_indices].mean().item()
    assert read_scalars("run")["model/holdout_error"] == pytest.approx({41: expected})


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("dice_lr", "at step 61: dice/objective is"),
        ("model_q_lr", "at step 41: model/holdout_error is nan"),
        ("model_actor_lr", "at step 41: model/holdout_error is nan"),
    ],
)
def test_non_finite_loss_raises(flag, message):
    with pytest.raises(p2p_rl.RunError, match=message):
        p2p_rl.train(make_tiny_args(p2p_rl, **{flag: 1e30}))


def train_model_as_actor(**settings):
    """Return the metrics of one round. The temperature has 100 times its default learning rate."""
    settings = MODEL_SETTINGS | dict(model_updates=200, policy_lr=3e-2, dice_start_step=1000) | settings
    p2p_rl.train(make_tiny_args(p2p_rl, "Pendulum-v1", run_dir="run", **settings))
    return {tag: values.get(300) for tag, values in read_scalars("run").items()}


def test_rl_updates_keep_model_error_low():
    metrics = train_model_as_actor()
    assert metrics["model/alpha"] < 0.1 * p2p_rl.Args.model_alpha
    assert metrics["model/error_after_rl"] < 1.2 * metrics["model/error_before_rl"]


def test_unreachable_target_entropy_keeps_temperature_bounded():
    metrics = train_model_as_actor(model_target_entropy=10.0, model_updates=20, model_max_updates=1)
    assert metrics["model/alpha"] == pytest.approx(p2p_rl.Args.model_alpha)
