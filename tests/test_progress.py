"""What a run shows while it works."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from tqdm import tqdm

import cem_planner
import maze_uncertainty
import mbpo
import p2p_mpc
import p2p_rl
from tests.helpers import make_random_transitions, make_tiny_args


def read_bars(capsys):
    return [line.strip("\x1b[A ") for line in capsys.readouterr().err.splitlines()]


@pytest.fixture
def show_every_phase(monkeypatch):
    """A phase's bar normally appears after 2 seconds."""
    for module in cem_planner, maze_uncertainty, mbpo, p2p_mpc, p2p_rl:
        monkeypatch.setattr(module, "show_progress", partial(module.show_progress, delay=0, mininterval=0))


@pytest.mark.usefixtures("show_every_phase")
@pytest.mark.parametrize(
    ("module", "phases"),
    [
        (mbpo, {"generating rollouts"}),
        (p2p_mpc, {"fitting the error predictor"}),
        (p2p_rl, {"warming up DualDICE", "fitting DualDICE", "training the model by RL"}),
        (cem_planner, set()),
        (maze_uncertainty, {"collecting offline data"}),
    ],
)
def test_each_phase_has_a_named_bar_with_an_estimate(module, phases, capsys):
    module.train(make_tiny_args(module, total_timesteps=61))
    names = {line.partition(":")[0] for line in read_bars(capsys) if re.search(r"\d/\d+ \[.*<\d\d:\d\d", line)}
    assert names >= phases | {"warm-up", "training", "fitting the model", "evaluating"}


@pytest.mark.usefixtures("show_every_phase")
def test_fit_without_budget_shows_its_earliest_end(capsys):
    """An epoch has 3 updates, and the first always improves."""
    args = make_tiny_args(mbpo, paper=True, model_max_updates=None, model_min_improvement=0.99)
    mbpo.EnsembleDynamics(11, 3, args).fit(make_random_transitions(mbpo, 39), make_random_transitions(mbpo, 9))
    assert any(re.match(r"fitting the model: .* 20/21 \[.*<00:00", line) for line in read_bars(capsys))


def test_estimate_excludes_warmup_and_compilation(monkeypatch):
    """On this clock a warm-up step takes no time, a later one 1 second, and each of two compilations 500."""
    clock = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[0])
    monkeypatch.setattr(tqdm, "monitor_interval", 0)
    args = make_tiny_args(mbpo, run_dir=Path("run"), learning_starts=100, total_timesteps=130)
    with mbpo.Run(args, dict(collector=mbpo.Collector(args))).open() as run:
        for step in run.iterate_steps():
            if step in (100, 105):
                with torch._dynamo.callback_handler.install_callbacks(None, "0"):
                    clock[0] += 500
            if step == 111:
                assert "110/130 [00:10<00:20" in str(run.progress_bar)
            clock[0] += step > 100
    assert step == 130


@pytest.mark.parametrize(("total_timesteps", "notice_count"), [(40, 1), (41, 0)])
def test_run_without_learning_says_so(script, capsys, total_timesteps, notice_count):
    script.train(make_tiny_args(script, total_timesteps=total_timesteps))
    assert capsys.readouterr().err.count("nothing is learned") == notice_count
