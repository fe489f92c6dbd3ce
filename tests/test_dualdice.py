"""DualDICE on a tabular model MDP: 3 states, 2 policy actions, and the next state as the model's action."""

import pytest
import torch
import torch.nn.functional as F

import p2p_rl
from tests.helpers import make_buffer, make_random_transitions, make_tiny_args, read_scalars

START = torch.tensor([0.6, 0.3, 0.1])
DATA_POLICY = torch.full((3, 2), 0.5)
POLICY = torch.tensor([[0.75, 0.25], [0.3, 0.7], [0.6, 0.4]])
DYNAMICS = torch.tensor([[[4, 4, 2], [2, 3, 5]], [[3, 3, 4], [5, 3, 2]], [[3, 5, 2], [2, 4, 4]]]) / 10
MODEL = torch.tensor([[[3, 5, 2], [2, 3, 5]], [[2, 4, 4], [5, 2, 3]], [[4, 3, 3], [3, 4, 3]]]) / 10


def compute_occupancy(policy, dynamics, terminated, gamma):
    """Return the normalised occupancy of (s, a, s'), from the solution of d = START + gamma P^T d."""
    probabilities = policy[..., None] * dynamics
    visits = torch.linalg.solve(torch.eye(3) - gamma * (probabilities * ~terminated).sum(1).T, START)
    return visits[:, None, None] * probabilities / visits.sum()


def make_transitions(proportions, terminated, row_count):
    """Return about `row_count` transitions, with `proportions[s, a, s']` of each kind."""
    triples = torch.cartesian_prod(*map(torch.arange, proportions.shape)).float()
    counts = (proportions.flatten() * row_count).round().long()
    obs, action, next_obs = triples.repeat_interleave(counts, 0).T[..., None]
    return p2p_rl.Transitions(obs, action, 0 * obs[:, 0], next_obs, terminated.flatten().repeat_interleave(counts))


def get_indices(data):
    return tuple(column[:, 0].long() for column in (data.obs, data.action, data.next_obs))


def encode_one_hot(state, action, next_state):
    return F.one_hot(2 * state + action, 6).float(), F.one_hot(next_state, 3).float()


def evaluate_by_lookup(network):
    """Make `network` evaluate each of the 18 distinct inputs once per call. Its outputs and gradients are unchanged."""
    distinct_inputs = torch.cat(encode_one_hot(*torch.cartesian_prod(*map(torch.arange, (3, 2, 3))).T), 1)
    index_weights = torch.cat([3 * torch.arange(6.0), torch.arange(3.0)])
    forward = network.forward
    network.forward = lambda inputs: forward(distinct_inputs).index_select(1, (inputs @ index_weights).long())


class TabularMDP:
    input_dim = 6 + 3

    def __init__(self, policy, model):
        self.policy = policy
        self.model = model

    def encode_transitions(self, data):
        return encode_one_hot(*get_indices(data))

    def sample_state_action(self, obs):
        state = obs[:, 0].long()
        action = self.policy[state].multinomial(1)[:, 0]
        return encode_one_hot(state, action, self.model[state, action].multinomial(1)[:, 0])


@pytest.mark.parametrize(
    ("policy", "model", "has_termination", "gamma"),
    [
        (POLICY, MODEL, False, 0.99),
        (DATA_POLICY, DYNAMICS, False, 0.99),
        (POLICY, MODEL, True, 0.99),
        (POLICY, MODEL, False, 0.5),
    ],
    ids=["shifted", "equal policies", "termination", "low discount"],
)
@pytest.mark.slow(except_for=["termination"])
def test_ratio_matches_exact_solution(policy, model, has_termination, gamma):
    terminated = torch.zeros(3, 2, 3, dtype=torch.bool)
    terminated[:, 0, 1] = has_termination
    data_occupancy = compute_occupancy(DATA_POLICY, DYNAMICS, terminated, gamma)
    target_occupancy = compute_occupancy(policy, model, terminated, gamma)
    episode_starts = make_buffer(p2p_rl, make_transitions(START[:, None, None], terminated[:, :1, :1], 1000))
    args = make_tiny_args(p2p_rl, model_gamma=gamma, dice_hidden_size=64, dice_batch_size=2048)
    dice = p2p_rl.DualDICE(TabularMDP(policy, model), args)
    evaluate_by_lookup(dice.nu)
    evaluate_by_lookup(dice.zeta)
    data = make_transitions(data_occupancy, terminated, 20_000)
    dice.fit(data, episode_starts, 2500)
    dice.optimizer.lr /= 10  # otherwise the noise of the last updates is as large as the tolerance
    dice.fit(data, episode_starts, 500)
    expected = (target_occupancy / data_occupancy)[get_indices(data)]
    torch.testing.assert_close(dice.compute_weights(data), expected, rtol=0.1, atol=0)


@pytest.mark.parametrize(("penalty", "collapses"), [(p2p_rl.Args.dice_penalty, False), (0.0, True)])
def test_penalty_prevents_collapse(penalty, collapses):
    """No ratio exists here, because the untrained model's outcomes are outside the support of the real ones."""
    args = make_tiny_args(p2p_rl, dice_penalty=penalty, dice_hidden_size=32, dice_batch_size=128, dice_lr=3e-3)
    data = make_random_transitions(p2p_rl, 500)
    dice = p2p_rl.DualDICE(p2p_rl.ModelMDP(p2p_rl.EnsembleDynamics(11, 3, args), p2p_rl.SAC(11, 3, args)), args)
    dice.fit(data, make_buffer(p2p_rl, data.select(slice(10))), 1000)
    effective_fraction = 1 / (dice.compute_weights(data) ** 2).mean()
    assert effective_fraction < 0.1 if collapses else effective_fraction > 0.3


def test_update_schedule(monkeypatch):
    original_update = p2p_rl.DualDICE.update
    initial_obs_batches = []

    def record_update(self, initial_obs, *batch):
        initial_obs_batches.append(initial_obs)
        return original_update(self, initial_obs, *batch)

    monkeypatch.setattr(p2p_rl.DualDICE, "update", record_update)
    p2p_rl.train(make_tiny_args(p2p_rl, "InvertedPendulum-v4", run_dir="run"))
    assert len(initial_obs_batches) == 7 + 2 * 20  # the warm-up, then 1 update per step in 2 rounds
    assert torch.cat(initial_obs_batches).abs().max() <= 0.01  # only initial states are this close to upright
    scalars = read_scalars("run")
    assert [std > 0 for std in scalars["dice/zeta_std"].values()] == [False, True, True]
    assert scalars["dice/zeta_ess"][81] == pytest.approx(1 / (1 + scalars["dice/zeta_std"][81] ** 2))
