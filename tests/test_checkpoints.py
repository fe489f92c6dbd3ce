import json
import os
import resource
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.summary.writer import event_file_writer

import mbpo
import p2p_mpc
import p2p_rl
from tests.fault_envs import PointEnv
from tests.helpers import (
    ROOT,
    make_tiny_args,
    make_tiny_flags,
    read_files,
    read_progress,
    read_real_rows,
    read_rows,
    train_until_interrupted,
)
from tests.reactor import Reactor


def read_run_state(script, run_dir):
    """Return the tensors and the other records of a run, without its timings."""
    _, state = script.read_checkpoint(run_dir)
    state["rng"] = state.pop("run")["rng"]
    for name in "real_buffer", "episode_starts", "rollouts", "start_states":  # capacities depend on total_timesteps
        if buffer := state.get(name):
            buffer = buffer.get("buffer", buffer)
            buffer["segments"] = [torch.cat(columns) for columns in zip(*buffer["segments"], strict=True)]
    events = EventAccumulator(run_dir).Reload()  # unlike read_scalars, this shows a step that was logged twice
    tags = [tag for tag in events.Tags()["scalars"] if not tag.endswith(("SPS", "seconds"))]
    records = dict(
        collector=state.pop("collector"),
        scalars={tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags},
        progress=[(row["step"], row["eval_return"]) for row in read_progress(run_dir)],
        tables=[path.read_text() for path in Path(run_dir).glob("rollouts.csv")],
    )
    return state, records


def assert_same_run(script, run_dir, expected_run_dir):
    tensors, records = read_run_state(script, run_dir)
    expected_tensors, expected_records = read_run_state(script, expected_run_dir)
    assert records == expected_records
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)


def test_resume_mid_episode_is_exact(any_script):
    settings = dict(rollout_retain_steps=20) if hasattr(any_script.Args, "real_ratio") else dict(plan_horizon=None)
    any_script.train(make_tiny_args(any_script, run_dir="uninterrupted", **settings))
    args = make_tiny_args(any_script, run_dir="resumed", resume=True, **settings)
    assert train_until_interrupted(any_script, args, 17) == 143  # in the warm-up
    assert train_until_interrupted(any_script, args, 50, signal.SIGINT) == 130
    assert any_script.read_checkpoint("resumed")[1]["collector"]["actions"]
    assert train_until_interrupted(any_script, args, 67) == 143
    any_script.train(args)
    assert_same_run(any_script, "resumed", "uninterrupted")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("any_script", ["mbpo", "maze_uncertainty"], indirect=True)  # the maze has a second CSV file
@pytest.mark.slow(except_for=["maze_uncertainty"])
def test_logs_after_checkpoint_are_discarded(any_script):
    any_script.train(make_tiny_args(any_script, run_dir="uninterrupted", eval_frequency=50))
    args = make_tiny_args(any_script, run_dir="killed", resume=True, eval_frequency=50)
    train_until_interrupted(any_script, args, 45)
    train_until_interrupted(any_script, args, 70, signal.SIGKILL)
    assert [row["step"] for row in read_progress("killed")] == [50]
    any_script.train(args)
    assert_same_run(any_script, "killed", "uninterrupted")


@pytest.mark.parametrize("kwargs", [dict(env=Reactor), dict(terminal_step=7)], ids=["global rng", "classifier"])
@pytest.mark.usefixtures("shorten_classifier_fit")
def test_finished_run_can_be_extended(register_stub_env, kwargs, monkeypatch):
    # TensorBoard numbers the files of a process, and sorts 100 before 99.
    monkeypatch.setattr(event_file_writer, "_global_uid", event_file_writer.AtomicCounter(97))
    settings = dict(env_id=register_stub_env(**kwargs), buffer_size=50, model_train_frequency=30)
    mbpo.train(make_tiny_args(mbpo, run_dir="uninterrupted", **settings))
    for step_count in 43, 43, 85:
        mbpo.train(make_tiny_args(mbpo, run_dir="extended", resume=True, total_timesteps=step_count, **settings))
    assert_same_run(mbpo, "extended", "uninterrupted")


def test_resume_during_dualdice_warmup():
    args = make_tiny_args(p2p_rl, run_dir="resumed", resume=True, dice_warmup_updates=250)
    train_until_interrupted(p2p_rl, args, 61)
    assert p2p_rl.read_checkpoint("resumed")[1]["dice"]["update_count"] == 200
    p2p_rl.train(args)
    p2p_rl.train(make_tiny_args(p2p_rl, run_dir="uninterrupted", dice_warmup_updates=250))
    assert_same_run(p2p_rl, "resumed", "uninterrupted")


@pytest.mark.slow
def test_killed_process_resumes_exactly():
    """While the process exists, it also locks the run directory."""
    flags = make_tiny_flags(mbpo, env_id="Hopper-v4", total_timesteps=150, checkpoint_seconds=1e-9, run_dir="run")
    argv = [sys.executable, ROOT / "mbpo.py", "--resume", *flags]
    for signal_number, row_count, expected_code in (signal.SIGKILL, 1, -9), (signal.SIGTERM, 2, 143):
        with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
            while not (Path("run/progress.csv").exists() and len(read_progress("run")) >= row_count):
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(signal.SIGSTOP)
            try:
                with pytest.raises(mbpo.RunError, match="another process is using the run"):
                    mbpo.train(make_tiny_args(mbpo, run_dir="run", resume=True))
            finally:
                process.send_signal(signal_number)
                process.send_signal(signal.SIGCONT)
            assert "Traceback" not in process.communicate()[1]
        assert process.returncode == expected_code
        assert Path("run/checkpoint.pt").exists()
    for run_dir in "run", "uninterrupted":
        mbpo.train(make_tiny_args(mbpo, run_dir=run_dir, resume=True, total_timesteps=150))
    assert_same_run(mbpo, "run", "uninterrupted")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("file_size_limit", "message"),
    [(50_000, "at step 150: cannot save; the disk may be full"), (2000, "too large|disk may be full")],
)
def test_full_disk_preserves_checkpoint(file_size_limit, message):
    """TensorBoard's event file reaches the lower limit before the checkpoint is saved."""
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=43))
    original_checkpoint = Path("run/checkpoint.pt").read_bytes()
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, original_limits[1]))
    try:
        with pytest.raises(mbpo.RunError, match=message):
            mbpo.train(make_tiny_args(mbpo, run_dir="run", resume=True, total_timesteps=150))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert [path.read_bytes() for path in Path("run").glob("checkpoint*")] == [original_checkpoint]


def flip_weight_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["state"]["agent"]["actor.weights.1"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


class PicklePayload:
    def __reduce__(self):
        return os.mkdir, ("run/executed",)


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (flip_weight_bit, "cannot load .* checksum mismatch"),
        (lambda path: os.truncate(path, 5000), "cannot load .* not a zip file"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "cannot load run/checkpoint.pt"),
        (lambda path: torch.save(torch.load(path) | {"extra": PicklePayload()}, path), "cannot load .* Weights only"),
        (lambda path: torch.save(torch.load(path) | {"format": 99}, path), "format 99 requires a newer script"),
        (Path.unlink, "contains a run"),
    ],
    ids=["flipped bit", "truncated", "foreign file", "pickle payload", "newer format", "missing"],
)
def test_invalid_checkpoint_is_rejected(corrupt_file, message):
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5))
    corrupt_file(Path("run/checkpoint.pt"))
    original_contents = read_files("run"), os.listdir("run")
    with pytest.raises(mbpo.RunError, match=message):
        mbpo.train(make_tiny_args(mbpo, run_dir="run", resume=True))
    assert (read_files("run"), os.listdir("run")) == original_contents


def test_other_script_cannot_resume(any_script):
    any_script.train(make_tiny_args(any_script, run_dir="run", total_timesteps=5))
    original_files = read_files("run")
    other_script = p2p_mpc if any_script is mbpo else mbpo
    with pytest.raises(other_script.RunError, match=f"written by (another script|{any_script.__name__}.py)"):
        other_script.train(make_tiny_args(other_script, run_dir="run", resume=True))
    assert read_files("run") == original_files


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(gamma=0.9), "--gamma is 0.9, but the run has 0.99"),
        (dict(model_weight_decay=(0.1, 0.1)), "--model-weight-decay is"),
        (dict(total_timesteps=4), "--total-timesteps must be at least 5"),
    ],
)
def test_changed_flags_cannot_resume(changes, message):
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5))
    original_files = read_files("run")
    with pytest.raises(mbpo.RunError, match=message):
        mbpo.train(make_tiny_args(mbpo, run_dir="run", resume=True, **changes))
    assert read_files("run") == original_files


def test_evaluation_flags_can_change_on_resume():
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5))
    mbpo.train(make_tiny_args(mbpo, run_dir="run", resume=True, total_timesteps=12, eval_frequency=4, eval_episodes=2))
    assert [row["step"] for row in read_progress("run")] == [5, 8, 12]


def test_locked_run_cannot_resume(run_cli):
    mbpo.train(make_tiny_args(mbpo, "Pendulum-v1", run_dir="run", total_timesteps=5))
    original_files = read_files("run")
    with FileLock("run/run.lock"), pytest.raises(SystemExit, match=r"^error: another process .*run\.lock"):
        run_cli(mbpo, *make_tiny_flags(mbpo, run_dir="run", resume=True))
    assert read_files("run") == original_files


class WideActionEnv(PointEnv):
    action_space = gym.spaces.Box(-10, 10, (1,), np.float32)


class WideObservationEnv(PointEnv):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def get_observation(self):
        return np.array([self.position, 0])


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (WideActionEnv, r"spaces .* actions from \[-10.0\] to \[10.0\]"),
        (WideObservationEnv, "spaces .* 2 observations"),
    ],
)
def test_changed_space_is_reported(register_stub_env, env, message):
    args = make_tiny_args(mbpo, register_stub_env(env=PointEnv), run_dir="run", resume=True, total_timesteps=5)
    mbpo.train(args)
    del gym.registry[args.env_id]
    register_stub_env(env=env)
    with pytest.raises(mbpo.RunError, match=message):
        mbpo.train(args)
    with pytest.raises(mbpo.RunError, match=message):
        mbpo.Trained("run", env())


@pytest.mark.slow(except_for=["mbpo"])
def test_env_error_saves_completed_steps(script, run_cli):
    settings = dict(env_id="Disconnecting-v0", run_dir="run", resume=True, learning_starts=245, total_timesteps=255)
    flags = make_tiny_flags(script, eval_frequency=1000, **settings)
    with pytest.raises(RuntimeError, match="the simulator disconnected") as error_info:
        run_cli(script, *flags)
    assert error_info.traceback[-1].path.name == "fault_envs.py"
    _, state = script.read_checkpoint("run")
    assert state["run"]["completed_steps"] == len(read_rows(state["real_buffer"]).obs) == 249
    run_cli(script, *flags)
    assert script.read_checkpoint("run")[1]["run"]["completed_steps"] == 255


def test_resume_needs_only_run_directory(run_cli):
    settings = dict(env_id="Hopper-v4", exp_name="my_idea", paper=True, run_dir="run", total_timesteps=9)
    train_until_interrupted(mbpo, make_tiny_args(mbpo, **settings), 5)
    run_cli(mbpo, "--run-dir", "run", "--resume")
    flags = json.loads(Path("run/args.json").read_text())
    assert {name: flags[name] for name in settings} == settings
    assert [row["step"] for row in read_progress("run")] == [9]


def test_paper_run_resumes_in_float32(run_cli, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict(amx_bf16=True))
    for run_dir, flags, expected in ("paper", ["--paper"], "float32"), ("default", [], "bfloat16"):
        run_cli(mbpo, "--run-dir", run_dir, "--total-timesteps", 2, "--eval-episodes", 1, "--no-cuda", *flags)
        run_cli(mbpo, "--run-dir", run_dir, "--resume", "--no-cuda")
        assert json.loads(Path(run_dir, "args.json").read_text())["precision"] == expected


def test_env_error_in_evaluation_saves_consistent_state(monkeypatch):
    """The resumed run must store no row twice."""
    args = make_tiny_args(mbpo, "Point-v0", run_dir="run", resume=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(mbpo, "evaluate_policy", lambda *_: 1 / 0)
        mbpo.train(args)
    assert mbpo.read_checkpoint("run")[1]["run"]["completed_steps"] == 43
    mbpo.train(args)
    mbpo.train(replace(args, run_dir="uninterrupted"))
    torch.testing.assert_close(read_real_rows(mbpo, "run"), read_real_rows(mbpo, "uninterrupted"))
