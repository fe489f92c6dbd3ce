"""The benchmarks that summarise the returns of finished runs."""

import csv
from pathlib import Path

import pytest

import mbpo
from benchmarks import discounted_return, final_returns, learning_speed
from tests.helpers import make_tiny_args, write_curve


def test_discounted_return_matches_geometric_series(capsys):
    """InvertedPendulum-v4 gives a reward of 1 at every step."""
    mbpo.train(make_tiny_args(mbpo, "InvertedPendulum-v4", run_dir="run", total_timesteps=5, gamma=0.9))
    capsys.readouterr()
    discounted_return.main((Path("run"),), episodes=1)
    (row,) = csv.DictReader(capsys.readouterr().out.splitlines())
    assert row["return"] == row["length"]
    assert float(row["discounted_return"]) == pytest.approx((1 - 0.9 ** float(row["length"])) / 0.1, abs=0.05)


def read_table(capsys):
    return [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]


def test_final_return_is_mean_over_window(capsys):
    write_curve("Ant-v4/mbpo/seed10.csv", [9, 9, 9, 100, 300, 9], eval_frequency=10_000, seconds_per_row=60)
    write_curve("Ant-v4/mbpo/seed2.csv", [9, 9, 9, 1000, 2000], eval_frequency=10_000, seconds_per_row=120)
    write_curve("Ant-v4/mbpo/seed3.csv", [9, 9, 9, 9], eval_frequency=10_000)
    write_curve("Ant-v4/dhmbpo/seed1.csv", [9, 70], eval_frequency=25_000)
    write_curve("Custom-v0/mbpo/seed1.csv", [-5], eval_frequency=50_000)
    final_returns.main((Path(),), last_step=50_000, window_steps=20_000)
    assert read_table(capsys) == [
        ["Ant-v4", "dhmbpo", "70", "70", "4,690", "120"],
        ["Ant-v4", "mbpo", "1,500; 200", "850", "782", "10; 5"],
        ["Custom-v0", "mbpo", "-5", "-5", "", "60"],
    ]


def test_learning_speed_pools_relative_differences(capsys):
    for task, baseline_mean, method_mean, spread in ("Hopper-v4", 1000, 1500, 100), ("Pendulum-v1", -100, -110, 10):
        for seed in 1, 2, 3:
            for name, mean in ("mbpo", baseline_mean), ("p2p_mpc", method_mean):
                write_curve(f"{task}/{name}/seed{seed}.csv", [0, 2 * (mean + (seed - 2) * spread), 10**6])
    write_curve("Hopper-v4/mbpo/seed4.csv", [10**6])
    learning_speed.main((Path(),), last_step=2000)
    # A task's standard error is 10% * sqrt(2 / 3), with 4 degrees of freedom: t is 2.776 at 0.975, and 0.941 at 0.8.
    # The pooled one is 10% * sqrt(1 / 3), with 8: t is 2.306 and 0.889.
    assert read_table(capsys) == [
        ["Hopper-v4", "1,500 ± 248 (3 seeds)", "1,000 ± 248 (3 seeds)", "+50 ± 23", "30"],
        ["Pendulum-v1", "-110 ± 25 (3 seeds)", "-100 ± 25 (3 seeds)", "-10 ± 23", "30"],
        ["Pooled", "", "", "+20 ± 13", "18"],
    ]


@pytest.mark.parametrize(
    ("last_step", "message"),
    [(1000, r"Ant-v4 needs p2p_mpc and mbpo at --last-step, but has \['mbpo'\]"), (500, "evaluated at step 500")],
)
def test_learning_speed_reports_missing_runs(last_step, message):
    write_curve("Ant-v4/mbpo/seed1.csv", [1])
    with pytest.raises(SystemExit, match=message):
        learning_speed.main((Path(),), last_step=last_step)
