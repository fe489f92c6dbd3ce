"""Tests that need a GPU. `make gpu-check` runs them, and then the timings."""

import numpy as np
import pytest
import torch

import maze_uncertainty
import mbpo
import p2p_mpc
from tests.helpers import get_policy_weights, make_tiny_args, read_progress, read_scalars

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GRAPH_SETTINGS = dict(cuda=True, compile=True)


def test_graphs_match_eager_and_resume_on_either_device(any_script):
    """The rollouts lengthen twice. Reused noise or a captured buffer size would change the weights."""
    eager_weights = get_policy_weights(any_script.train(make_tiny_args(any_script, run_dir="eager", cuda=True)))
    args = make_tiny_args(any_script, run_dir="graphs", **GRAPH_SETTINGS)
    agent = any_script.train(args)
    if not hasattr(args, "num_candidates"):  # rounding can change a planner's choice, so its scores are compared below
        torch.testing.assert_close(get_policy_weights(agent), eager_weights, atol=5e-3, rtol=0)
    if hasattr(args, "rollout_schedule"):
        assert read_scalars("graphs")["model/rollout_length"] == {41: 1, 61: 2, 81: 3}

    env = any_script.make_env(args).env
    obs, _ = env.reset(seed=0)
    action = env.action_space.high / 3
    cpu_and_gpu = [any_script.Trained("graphs", env, cuda=cuda) for cuda in (False, True)]
    np.testing.assert_allclose(*(np.hstack(trained.predict(obs, action)) for trained in cpu_and_gpu), atol=1e-4)
    if hasattr(agent, "actor"):  # a planner samples different random numbers on each device
        np.testing.assert_allclose(*(trained.act(obs) for trained in cpu_and_gpu), atol=1e-4)

    for step_count in 43, 85:
        args = make_tiny_args(any_script, run_dir="resumed", resume=True, total_timesteps=step_count, cuda=True)
        resumed_agent = any_script.train(args)
    torch.testing.assert_close(get_policy_weights(resumed_agent), eager_weights, atol=1e-4, rtol=0)
    for step_count, cuda in (90, False), (110, True):
        args = make_tiny_args(any_script, run_dir="graphs", resume=True, total_timesteps=step_count, cuda=cuda)
        any_script.train(args)
    assert [row["step"] for row in read_progress("graphs")] == [43, 85, 86, 90, 110]


@pytest.mark.parametrize("module", [p2p_mpc, maze_uncertainty])
@torch.no_grad()
def test_planner_scores_match_eager(module):
    args = module.configure_runtime(make_tiny_args(module, **GRAPH_SETTINGS))
    networks = module.build_networks(4, 2, args)
    no_termination = maze_uncertainty.predict_no_termination
    planner = module.Planner(networks["error_predictor"], no_termination, networks["agent"], args)
    compiled_score = module.compile_function(planner.score_candidates, args)
    for seed in range(6):  # the last three calls replay the graph
        inputs = torch.randn(9, 4, device="cuda"), torch.rand(9, 2, device="cuda")
        results = []
        for score in compiled_score, planner.score_candidates:
            torch.manual_seed(seed)
            results.append(score(*inputs)[:2])
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_each_replay_samples_new_noise():
    args = make_tiny_args(mbpo, **GRAPH_SETTINGS)
    sample_outcome = mbpo.compile_function(mbpo.EnsembleDynamics(4, 2, args).cuda().sample_outcome, args)
    obs = torch.zeros(9, 4, device="cuda")
    action = torch.zeros(9, 2, device="cuda")
    with torch.no_grad():
        outcomes = [sample_outcome(obs, action).clone() for _ in range(8)]
    assert len(torch.stack(outcomes).unique(dim=0)) == 8
