"""Evaluation and videos."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import imageio
import numpy as np
import pytest
import torch

import mbpo
from tests.helpers import StubEnv, make_tiny_args, read_eval_returns, read_files, read_scalars, requires_egl


def read_frames(path):
    with imageio.get_reader(path) as video:
        return np.array(list(video.iter_data()))


@pytest.mark.parametrize(("time_limit", "expected"), [(20, 20), (1500, 1500), (None, 1000)])
def test_evaluation_is_mean_return(register_stub_env, tmp_path, time_limit, expected):
    args = make_tiny_args(mbpo, register_stub_env(time_limit), eval_episodes=2)
    metrics = mbpo.evaluate_policy(lambda: lambda obs: np.zeros(1), mbpo.make_env(args), tmp_path, 0)
    assert metrics == {"eval/return": expected}


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_success_is_logged(register_stub_env, key):
    class GoalEnv(StubEnv):
        """Reports a success at the last step of every third episode, and at the first step of all."""

        reset_count = 0

        def reset(self, seed=None, options=None):
            self.reset_count += 1
            return super().reset()

        def step(self, action):
            obs, *result, _ = super().step(action)
            return obs, *result, {key: obs[0] == 1 or (obs[0] == 5 and self.reset_count % 3 == 0)}

    env_id = register_stub_env(5, GoalEnv)
    mbpo.train(make_tiny_args(mbpo, env_id, run_dir="run", total_timesteps=17, eval_episodes=6))
    scalars = read_scalars("run")
    assert scalars["eval/success"] == pytest.approx({17: 1 / 3})
    assert scalars["charts/success"] == {5: 0, 10: 0, 15: 1}


def test_evaluation_schedule_includes_warmup(script, monkeypatch):
    monkeypatch.setattr(script, "evaluate_policy", lambda make_policy, env, run_dir, step: {"eval/return": step})
    script.train(make_tiny_args(script, run_dir="run", learning_starts=40, eval_frequency=10, total_timesteps=41))
    assert read_eval_returns("run") == [10, 20, 30, 40, 41]


@pytest.mark.slow(except_for=["mbpo", "cem_planner"])
def test_evaluate_command_reproduces_last_return(any_script, run_cli, capsys):
    """It also records a video, and changes no other file."""
    env_id = "Pendulum-v1" if any_script.Args.env_id != "Maze-v0" else None
    any_script.train(make_tiny_args(any_script, env_id, run_dir="run", max_episode_steps=9, total_timesteps=45))
    original_files = read_files("run")
    run_cli(any_script, "--evaluate", "run", "--capture-video", "--no-cuda", "--precision", "float32")
    output = capsys.readouterr().out
    assert f"after 45 steps of training: {read_eval_returns('run')[-1]:.2f}" in output
    assert "run/videos/step45-seed1.mp4" in output
    frames = read_frames("run/videos/step45-seed1.mp4")
    assert len(frames) == 9
    assert (frames[0] != frames[-1]).any()
    shutil.rmtree("run/videos")
    assert read_files("run") == original_files


@requires_egl
@pytest.mark.slow
def test_headless_mujoco_video_preserves_returns(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    for run_dir, capture_video in ("video", True), ("no_video", False):
        mbpo.train(make_tiny_args(mbpo, run_dir=run_dir, capture_video=capture_video, max_episode_steps=3))
    assert read_eval_returns("video") == read_eval_returns("no_video")
    assert sorted(os.listdir("video/videos")) == ["step43-seed1.mp4", "step85-seed1.mp4"]
    assert read_frames("video/videos/step85-seed1.mp4").std() > 10


@requires_egl
@pytest.mark.slow
def test_mujoco_video_works_with_compilation(monkeypatch):
    """The load order of Mesa and Triton matters, so this needs a process that has loaded neither."""
    monkeypatch.delenv("DISPLAY", raising=False)
    mbpo.train(make_tiny_args(mbpo, run_dir="run", max_episode_steps=3, total_timesteps=5))
    subprocess.run([sys.executable, mbpo.__file__, "--evaluate", "run", "--capture-video", "--compile"], check=True)
    assert len(read_frames("run/videos/step5-seed1.mp4")) == 3


@pytest.mark.parametrize("task", ["Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d"])
@pytest.mark.parametrize("version", ["v4", "v5"])
def test_video_camera_follows_agent(task, version):
    with mbpo.make_env(mbpo.preset(f"{task}-{version}", capture_video=True)) as env:
        simulator = env.unwrapped
        camera_id = simulator.mujoco_renderer.camera_id
        assert camera_id >= 0  # -1 is the free camera, which is stationary
        simulator.set_state(simulator.init_qpos + 50 * np.eye(simulator.model.nq)[0], simulator.init_qvel)
        assert simulator.data.cam_xpos[camera_id, 0] == pytest.approx(50, abs=2)


def test_video_camera_can_be_chosen():
    with mbpo.make_env(mbpo.preset("Hopper-v4", capture_video=True, env_kwargs='{"camera_id": -1}')) as env:
        assert env.unwrapped.mujoco_renderer.camera_id == -1


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_video_requires_render_mode(register_stub_env):
    env_id = register_stub_env(env=lambda render_mode: StubEnv())
    with pytest.raises(mbpo.RunError, match='--capture-video needs render_mode="rgb_array"'):
        mbpo.train(make_tiny_args(mbpo, env_id, capture_video=True, run_dir="run"))
    assert mbpo.read_checkpoint("run")[1]["run"]["completed_steps"] == 43


@pytest.mark.parametrize(("flag", "package"), [("--track", "wandb"), ("--capture-video", "imageio-ffmpeg")])
def test_missing_extra_is_reported(run_cli, monkeypatch, flag, package):
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    with pytest.raises(SystemExit, match=f"{flag} (needs|requires).*pip install {package}"):
        run_cli(mbpo, flag)
    assert not os.listdir()


def test_checkpoint_cannot_import_module(run_cli, monkeypatch):
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5))
    checkpoint = torch.load("run/checkpoint.pt")
    checkpoint["args"] = checkpoint["args"].replace("Hopper-v4", "untrusted:Hopper-v4")
    torch.save(checkpoint, "run/checkpoint.pt")
    Path("untrusted.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(os.getcwd())
    with pytest.raises(SystemExit, match="add --env-id untrusted:Hopper-v4"):
        run_cli(mbpo, "--evaluate", "run")


def test_global_rng_start_states_are_independent_of_policy():
    env = mbpo.make_env(make_tiny_args(mbpo, "GlobalRng-v0", eval_episodes=4))

    def record_episodes(action):
        episodes = []

        def make_policy():
            episodes.append([])
            return lambda obs: episodes[-1].append(obs.item()) or np.array([action], float)

        mbpo.evaluate_policy(make_policy, env, Path(), 0)
        return episodes

    long_episodes = record_episodes(0)
    short_episodes = record_episodes(1)
    assert len(short_episodes[0]) < len(long_episodes[0])
    assert [episode[0] for episode in long_episodes] == [episode[0] for episode in short_episodes]
    assert len({episode[0] for episode in long_episodes}) == 4
