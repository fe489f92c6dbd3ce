"""The comparison of cem_planner.py's settings."""

from pathlib import Path

import cem_planner
from benchmarks.planner import settings
from tests.helpers import make_tiny_args, read_eval_returns


def test_default_setting_reproduces_last_evaluation():
    trained = cem_planner.train(make_tiny_args(cem_planner, run_dir="run", total_timesteps=41, max_episode_steps=6))
    rows = list(settings.evaluate_settings(trained, Path("run")))
    horizons = {name: horizon for _, _, name, horizon, _ in rows}
    returns = {name: eval_return for _, _, name, _, eval_return in rows}
    assert returns["default"] == round(read_eval_returns("run")[-1], 1)
    assert horizons["H = 8, no value"] == 8
