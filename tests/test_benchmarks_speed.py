"""The speed benchmarks, without their baselines, which need another environment."""

import csv
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

import cem_planner
import dhmbpo
import mbpo
import p2p_mpc
import p2p_rl
from benchmarks.common import collect_random_transitions
from benchmarks.speed import late_run, parts, projection, scaling, time_to_return, variant_cost, whole_run
from benchmarks.speed.config import VALIDATION_INTERVAL, fix_update_count
from benchmarks.speed.probe import Phase, Probe, train_script
from tests.helpers import get_tiny_settings, make_tiny_args


@pytest.fixture
def tiny_presets(monkeypatch):
    for script in mbpo, p2p_mpc, p2p_rl, cem_planner:
        monkeypatch.setitem(script.PRESETS, "Hopper", get_tiny_settings(script))


def read_csv_output(capsys):
    lines = capsys.readouterr().out.splitlines()
    return list(csv.DictReader(line for line in lines if not line.startswith("#")))


def train_with_probe(script, args):
    """Return the phases that the run reported, and its work."""
    phases = []
    connection = SimpleNamespace(send=lambda message: phases.append(message[0]), recv=lambda: None)
    probe = Probe(connection, args.updates_per_step)
    train_script(script, args, probe)
    return phases, probe.work


@pytest.mark.parametrize("script", [mbpo, p2p_mpc, dhmbpo])
def test_probe_reports_phases_and_work(script):
    args = make_tiny_args(script, "Pendulum-v1", total_timesteps=61, max_episode_steps=7, rollout_schedule=(0, 1, 1, 1))
    phases, work = train_with_probe(script, fix_update_count(args, 3))
    assert phases == [Phase.STARTUP, Phase.FIRST_ROUND, Phase.FIRST_UPDATES, Phase.STEPS, Phase.LATER_ROUND]
    assert work["ensemble_updates"] == 2 * 3
    assert work["sac_updates"] == 21 * args.updates_per_step
    assert work["rollout_rows"] == 2 * args.rollout_batch_size
    assert work["evaluation_steps"] == 2 * 7


@pytest.mark.parametrize("update_count", [VALIDATION_INTERVAL, VALIDATION_INTERVAL + 1])
def test_validation_count_matches_script(update_count):
    args = fix_update_count(make_tiny_args(mbpo, total_timesteps=41), update_count)
    _, holdout = mbpo.split_holdout(collect_random_transitions(args), args)
    _, work = train_with_probe(mbpo, args)
    assert work["validation_rows"] == projection.count_validations(update_count) * len(holdout.obs)


def test_whole_run_reports_first_update_and_unequal_work(capsys):
    runs = [whole_run.TimedRun(name, "Hopper-v4", {}, Path(), False) for name in ("mbrl-lib", "mbpo")]
    runs[0].seconds.update({phase: [6.0] for phase in Phase})
    runs[1].seconds.update({phase: [2.0] for phase in Phase} | {Phase.STARTUP: [5.0]})
    runs[0].work = Counter(sac_updates=3, evaluation_steps=1)
    runs[1].work = Counter(sac_updates=2, evaluation_steps=5)
    whole_run.print_table(runs)
    lines = capsys.readouterr().out.splitlines()
    assert "mbpo,time to first SAC update,9.0,2.00,,," in lines
    assert "mbpo,whole run,15.0,2.40,,," in lines
    assert "# warning: unequal work, as mbrl-lib has more sac_updates than mbpo" in lines


def test_variant_cost_omits_first_round(capsys):
    runs = [whole_run.TimedRun(name, "Hopper-v4", {}, Path(), False) for name in ("mbpo", "p2p_rl")]
    runs[0].seconds.update({Phase.STEPS: [9, 1, 3, 4], Phase.LATER_ROUND: [9, 1, 1, 1]})
    runs[1].seconds.update({Phase.STEPS: [0, 9, 1, 3, 4], Phase.LATER_ROUND: [99, 2, 2, 6]})
    variant_cost.print_table(runs, steps_per_round=100)
    assert capsys.readouterr().out.splitlines()[1:] == ["mbpo,40.0,1.00,1.00,1.00", "p2p_rl,50.0,1.50,1.25,2.00"]


def test_projection_matches_worked_example():
    args = mbpo.Args(
        learning_starts=10_000,
        total_timesteps=30_000,
        model_train_frequency=10_000,
        model_batch_size=1000,
        model_max_updates=100,
        rollout_schedule=(10_000, 30_000, 1, 3),
    )
    costs = projection.RoundCosts(fit_setup=1, update=2, validation_row=0.01, holdout_size=1000, rollout_step=5)
    costs_by_size = {10_000: costs, 30_000: costs._replace(fit_setup=3)}
    step_costs = projection.StepCosts(step=0.1, evaluation=10, checkpoint=30)
    common_seconds = 20_000 * 0.1 + 20 * 10 + (1 + 2 + 3) + 5 * (1 + 2 + 3)
    fit_seconds = 3 * (100 * 2 + 4 * 1000 * 0.01)
    hours = projection.project_hours(costs_by_size, step_costs, args)
    assert 3600 * hours == pytest.approx(1.1 * (common_seconds + fit_seconds))


def test_late_run_measures_each_size_and_full_buffers(monkeypatch, capsys):
    monkeypatch.setattr(late_run, "BUFFER_SIZES", (60, 1000))
    args = make_tiny_args(mbpo, max_episode_steps=9, model_max_updates=100)
    late_run.print_report(args, timed_updates=20, round_count=1)
    values = {(int(row["buffer_size"]), row["quantity"]): float(row["value"]) for row in read_csv_output(capsys)}
    assert [size for size, quantity in values if quantity == "round_seconds"] == [60, 85]
    assert values[85, "model_rows"] == 2 * 3 * args.rollout_batch_size
    assert values[85, "hours"] > 0


def test_parts_times_every_workload(tiny_presets, monkeypatch, capsys):
    monkeypatch.setattr(parts, "PLAN_SIZES", {"Tiny CEM plan": {}})
    monkeypatch.setattr(parts, "make_reference_workload", partial(parts.make_reference_workload, size=32))
    monkeypatch.setattr(parts, "count_matmul_flops", lambda workload: 1.0)  # counting is slower than the workloads
    parts.main("Hopper-v4", precision="float32", rounds=1, baselines=False)
    milliseconds = {row["workload"]: float(row["median_ms"]) for row in read_csv_output(capsys)}
    assert len(milliseconds) == 12
    assert milliseconds["SAC update"] > 0


def test_flop_count_is_per_unit():
    workload = parts.make_reference_workload(make_tiny_args(mbpo), size=8)
    assert parts.count_matmul_flops(workload) == 2 * 8**3


@pytest.mark.parametrize("quantity", ["rollouts", "candidates", "population"])
def test_scaling_multiplies_flops(quantity, tiny_presets):
    flops = []
    for factor in 1, 2:
        args = mbpo.preset("Hopper-v4")
        workload = scaling.QUANTITIES[quantity](args, collect_random_transitions(args), factor)
        flops.append(parts.count_matmul_flops(workload))
    assert flops[1] / flops[0] == pytest.approx(2, rel=0.2)


@pytest.mark.parametrize(("target_return", "sleep_seconds", "timeout"), [(50, 600, 600), (100, 0, 600), (100, 600, 1)])
def test_time_to_return_stops_at_target_exit_or_timeout(target_return, sleep_seconds, timeout):
    rows = "step,eval_return\n10,49\n20,50\n30,7\n40"
    code = f"import pathlib, time; pathlib.Path('progress.csv').write_text({rows!r}); time.sleep({sleep_seconds})"
    seconds = time_to_return.time_command([sys.executable, "-c", code], Path("progress.csv"), target_return, timeout)
    assert seconds < 600
    assert time_to_return.read_best_evaluation(Path("progress.csv")) == (50, 20)
