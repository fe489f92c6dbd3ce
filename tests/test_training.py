import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import mbpo
from tests.helpers import (
    have_equal_weights,
    make_tiny_args,
    read_eval_returns,
    read_progress,
    read_scalars,
    train_until_return,
)


@pytest.mark.slow(except_for=["mbpo"])
def test_result_depends_on_seed_not_eval_frequency(any_script):
    def train_agent(run_dir, **settings):
        return any_script.train(make_tiny_args(any_script, run_dir=run_dir, **settings))

    agent = train_agent("baseline", seed=5)
    assert have_equal_weights(agent, train_agent("frequent_eval", seed=5, eval_frequency=25))
    assert read_eval_returns("baseline")[-1] == read_eval_returns("frequent_eval")[-1]
    assert not have_equal_weights(agent, train_agent("other_seed", seed=6))


@pytest.mark.slow(except_for=["p2p_rl"])
def test_policy_learns_inverted_pendulum(variant):
    """Only the sizes differ from the defaults."""
    settings = dict(hidden_size=64, batch_size=128, model_hidden_size=32, model_batch_size=64, rollout_batch_size=2000)
    settings |= dict(compile=False, cuda=False, total_timesteps=2500, eval_frequency=100, eval_episodes=1)
    returns = train_until_return(variant, variant.preset("InvertedPendulum-v4", **settings), 500)
    assert returns[0] < 30
    assert returns[-1] >= 500


def test_paper_settings_run(variant):
    settings = dict(run_dir="run", paper=True, model_max_updates=None, model_max_epochs=9, max_episode_steps=20)
    agent = variant.train(make_tiny_args(variant, "Pendulum-v1", **settings))
    is_unscaled = variant.__name__ != "dhmbpo"
    assert (agent.scaler.std == 1).all() == is_unscaled
    assert (agent.reward_scale == 1) == is_unscaled
    assert len(read_eval_returns("run")) == 2


@pytest.mark.parametrize("variant", ["mbpo", "p2p_mpc", "p2p_rl"], indirect=True)
def test_real_ratio_1_skips_model(variant, monkeypatch):
    """SAC's updates are the only compiled functions that run, so no other is compiled."""
    compiled_functions = {}

    def record_calls(function, args):
        return compiled_functions.setdefault(function.__qualname__, Mock(wraps=function))

    monkeypatch.setattr(variant, "compile_function", record_calls)
    agent = variant.train(make_tiny_args(variant, run_dir="run", real_ratio=1.0, learn_termination=True))
    call_counts = {name: mock.call_count for name, mock in compiled_functions.items() if mock.called}
    assert call_counts == {"SAC.update_critics": 2 * 45, "SAC.update_actor": 45}
    assert not [tag for tag in read_scalars("run") if tag.startswith(("model/", "dice/"))]
    assert (agent.scaler.std != 1).all()


@pytest.mark.slow(except_for=["mbpo"])
def test_divergence_keeps_last_checkpoint(any_script):
    args = make_tiny_args(any_script, run_dir="run", q_lr=1e30, eval_frequency=39, checkpoint_seconds=1e-9)
    with pytest.raises(any_script.RunError, match="at step 41: a parameter of `agent` is NaN or infinite"):
        any_script.train(args)
    assert [row["step"] for row in read_progress("run")] == [39]
    assert any_script.read_checkpoint("run")[1]["run"]["completed_steps"] == 40


@pytest.mark.slow(except_for=["mbpo"])
def test_non_finite_loss_raises(script, monkeypatch):
    """SAC's losses are read every 50 steps."""
    agent_class = getattr(script, "DHMBPO", script.SAC)
    monkeypatch.setattr(agent_class, "update", lambda self, *batch: {"losses/qf_loss": math.inf})
    with pytest.raises(script.RunError, match="at step 50: losses/qf_loss is inf"):
        script.train(make_tiny_args(script))


def test_negative_stream_keys_differ():
    args = make_tiny_args(mbpo)
    samples = []
    for stream in range(-4, 2):
        with mbpo.isolate_rng(args, stream):
            samples += [torch.rand(1).item(), np.random.rand()]
    assert len(set(samples)) == len(samples)
