"""Render the agents of MuJoCo runs side by side, in real time.

MUJOCO_GL=egl python -m benchmarks.animation runs/hopper runs/ant --output-path agents.gif
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from PIL import Image, ImageDraw

from p2p_utils.checkpoints import convert_run_errors, load_script
from p2p_utils.errors import UsageError, exit_on_usage_error

FRAME_SECONDS = 0.05


def render_episode(trained: Any, env: Any, frame_count: int) -> Iterator[np.ndarray]:
    """Yield a frame for every FRAME_SECONDS of simulated time. After the episode ends, its last frame repeats."""
    obs, _ = env.reset(seed=0)
    is_done = False
    for frame_index in range(frame_count):
        while not is_done and env.unwrapped.data.time < (frame_index - 1e-6) * FRAME_SECONDS:
            obs, _, terminated, truncated, _ = env.step(trained.act(obs))
            is_done = terminated or truncated
        yield env.render()


def add_caption(frame: np.ndarray, caption: str) -> np.ndarray:
    image = Image.fromarray(frame)
    ImageDraw.Draw(image).text((6, 4), caption, "white", stroke_width=2, stroke_fill="black", font_size=13)
    return np.asarray(image)


def render_run(run_dir: Path, frame_count: int, panel_size: int) -> list[np.ndarray]:
    script = load_script(run_dir)
    with convert_run_errors(script):
        args, _ = script.read_checkpoint(run_dir)
        if ":" in args.env_id:
            raise UsageError(f"{run_dir} has {args.env_id}, which is not one of Gymnasium's MuJoCo tasks")
        args.env_kwargs = json.dumps(json.loads(args.env_kwargs) | dict(width=panel_size, height=panel_size))
        args.capture_video = True
        with script.make_env(args) as env:
            trained = script.Trained(run_dir, env.env)
            frames = list(render_episode(trained, env.env, frame_count))
    return [add_caption(frame, f"{args.env_id}\n{args.exp_name}, {trained.step:,} steps") for frame in frames]


def main(
    run_dirs: tuple[Path, ...], /, output_path: Path = Path("agents.gif"), seconds: float = 4, panel_size: int = 200
) -> None:
    """Write the start of one episode of each run, with the deterministic policy and the reset seed 0.

    Args:
        run_dirs: runs on Gymnasium's MuJoCo tasks
        output_path: path of the GIF
        seconds: length of the animation
        panel_size: width and height of each run's panel, in pixels
    """
    with exit_on_usage_error():
        if not run_dirs or seconds < FRAME_SECONDS:
            raise UsageError(f"expected a run directory, and --seconds of at least {FRAME_SECONDS}")
        output_path.parent.mkdir(parents=True, exist_ok=True)
        panels = [render_run(run_dir, round(seconds / FRAME_SECONDS), panel_size) for run_dir in run_dirs]
    first_image, *other_images = map(Image.fromarray, np.concatenate(panels, axis=2))
    first_image.save(output_path, save_all=True, append_images=other_images, duration=1000 * FRAME_SECONDS, loop=0)


if __name__ == "__main__":
    tyro.cli(main)
