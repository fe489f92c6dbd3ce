"""p2p-diagnose: its measurements on systems with known errors, its scripts, and its messages."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import mbpo
from p2p_utils import checkpoints, diagnose, model_quality
from p2p_utils.diagnosis_figure import draw_diagnoses
from tests.helpers import ROOT, SCRIPTS, make_tiny_args, read_files, read_real_rows

SHORT_FLAGS = ["--steps", "30", "--max-horizon", "5"]


@pytest.fixture(autouse=True)
def isolate_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    checkpoints.import_script.cache_clear()


def run_diagnose(capsys, *arguments):
    """Return the rows of the printed table, without its separator."""
    capsys.readouterr()
    diagnose.main([*map(str, arguments), *SHORT_FLAGS])
    return [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if "---" not in line]


class LinearModel:
    """Two elites predict a state delta of action +- disagreement, a reward of 0, and the given noise."""

    elite_indices = torch.arange(2)
    outcome_scaler = mbpo.StandardScaler(2)

    def __init__(self, get_disagreement, get_noise):
        self.get_disagreement = get_disagreement
        self.get_noise = get_noise

    def make_inputs(self, obs, action):
        return action

    def __call__(self, action, members):
        delta = action + (2 * members[:, None, None] - 1) * self.get_disagreement(action)
        mean = torch.cat([0 * delta, delta], -1)
        return mean, (2 * self.get_noise(action).log()).expand_as(mean)


def test_uncertainty_matches_gaussian_noise():
    """The true noise grows with the action, as the model's does. Its disagreement falls instead."""
    action = torch.rand(20_000, 1) + 0.01
    noise = action * torch.randn(20_000, 2)
    data = mbpo.Transitions(0 * action, action, noise[:, 0], action + noise[:, 1:], None)
    model = LinearModel(lambda action: 1e-3 * (2 - action), lambda action: action)
    coverage, rankings = model_quality.measure_uncertainty(SimpleNamespace(model=model), data)
    assert coverage == pytest.approx(0.9545, abs=0.005)
    correlations = {name: ranking.compute_correlation() for name, ranking in rankings.items()}
    assert correlations["Predicted noise"] > 0.7
    assert correlations["Disagreement"] == pytest.approx(-correlations["Predicted noise"], abs=1e-3)


def test_trajectory_spread_matches_random_walk():
    """After h steps, a particle's variance is (0.1 h)^2 from its elite, plus 0.2^2 h from the noise."""
    obs = torch.tensor([0.0, 1, *range(10, 20), 0])[:, None]  # episodes of 2, 10 and 1 steps
    data = mbpo.Transitions(obs, torch.ones(13, 1), torch.zeros(13), obs + 1, torch.zeros(13, dtype=torch.bool))
    model = LinearModel(lambda action: 0.1, lambda action: 0.2 + 0 * action)
    true_values, particles = model_quality.predict_trajectory(model, data, 4)
    horizons = np.arange(1, 5)
    assert true_values[:, 1].tolist() == [14, 15, 16, 17]
    assert particles[..., 1].mean(1) == pytest.approx(true_values[:, 1], abs=0.06)
    assert particles[..., 1].var(1) == pytest.approx(0.01 * horizons**2 + 0.04 * horizons, rel=0.2)


@pytest.mark.parametrize(("max_error", "expected"), [(0.01, "none"), (0.3, "2"), (0.9, "at least 4")])
def test_longest_horizon_ends_at_first_excess(max_error, expected):
    diagnosis = model_quality.Diagnosis(1, {1: 0.02, 2: 0.12, 3: 0.35, 4: 0.2}, 1.0, {}, None)
    assert diagnose.describe_diagnosis(diagnosis, max_error)[f"Longest H under {max_error:.0%}"] == expected


def test_trained_model_is_accurate_and_legends_cover_no_axes(point_run_dir):
    diagnosis = model_quality.diagnose_run(mbpo, point_run_dir, None, 200, 30)
    assert len(diagnosis.open_loop_errors) == 20  # the episodes' length
    assert diagnosis.open_loop_errors[5] < 0.3
    figure = draw_diagnoses({"run": diagnosis}, 0.3, ())
    figure.draw_without_rendering()
    assert [axes.get_title() for axes in figure.axes[:2]] == ["Reward", "obs[0]"]
    legends = [*figure.subfigs[1].legends, *filter(None, (axes.get_legend() for axes in figure.axes))]
    assert len(legends) == 3
    assert not any(legend.get_window_extent().overlaps(axes.bbox) for legend in legends for axes in figure.axes)


def test_episodes_are_new(point_run_dir):
    data = model_quality.collect_episodes(mbpo, *checkpoints.open_run(mbpo, point_run_dir, None), 100)
    start_positions = set(data.obs[::20, 0].tolist())
    assert len(start_positions - set(read_real_rows(mbpo, point_run_dir).obs[:, 0].tolist())) == 5


@pytest.mark.slow(except_for=["p2p_mpc", "cem_planner", "maze_uncertainty"])
def test_run_of_every_script_is_measured_and_unchanged(any_script, capsys):
    any_script.train(make_tiny_args(any_script, run_dir="run", total_timesteps=41))
    original_files = read_files("run")
    table = dict(run_diagnose(capsys, "run"))
    assert table["Training steps"] == "41"
    assert ("Error predictor, rank correlation" in table) == hasattr(any_script, "ErrorPredictor")
    assert "nan" not in str(table)
    assert imread("model.png").std() > 0
    assert read_files("run") == original_files


def test_every_script_is_listed():
    assert sorted(checkpoints.INSTALLED_SCRIPTS) == sorted(f"{name}.py" for name in SCRIPTS)


def test_sweep_skips_runs_without_model(capsys):
    for run_dir, settings in ("a|$b", {}), ("one_elite", dict(num_elites=1)), ("sac", dict(real_ratio=1.0)):
        mbpo.train(make_tiny_args(mbpo, run_dir=f"sweep/{run_dir}", total_timesteps=41, **settings))
    header, *rows = run_diagnose(capsys, "sweep")
    assert [row[0] for row in rows] == [r"sweep/a\|$b", "sweep/one_elite"]
    assert header[-1] == "Disagreement, rank correlation"
    assert rows[1][-1] == ""
    with pytest.raises(SystemExit, match="sweep/sac has no fitted model"):
        diagnose.main(["sweep/sac"])


def test_own_script_runs_only_if_named(import_script_copy, capsys):
    script = import_script_copy("Fraction = Annotated", 'open("imported", "w").close()\nFraction = Annotated')
    script.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=41))
    os.remove("imported")
    with pytest.raises(SystemExit, match=r"written by 'mine.py'.* --script"):
        diagnose.main(["run"])
    assert not Path("imported").exists()
    assert dict(run_diagnose(capsys, "run", "--script", "run/script.py"))["Training steps"] == "41"
    assert Path("imported").exists()


def test_edited_script_with_installed_name_is_reported_and_baseline_keeps_its_own(point_run_dir, capsys):
    Path("mine.py").write_text((ROOT / "mbpo.py").read_text() + "IS_EDITED = True\n")
    assert checkpoints.load_script(point_run_dir, "mine.py") is mbpo
    run_dir = Path(shutil.copytree(point_run_dir, "run"))
    shutil.copy("mine.py", "run/script.py")
    assert checkpoints.load_script(run_dir, "mine.py").IS_EDITED
    assert not capsys.readouterr().err
    assert checkpoints.load_script(run_dir) is mbpo
    assert "an older or edited one wrote run" in capsys.readouterr().err


def test_own_environment_is_imported_only_if_named(capsys):
    mbpo.train(make_tiny_args(mbpo, "Point-v0", run_dir="run", total_timesteps=41))
    checkpoint = torch.load("run/checkpoint.pt")
    checkpoint["args"] = checkpoint["args"].replace("Point-v0", "diagnosed_envs:Point-v0")
    torch.save(checkpoint, "run/checkpoint.pt")
    Path("diagnosed_envs.py").write_text('open("imported", "w").close()')
    with pytest.raises(SystemExit, match="add --env-id diagnosed_envs:Point-v0"):
        diagnose.main(["run"])
    assert not Path("imported").exists()
    run_diagnose(capsys, "run", "--env-id", "diagnosed_envs:Point-v0")
    assert Path("imported").exists()


@pytest.mark.parametrize("format_number", [1, 2])
def test_stored_run_is_measured(format_number, capsys):
    Path("run").mkdir()
    shutil.copy(ROOT / f"tests/format{format_number}/p2p_mpc.pt", "run/checkpoint.pt")
    assert dict(run_diagnose(capsys, "run"))["Training steps"] == "50"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent", "absent is not a directory"),
        ("empty", "found no checkpoint.pt in: empty"),
        ("damaged", "cannot load damaged/checkpoint.pt"),
        ("run --output model", "needs one of the extensions"),
        ("run --steps 3", "--steps is 3, but must be from 10"),
        ("run --max-horizon 0", "--max-horizon is 0"),
        ("run --max-relative-error 30", "must be a fraction"),
        ("run --steps 20 --dims 1", "--dims must be from 0 to 0"),
        ("run --env-id Hopper-v4", "but run has Point-v0"),
        ("run --script absent.py", "absent.py does not exist"),
        ("run --script damaged/checkpoint.pt", "is not a Python file"),
    ],
)
def test_invalid_input_is_reported(point_run_dir, arguments, message):
    shutil.copytree(point_run_dir, "run", ignore=shutil.ignore_patterns("script.py"))
    for name in "empty", "damaged":
        os.mkdir(name)
    Path("damaged/checkpoint.pt").write_text("text")
    with pytest.raises(SystemExit, match=rf"^error: .*{message}.*\Z"):
        diagnose.main(arguments.split())
    assert not Path("model.png").exists()
