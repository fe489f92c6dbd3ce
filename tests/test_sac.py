from unittest.mock import Mock

import pytest
import torch
from torch import nn

import mbpo
from tests.helpers import make_buffer, make_random_transitions, make_tiny_args
from tests.references import ReferenceSAC, assert_same_network


@pytest.mark.parametrize(
    "settings",
    [{}, dict(critic_layer_norm=False, autotune=False, alpha=0.2, tau=0.3, gamma=0.5, q_scale=1.0, scale_rewards=True)],
    ids=["default", "custom"],
)
def test_update_matches_reference(settings):
    args = make_tiny_args(mbpo, **settings)
    agent = mbpo.SAC(11, 3, args)
    real_obs = 3 * torch.randn(100, 11) + 1
    real_reward = torch.tensor([1.0, -7.0]).repeat(50)  # its root mean square is 5
    agent.fit_scalers(make_random_transitions(mbpo, 100, obs=real_obs, reward=real_reward))
    mean = real_obs.mean(0)
    std = real_obs.std(0, correction=0)
    reference = ReferenceSAC(agent, args, lambda obs: (obs - mean) / std, 5 if args.scale_rewards else 1)
    for seed in range(20):
        batch = make_random_transitions(mbpo, args.batch_size)
        torch.manual_seed(seed)
        metrics = agent.update_critics(*batch) | agent.update_actor(batch.obs)
        losses = metrics["losses/qf_loss"].item(), metrics["losses/actor_loss"].item()
        torch.manual_seed(seed)
        assert losses == pytest.approx(reference.update(*batch), rel=1e-4)
    assert_same_network(agent.actor, [reference.actor], nn.ReLU)
    assert_same_network(agent.critics.net, reference.critics, nn.ReLU)
    assert_same_network(agent.critics.target_net, reference.target_critics, nn.ReLU)
    torch.testing.assert_close(agent.temperature.log_alpha, reference.log_alpha)


def test_log_prob_is_finite_at_saturation():
    action, log_prob = mbpo.SAC(11, 3, make_tiny_args(mbpo, scale_observations=False)).get_action(
        1e4 * torch.randn(50, 11)
    )
    assert (action.abs() == 1).any()
    assert log_prob.isfinite().all()


def make_recording_agent(args):
    agent = mbpo.SAC(11, 3, args)
    agent.compiled_update_critics = Mock(return_value={})
    agent.compiled_update_actor = Mock(return_value={})
    return agent


@pytest.mark.parametrize(("update_count", "frequency", "expected"), [(8, 2, 4), (8, 1, 8), (5, 2, 3), (1, 2, 1)])
def test_actor_follows_policy_frequency(update_count, frequency, expected):
    buffer = make_buffer(mbpo, make_random_transitions(mbpo, 50))
    agent = make_recording_agent(make_tiny_args(mbpo, updates_per_step=update_count, policy_frequency=frequency))
    agent.update(buffer, buffer, 0.5)
    assert agent.compiled_update_critics.call_count == update_count
    assert agent.compiled_update_actor.call_count == expected


@pytest.mark.parametrize(("real_ratio", "real_count"), [(0.05, 13), (0.0, 0), (1.0, 256)])
def test_batch_follows_real_ratio(real_ratio, real_count):
    real_buffer = make_buffer(mbpo, make_random_transitions(mbpo, 50, reward=torch.ones(50)))
    model_buffer = make_buffer(mbpo, make_random_transitions(mbpo, 50, reward=torch.zeros(50)))
    args = make_tiny_args(mbpo, batch_size=256, real_ratio=real_ratio, updates_per_step=3)
    agent = make_recording_agent(args)
    agent.update(real_buffer, model_buffer, real_ratio)
    batches = [mbpo.Transitions(*call.args) for call in agent.compiled_update_critics.call_args_list]
    assert [(len(batch.obs), batch.reward.sum()) for batch in batches] == [(256, real_count)] * 3
    assert not torch.equal(batches[0].obs, batches[1].obs)


def test_bfloat16_affects_only_hidden_layers():
    inputs = torch.randn(64, 5)

    def compute_outputs(hidden_sizes, precision):
        torch.manual_seed(0)
        return mbpo.EnsembleMLP(2, [5, *hidden_sizes, 3], torch.relu, make_tiny_args(mbpo, precision=precision))(inputs)

    assert torch.equal(compute_outputs([32], "bfloat16"), compute_outputs([32], "float32"))
    rounded_outputs = compute_outputs([32, 32], "bfloat16")
    assert rounded_outputs.dtype == torch.float32
    assert 0 < (rounded_outputs - compute_outputs([32, 32], "float32")).abs().max() < 0.01
