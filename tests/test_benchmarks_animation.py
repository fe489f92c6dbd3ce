"""The animation of trained agents."""

import os
import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import mbpo
from benchmarks import animation
from tests.helpers import ROOT, make_tiny_args, requires_egl


@pytest.mark.parametrize(("time_limit", "expected"), [(99, [0, 0.056, 0.104, 0.152]), (9, [0, 0.056, 0.072, 0.072])])
def test_frames_follow_simulated_time(time_limit, expected):
    """Hopper's step lasts 0.008 seconds."""
    env = gym.make("Hopper-v5", time_limit)
    env.render = lambda: env.unwrapped.data.time
    frames = animation.render_episode(SimpleNamespace(act=lambda obs: np.zeros(3)), env, 4)
    assert list(frames) == pytest.approx(expected)


@requires_egl
@pytest.mark.slow
def test_runs_are_rendered_side_by_side():
    """Mesa needs a new process, because it must load after Triton."""
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5))
    command = [sys.executable, "-m", "benchmarks.animation", "run", "run", "--seconds", "0.1", "--panel-size", "64"]
    subprocess.run(command, env=os.environ | dict(MUJOCO_GL="egl", PYTHONPATH=str(ROOT)), check=True)
    with Image.open("agents.gif") as image:
        assert (image.size, image.n_frames) == ((128, 64), 2)
        assert np.std(image.convert("L")) > 10
