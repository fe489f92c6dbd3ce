import math

import pytest
import torch

import mbpo
from tests.helpers import make_buffer, make_random_transitions, make_tiny_args, read_scalars


def make_rollout_generator(angle_delta, get_reward=lambda obs: 0.0, **settings):
    """Model an InvertedPendulum whose angle grows by `angle_delta` from 0. It terminates above 0.2.

    The cart's position, obs[0], is constant: 1 or 2.
    """
    args = make_tiny_args(mbpo, "InvertedPendulum-v4", **dict(rollout_schedule=(0, 1, 5, 5)) | settings)
    start_obs = torch.tensor([[1.0, 0, 0, 0], [2.0, 0, 0, 0]])
    real_buffer = make_buffer(mbpo, make_random_transitions(mbpo, 2, 4, 1, obs=start_obs))

    def sample_outcome(obs, action):
        outcome = torch.tensor([0, 0, angle_delta, 0, 0]).repeat(len(obs), 1)
        outcome[:, 0] = get_reward(obs)
        return outcome

    termination = mbpo.TerminationModel(4, 1, args)
    return mbpo.RolloutGenerator(None, sample_outcome, termination, mbpo.SAC(4, 1, args), real_buffer, args)


def get_stored_rows(rollouts):
    return rollouts.buffer.storage.select(slice(rollouts.buffer.size))


@pytest.mark.parametrize("start_count", [101, 5003])
def test_rollout_stops_at_termination(start_count):
    rollouts = make_rollout_generator(0.15, rollout_batch_size=start_count)
    assert rollouts.generate_rollouts(5)["model/realised_length"] == 2
    data = get_stored_rows(rollouts)
    assert data.terminated.tolist() == [False] * start_count + [True] * start_count
    assert torch.equal(data.obs[start_count:], data.next_obs[:start_count])


def test_rollout_policy_is_stochastic():
    rollouts = make_rollout_generator(0.0)
    rollouts.generate_rollouts(1)
    assert len(get_stored_rows(rollouts).action.unique()) == 101


@pytest.mark.parametrize("start_count", [101, 5003])
def test_truncated_rows_are_not_stored(start_count):
    """Rollouts from position 1 are truncated at their third step, and the others reach the full length of 5."""
    rollouts = make_rollout_generator(0.01, rollout_batch_size=start_count)

    def step_and_truncate(obs):
        transitions, truncated = rollouts.step_model(obs)
        is_third_step = (obs[:, 1] - 0.02).abs() < 1e-4
        return transitions, truncated | (is_third_step & (obs[:, 0] == 1))

    rollouts.compiled_step = step_and_truncate
    metrics = rollouts.generate_rollouts(5)
    data = get_stored_rows(rollouts)
    truncated_count = int((data.obs[:start_count, 0] == 1).sum())
    assert 0 < truncated_count < start_count
    for position, expected in (1, [truncated_count] * 2), (2, [start_count - truncated_count] * 5):
        steps = (100 * data.obs[data.obs[:, 0] == position, 1]).round().long()
        assert steps.bincount().tolist() == expected
    assert not data.terminated.any()
    assert metrics["model/realised_length"] == pytest.approx(5 - 3 * truncated_count / start_count)


@pytest.mark.parametrize("reward", [math.nan, math.inf])
def test_non_finite_outcome_truncates(reward):
    rollouts = make_rollout_generator(0.01, lambda obs: torch.where(obs[:, 0] == 1, reward, 0))
    rollouts.generate_rollouts(5)
    assert get_stored_rows(rollouts).obs[:, 0].unique().tolist() == [2]


def test_padding_repeats_real_rows_and_is_not_stored():
    """The second chunk has 3 rows. Repeated rows keep a statistic of the batch, such as a quantile, in range."""
    chunks = []
    rollouts = make_rollout_generator(
        0.0, lambda obs: chunks.append(obs) or torch.arange(5000), rollout_batch_size=5003
    )
    rollouts.generate_rollouts(1)
    assert [len(chunk) for chunk in chunks] == [5000, 5000]
    assert torch.equal(chunks[1].unique(dim=0), chunks[1][:3].unique(dim=0))
    assert get_stored_rows(rollouts).reward.tolist() == [*range(5000), 0, 1, 2]


def test_buffer_retains_newest_rounds():
    """Each row's reward is the number of its round."""
    lengths = []
    rollouts = make_rollout_generator(0.0, lambda _: len(lengths), model_train_frequency=250, rollout_retain_steps=750)
    for length in 1, 1, 2, 5, 5, 5, 5, 1, 1, 1:
        lengths.append(length)
        rollouts.generate_rollouts(length)
        assert rollouts.buffer.size == 101 * sum(lengths[-3:])
        assert rollouts.buffer.sample(2000).reward.unique().tolist() == list(range(1, len(lengths) + 1))[-3:]


def test_nan_model_raises():
    with pytest.raises(mbpo.RunError, match="the model may predict NaN"):
        make_rollout_generator(math.nan).generate_rollouts(5)


def test_hopper_schedule():
    steps = 0, 20_000, 29_285, 29_286, 85_000, 150_000, 10**6
    assert [mbpo.get_rollout_length(step, mbpo.preset("Hopper-v4", paper=True)) for step in steps] == [
        1,
        1,
        1,
        2,
        8,
        15,
        15,
    ]


@pytest.mark.slow(except_for=["mbpo"])
def test_run_follows_schedule(variant):
    variant.train(make_tiny_args(variant, "Pendulum-v1", run_dir="run"))
    scalars = read_scalars("run")
    assert scalars["model/realised_length"] == {41: 1, 61: 2, 81: 3}
    assert scalars["model/buffer_rows"] == {41: 101, 61: 303, 81: 505}
