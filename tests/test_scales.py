"""Rewards and observations of extreme scales."""

import json

import pytest
import torch

import cem_planner
import dhmbpo
import mbpo
import p2p_mpc
import p2p_rl
from tests.helpers import (
    POLICY_SETTINGS,
    collect_transitions,
    make_random_transitions,
    make_tiny_args,
    read_eval_returns,
    read_scalars,
)


@pytest.mark.parametrize(
    ("module", "env_id", "reward_scale"),
    [
        pytest.param(mbpo, "RestingObject-v0", 1, marks=pytest.mark.slow),
        (mbpo, "SmallReward-v0", 1e-3),
        pytest.param(mbpo, "LargeReward-v0", 1e4, marks=pytest.mark.slow),
        (dhmbpo, "LargeReward-v0", 1e4),
        pytest.param(p2p_rl, "LargeReward-v0", 1e4, marks=pytest.mark.slow),
        (p2p_mpc, "LargeReward-v0", 1e4),  # P2P's model error adds the reward's, in the task's units
    ],
)
def test_return_matches_point_return(module, env_id, reward_scale):
    """On Point-v0, an untrained policy has a return of about -10."""
    module.train(make_tiny_args(module, env_id, run_dir="run", **POLICY_SETTINGS))
    assert read_eval_returns("run")[-1] / reward_scale > -2.6


@pytest.mark.slow(except_for=["p2p_rl"])
def test_resting_dimension_keeps_gradients_bounded(script):
    """The dimension starts to move after the first fit, when its scale is still 1e-9."""
    settings = dict(learning_starts=500, total_timesteps=545, eval_frequency=1000)
    settings |= dict(dice_start_step=515, dice_warmup_updates=50) if script is p2p_rl else {}
    script.train(make_tiny_args(script, "RestingObject-v0", run_dir="run", **settings))
    args, state = script.read_checkpoint("run")
    moments = {
        f"{name}.{key}": float(value.max()) / (args.q_scale**2 if "critics" in key else 1)
        for name, component in state.items()
        for key, value in component.items()
        if "exp_avg_sqs" in key
    }
    assert max(moments.values()) < 1e3
    assert script is not p2p_rl or state["dice"]["update_count"] > 50


def test_resting_dimension_keeps_predictions_bounded():
    """After the default fit, the dimension moves by 1e8 standard deviations. Real outcomes are at most 2."""
    data = collect_transitions("RestingObject-v0", 600)
    args = mbpo.preset(
        "RestingObject-v0", compile=False, cuda=False, ensemble_size=1, num_elites=1, model_hidden_size=32
    )
    model = mbpo.EnsembleDynamics(2, 1, args)
    model.fit(data.select(slice(400)), data.select(slice(400, 500)))
    mean, _ = model.predict_outcome(data.obs[520:], data.action[520:])
    assert mean.abs().max() < 10


@pytest.mark.parametrize("script", [mbpo, p2p_rl, cem_planner])
@pytest.mark.slow(except_for=["cem_planner"])
def test_values_are_invariant_to_reward_scale(script):
    """The critics have the same values at each scale, and a planner's terminal value is in the task's units."""
    obs = torch.linspace(-1, 1, 9)[:, None]
    values = []
    for env_id, reward_scale in ("Point-v0", 1), ("SmallReward-v0", 1e-3), ("LargeReward-v0", 1e4):
        agent = script.train(make_tiny_args(script, env_id, total_timesteps=50, eval_frequency=50, q_lr=1e-2))
        with torch.no_grad():
            is_planner = script is cem_planner
            values.append(agent.scorer.value(obs) / reward_scale if is_planner else agent.critics(obs, obs))
    torch.testing.assert_close(values[1:], values[:1] * 2, rtol=0, atol=1e-3)


@pytest.mark.slow(except_for=["mbpo"])
def test_negligible_rewards_train_as_zeros(script):
    for run_dir, reward in ("tiny", 1e-23), ("zero", 0):
        env_kwargs = json.dumps(dict(tiny_reward=reward))
        script.train(make_tiny_args(script, "NarrowReward-v0", run_dir=run_dir, env_kwargs=env_kwargs))
    assert read_scalars("tiny")["losses/qf_loss"] == pytest.approx(read_scalars("zero")["losses/qf_loss"], rel=1e-3)


def test_reward_far_above_fitted_scale_is_bounded():
    """Unbounded, the new reward would be 1e7 times the scale, and the loss 1e14."""
    agent = mbpo.SAC(11, 3, make_tiny_args(mbpo, "Point-v0"))
    agent.fit_scalers(make_random_transitions(mbpo, 9, reward=torch.full([9], 1e-7)))
    metrics = agent.update_critics(*make_random_transitions(mbpo, 9, reward=torch.ones(9)))
    assert metrics["losses/qf_loss"] == pytest.approx(2 * 1000**2, rel=0.05)
