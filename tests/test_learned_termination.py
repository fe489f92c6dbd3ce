"""The termination classifier, in rollouts and in plans."""

import pytest
import torch

import cem_planner
import dhmbpo
import mbpo
import p2p_mpc
import p2p_rl
from tests.fault_envs import OverloadEnv
from tests.helpers import (
    MODEL_SETTINGS,
    POLICY_SETTINGS,
    collect_transitions,
    make_buffer,
    make_tiny_args,
    read_eval_returns,
    read_rows,
)


@pytest.fixture(scope="module")
def overload_run_dir(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("overload")
    settings = POLICY_SETTINGS | dict(alpha=0.3)  # a high temperature keeps the mean action far below the threshold
    mbpo.train(make_tiny_args(mbpo, "Overload-v0", run_dir=run_dir, **settings))
    return run_dir


@pytest.fixture
def reuse_overload_classifier(overload_run_dir, monkeypatch):
    """Replace the classifier's fit, which is slow and identical in all scripts, with the result of MBPO's."""

    def load_classifier(termination, data, holdout):
        termination.load_state_dict(mbpo.read_checkpoint(overload_run_dir)[1]["termination"])
        return {}

    for script in cem_planner, dhmbpo, mbpo, p2p_mpc, p2p_rl:
        monkeypatch.setattr(script.TerminationModel, "fit", load_classifier)


def train_and_read_model_rows(variant, env_id, **settings):
    settings = MODEL_SETTINGS | dict(rollout_batch_size=2000, rollout_schedule=(0, 1, 1, 1)) | settings
    variant.train(make_tiny_args(variant, env_id, run_dir="run", **settings))
    return read_rows(variant.read_checkpoint("run")[1]["start_states" if variant is dhmbpo else "rollouts"]["buffer"])


def assert_terminates_above_threshold(terminated, action):
    assert terminated[action[:, 0] > 0.5].float().mean() > 0.95
    assert terminated[action[:, 0] <= 0.5].float().mean() < 0.02


def test_policy_avoids_terminating_action(overload_run_dir):
    assert read_eval_returns(overload_run_dir)[-1] >= 45


@pytest.mark.usefixtures("reuse_overload_classifier")
def test_model_rows_terminate_on_action(variant):
    rows = train_and_read_model_rows(variant, "Overload-v0", model_max_updates=100)
    assert_terminates_above_threshold(rows.terminated, rows.action)


@pytest.mark.usefixtures("reuse_overload_classifier")
def test_planned_futures_terminate_on_action():
    rows = train_and_read_model_rows(p2p_mpc, "Overload-v0", model_max_updates=100)
    trained = p2p_mpc.Trained("run", OverloadEnv())
    planner = p2p_mpc.Planner(trained.error_predictor, trained.termination, trained.agent, trained.args)
    _, _, (terminated,) = planner.sample_futures(rows.obs, rows.action)
    assert_terminates_above_threshold(terminated, rows.action)


@pytest.mark.usefixtures("reuse_overload_classifier")
def test_scorer_ends_plans_on_action():
    settings = MODEL_SETTINGS | dict(terminal_value=False, gamma=1.0, plan_horizon=5)
    agent = cem_planner.train(make_tiny_args(cem_planner, "Overload-v0", run_dir="run", **settings))
    sequences = torch.tensor([0.4, 0.6, 1.0])[:, None, None].expand(-1, 5, 1)
    assert agent.scorer(torch.zeros(1), sequences).tolist() == pytest.approx([5 * 1.2, 1.3, 1.5], rel=0.1)
    assert read_eval_returns("run")[-1] >= 45


@pytest.mark.slow
def test_model_rows_are_terminal_only_with_bonus():
    rows = train_and_read_model_rows(mbpo, "TerminalBonus-v0", learning_starts=1000, total_timesteps=1000)
    has_bonus = rows.reward > 50
    assert has_bonus.sum() >= 10
    assert rows.terminated[has_bonus].float().mean() > 0.95
    assert rows.terminated[~has_bonus].float().mean() < 0.05


@pytest.mark.slow
def test_classifier_predicts_new_hopper_terminations():
    data = collect_transitions("Hopper-v4", 4000)
    args = make_tiny_args(mbpo, learn_termination=True)
    termination = mbpo.TerminationModel(11, 3, args)
    training_data, holdout = mbpo.split_holdout(make_buffer(mbpo, data.select(slice(2000))), args)
    termination.fit(training_data, holdout)
    new_data = data.select(slice(2000, None))
    predicted = termination(new_data.obs, new_data.action, new_data.outcome)
    assert predicted[new_data.terminated].float().mean() >= 0.8
    assert new_data.terminated[predicted].float().mean() >= 0.8

    # The logged error reads the holdout's labels: with these inverted, it counts nearly every row.
    inverted_holdout = holdout._replace(terminated=~holdout.terminated)
    metrics = termination.fit(training_data.select(~training_data.terminated), inverted_holdout)  # makes no updates
    assert metrics["model/mistakes_per_termination"] > 0.95
