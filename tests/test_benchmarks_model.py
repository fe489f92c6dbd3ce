"""The benchmarks of the dynamics model: its rollout error and its losses."""

import csv
from pathlib import Path

import pytest
import torch
from matplotlib.image import imread

import mbpo
import p2p_rl
from benchmarks.common import collect_random_transitions
from benchmarks.model import plot_losses, plot_rollout_error, rl_term, rollout_error
from p2p_utils.events import read_scalars
from tests.helpers import CPU, make_tiny_args


@pytest.mark.parametrize("task_name", rollout_error.OMITTED_POSITION_COUNTS)
def test_simulator_reproduces_real_transitions(task_name):
    args = mbpo.preset(f"{task_name}-v4", learning_starts=100)
    data = collect_random_transitions(args, CPU).storage
    simulator = rollout_error.Simulator(args)
    assert simulator.compute_errors(data).quantile(0.9) < 1e-3
    assert simulator.compute_errors(data._replace(reward=data.reward + 2)).median() == pytest.approx(2, abs=1e-3)
    unstable_data = data._replace(obs=torch.full_like(data.obs, 1e12)).select(slice(1))
    assert simulator.compute_errors(unstable_data).isnan().all()


@pytest.mark.parametrize("variant", ["mbpo", "p2p_mpc", "p2p_rl"], indirect=True)
def test_rollout_error_is_lower_without_noise(variant, capsys):
    variant.train(make_tiny_args(variant, "HalfCheetah-v4", run_dir="run", total_timesteps=41, max_episode_steps=9))
    capsys.readouterr()
    rollout_error.main(Path("run"), length=2, rollouts=20, plans=((3, 2),), predictor_updates=2)
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    errors = {row["rollouts"]: float(row["true_error"]) for row in rows if row["rows"] == "40"}
    assert len(set(errors.values())) == 5
    assert max(errors["elite's mean"], errors["mean of all elites"]) < errors["sample"]
    assert {row["script"] for row in rows} == {variant.__name__}


def test_rl_term_has_a_gradient_only_with_bc_alpha(capsys):
    mbpo.train(make_tiny_args(mbpo, "InvertedPendulum-v4", run_dir="run", total_timesteps=41))
    capsys.readouterr()
    rl_term.main(Path("run"), length=1, rollouts=5, critic_updates=1)
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [float(row["gradient_ratio"]) > 0 for row in rows] == [bc_alpha > 0 for _, bc_alpha in rl_term.SETTINGS]


def test_error_changes_are_paired_by_seed(capsys):
    errors = {("sample", 1): 1, ("sample", 2): 10, ("sample", 3): 4, ("mean", 2): 8, ("mean", 1): 0.8}
    lines = ["rollouts,depth,true_error,env_id,script,seed"]
    for (sampler, seed), error in errors.items():
        lines.append(f"{sampler},all,{error},Hopper-v4,mbpo,{seed}")
        lines.append(f"{sampler},1,{error**2},Hopper-v4,mbpo,{seed}")
    Path("errors.csv").write_text("\n".join(lines))
    plot_rollout_error.main((Path("errors.csv"),))
    assert capsys.readouterr().out.splitlines()[2:] == [
        "| Hopper-v4 | sample | 3 | 5.000 |  |  |",
        "| Hopper-v4 | mean | 2 | 4.400 | -20.0 ± 0.0 | -36.0 ± 0.0 |",
    ]
    assert imread("model_error.png").std() > 0


def test_loss_plot_writes_logged_values():
    p2p_rl.train(make_tiny_args(p2p_rl, run_dir="run"))
    plot_losses.main(Path("run"))
    with open("run/losses.csv") as file:
        losses = {int(row["step"]): float(row["model/bc_loss"]) for row in csv.DictReader(file)}
    assert losses == pytest.approx(read_scalars("run")["model/bc_loss"], rel=1e-4)
    assert imread("run/losses.png").std() > 0


def test_loss_plot_reports_missing_run():
    with pytest.raises(SystemExit, match="missing contains no run"):
        plot_losses.main(Path("missing"))
