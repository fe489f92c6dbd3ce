import errno
import fcntl
import json
import os
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mbpo
from tests.helpers import (
    ROOT,
    make_tiny_args,
    make_tiny_flags,
    read_files,
    read_progress,
)


def test_existing_run_is_not_overwritten(run_cli):
    run_cli(mbpo, "--total-timesteps", 5, "--run-dir", "run")
    original_files = read_files("run")
    with pytest.raises(SystemExit, match="contains a run"):
        run_cli(mbpo, "--total-timesteps", 9, "--run-dir", "run")
    assert read_files("run") == original_files


def test_exp_name_is_sanitized(run_cli):
    run_cli(mbpo, "--total-timesteps", 5, "--exp-name", "/../../x")
    assert os.listdir() == ["runs"]
    assert len(list(Path("runs").glob("*/args.json"))) == 1


def test_each_script_version_is_copied_once(run_cli, import_script_copy, capsys):
    edited_script = import_script_copy("clamp(-20, 2)", "clamp(-5, 2)")
    for script, step_count, is_changed in (mbpo, 3, 0), (mbpo, 5, 0), (edited_script, 7, 1), (edited_script, 9, 0):
        run_cli(script, *make_tiny_flags(mbpo, run_dir="run", resume=True, total_timesteps=step_count))
        assert capsys.readouterr().err.count("The script has changed") == is_changed
    copies = {path.name: path.read_bytes() for path in Path("run").glob("*.py")}
    assert copies == {"script.py": (ROOT / "mbpo.py").read_bytes(), "script-step5.py": Path("mine.py").read_bytes()}


@pytest.mark.parametrize(
    ("settings", "preset", "termination"),
    [
        ({}, "Hopper", "function"),
        (dict(learn_termination=True), "Hopper", "classifier"),
        (dict(env_id="gymnasium.envs:Hopper-v4"), "Hopper", "function"),
        (dict(env_id="Pendulum-v1"), "none", "function"),
    ],
)
def test_runtime_is_printed_and_saved(capsys, settings, preset, termination):
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5, **settings))
    expected = dict(device="cpu", precision="float32", preset=preset, evaluation="independent", termination=termination)
    assert json.loads(Path("run/args.json").read_text())["runtime"] == expected
    first_line = capsys.readouterr().out.splitlines()[0]
    assert dict(item.split(": ") for item in first_line.split(", ")) == expected | {"run directory": "run"}


def test_hyperparameters_are_logged():
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5, gamma=0.75))
    [event] = EventAccumulator("run").Reload().Tensors("hyperparameters/text_summary")
    flags = json.loads(event.tensor_proto.string_val[0].strip(b"`"))
    assert (flags["env_id"], flags["gamma"]) == ("Hopper-v4", 0.75)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_stale_lock_of_other_host_is_named(run_cli, monkeypatch):
    def fail_flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", fail_flock)
    flags = make_tiny_flags(mbpo, env_id="Point-v0", run_dir="run", resume=True, total_timesteps=5)
    run_cli(mbpo, *flags)
    Path("run/run.lock").write_text("12345\nother-host\n")  # the marker that a killed process leaves
    with pytest.raises(SystemExit, match=r"^error: .*remove .*run/run\.lock"):
        run_cli(mbpo, *flags)
    Path("run/run.lock").unlink()
    run_cli(mbpo, *flags, "--total-timesteps", 9)
    assert [row["step"] for row in read_progress("run")] == [5, 9]
