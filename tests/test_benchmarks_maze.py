"""The maze benchmarks: Table 1, and the comparison of rollouts."""

import csv
import shutil
from pathlib import Path

import pytest
from matplotlib.image import imread

import maze_uncertainty
from benchmarks.common import RESULTS_DIRECTORY
from benchmarks.maze import rollouts, runs, table
from tests.helpers import make_tiny_args, read_eval_returns, read_files


@pytest.fixture
def started_jobs(monkeypatch):
    """Replace the runs with stubs whose return is a linear function of their flags, and return the list of jobs."""
    started = []

    def run_stub_jobs(jobs, jobs_per_device):
        for job in jobs:
            flags = dict(zip(job.flags[::2], job.flags[1::2], strict=True))
            eval_return = 1000 * int(flags["--seed"]) - 100 * float(flags["--discard-fraction"])
            eval_return += 7 * (flags["--method"] == "p2p_mpc")
            job.run_directory.mkdir(parents=True)
            (job.run_directory / "progress.csv").write_text(f"step,eval_return\n1,0\n2,{eval_return}\n")
        started.extend(jobs)
        return []

    monkeypatch.setattr(runs, "run_jobs", run_stub_jobs)
    return started


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_default_table_uses_committed_rows(started_jobs, capsys):
    table.main()
    assert capsys.readouterr().out.count(" ± ") == 15
    assert not started_jobs
    assert not read_files(".")


def test_additional_seed_leaves_committed_results_unchanged(started_jobs):
    committed_files = read_files(RESULTS_DIRECTORY)
    committed_rows = read_rows(RESULTS_DIRECTORY / "maze/table1.csv")
    table.main(output_directory=Path("output"), seeds=6)
    assert read_files(RESULTS_DIRECTORY) == committed_files
    assert [job.run_directory.name for job in started_jobs] == ["seed6"] * 8
    assert [path.name for path in Path().iterdir()] == ["output"]
    rows = read_rows("output/table1.csv")
    assert rows[:-8] == committed_rows
    assert {row["seed"] for row in rows[-8:]} == {"6"}


@pytest.mark.parametrize("benchmark", [table, rollouts])
def test_output_directory_inside_results_is_rejected(benchmark, monkeypatch):
    monkeypatch.setattr(runs, "RESULTS_DIRECTORY", Path("results").resolve())
    with pytest.raises(SystemExit, match="--output-directory must be outside"):
        benchmark.main(output_directory=Path("runs/../results/maze"))


def test_table_differences_are_paired_by_seed(started_jobs, capsys):
    table.main(input_table=None, seeds=2)
    output = capsys.readouterr().out
    assert len({job.command for job in started_jobs}) == 16
    assert "| P2P-MPC minus MBPO | +7 ± 0 | +7 ± 0 | +7 ± 0 | +7 ± 0 |" in output
    assert "| -25 ± 0 | -50 ± 0 | -75 ± 0 |" in output


def test_failed_run_exits_without_table(monkeypatch):
    monkeypatch.setattr(runs, "run_jobs", lambda jobs, jobs_per_device: jobs[:1])
    with pytest.raises(SystemExit, match="1 runs failed"):
        table.main(seeds=6)
    assert not read_files(".")


def test_missing_input_table_is_reported():
    with pytest.raises(SystemExit, match=r"--input-table missing\.csv"):
        table.main(Path("missing.csv"))


def test_offline_benchmark_reports_each_quantity(monkeypatch):
    settings = dict(offline=True, total_timesteps=41, rollout_schedule=(0, 1, 2, 2), scenario="on-the-way")
    maze_uncertainty.train(make_tiny_args(maze_uncertainty, run_dir="output/default/mbpo/seed1", **settings))
    shutil.copytree("output/default/mbpo", "output/default/p2p_mpc")
    monkeypatch.setattr(runs, "run_jobs", lambda jobs, jobs_per_device: [])
    monkeypatch.setattr(rollouts, "MODELS", {"default": "--scale-targets"})
    rollouts.main(Path("output"), seeds=1)
    values = {(row["quantity"], row["subject"]): float(row["value"]) for row in read_rows("output/offline.csv")}
    assert len(values) == 2 + 3 + 2 * 6
    assert values["eval_return", "MBPO"] == pytest.approx(read_eval_returns("output/default/mbpo/seed1")[-1], rel=1e-3)
    assert values["true_error", "The mean of all elites"] < values["true_error", "MBPO"]
    assert imread("output/maze_errors.png").std() > 0


def test_offline_changes_are_paired_by_seed():
    measurements = {("default", "true_error", "MBPO"): [1.0, 10.0], ("default", "true_error", "P2P-MPC"): [0.8, 8.0]}
    assert rollouts.format_summary(measurements).endswith("| -20.0 ± 0.0 |")
