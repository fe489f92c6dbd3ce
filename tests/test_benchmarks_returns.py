"""The benchmark of a saved agent's discounted return."""

import csv
from pathlib import Path

import pytest

import mbpo
from benchmarks import discounted_return
from tests.helpers import make_tiny_args


def test_discounted_return_matches_geometric_series(capsys):
    """InvertedPendulum-v4 gives a reward of 1 at every step."""
    mbpo.train(make_tiny_args(mbpo, "InvertedPendulum-v4", run_dir="run", total_timesteps=5, gamma=0.9))
    capsys.readouterr()
    discounted_return.main((Path("run"),), episodes=1)
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert row["return"] == row["length"]
    assert float(row["discounted_return"]) == pytest.approx((1 - 0.9 ** float(row["length"])) / 0.1, abs=0.05)
