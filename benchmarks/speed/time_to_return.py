"""Steps and seconds until an evaluation reaches a return, on one core, from process start with an empty compiler cache.

.venv-speed/bin/python -m benchmarks.speed.time_to_return sbx --env-id HalfCheetah-v4 --run-dir runs/sbx
"""

import csv
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Literal

import tyro

TARGET_RETURNS = {"HalfCheetah-v4": 6000, "Hopper-v4": 2500}
MODULE_ARGUMENTS = {"mbpo": ["mbpo", "--num-threads", "1", "--no-cuda"], "sbx": ["benchmarks.speed.sbx_sac"]}


def find_first_step(progress_path: Path, target_return: float) -> int | None:
    """Return the step of the first evaluation that reaches `target_return`. The file may be absent or incomplete."""
    rows = csv.DictReader(progress_path.read_text().splitlines()) if progress_path.exists() else []
    return next((int(row["step"]) for row in rows if float(row["eval_return"] or "nan") >= target_return), None)


def time_command(command: list[str], progress_path: Path, target_return: float) -> tuple[int | None, float]:
    """Return the steps, or None if the process ends below `target_return`, and the seconds. Then stop the process."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache_directory}
        start_time = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=sys.__stderr__) as process:
            while find_first_step(progress_path, target_return) is None and process.poll() is None:
                time.sleep(0.5)
            seconds = time.perf_counter() - start_time
            process.terminate()
    return find_first_step(progress_path, target_return), seconds


def main(
    implementation: Literal["mbpo", "sbx"],
    /,
    run_dir: Path,
    env_id: Literal["HalfCheetah-v4", "Hopper-v4"] = "HalfCheetah-v4",
    seed: int = 1,
    core: int = 0,
) -> None:
    """Print a CSV row, on Linux. Run both implementations at once on different cores, so that they share any drift.

    Args:
        implementation: mbpo.py or SBX's SAC, each with its defaults
        run_dir: a new run directory
        env_id: the task, which selects the target return
        seed: the run's seed
        core: index of the CPU core
    """
    if run_dir.exists():
        sys.exit(f"error: --run-dir {run_dir} already exists")
    os.sched_setaffinity(0, [core])
    flags = ["--env-id", env_id, "--seed", str(seed), "--run-dir", str(run_dir)]
    command = [sys.executable, "-m", *MODULE_ARGUMENTS[implementation], *flags]
    steps, seconds = time_command(command, run_dir / "progress.csv", TARGET_RETURNS[env_id])
    if steps is None:
        sys.exit(f"error: the run ended after {seconds:.0f} seconds, below a return of {TARGET_RETURNS[env_id]}")
    print("implementation,env_id,seed,target_return,steps,seconds")
    print(implementation, env_id, seed, TARGET_RETURNS[env_id], steps, f"{seconds:.0f}", sep=",")


if __name__ == "__main__":
    tyro.cli(main)
