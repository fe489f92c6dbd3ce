"""Steps and seconds until an evaluation reaches a return, on one core, from process start with an empty compiler cache.

.venv-speed/bin/python -m benchmarks.speed.time_to_return sbx --env-id HalfCheetah-v4 --run-dir runs/sbx
"""

import csv
import math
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


def read_best_evaluation(progress_path: Path) -> tuple[float, int]:
    """Return the highest return so far and its step. The file may be absent or incomplete."""
    rows = csv.DictReader(progress_path.read_text().splitlines()) if progress_path.exists() else []
    evaluations = [(float(row["eval_return"]), int(row["step"])) for row in rows if row["eval_return"]]
    return max(evaluations, default=(-math.inf, 0))


def time_command(command: list[str], progress_path: Path, target_return: float, timeout: float) -> float:
    """Return the seconds until the process reaches `target_return`, ends, or exceeds `timeout`. Then stop it."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache_directory}
        start_time = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=sys.__stderr__) as process:
            while process.poll() is None and time.perf_counter() - start_time < timeout:
                if read_best_evaluation(progress_path)[0] >= target_return:
                    break
                time.sleep(0.5)
            seconds = time.perf_counter() - start_time
            process.terminate()
    return seconds


def main(
    implementation: Literal["mbpo", "sbx"],
    /,
    run_dir: Path,
    env_id: Literal["HalfCheetah-v4", "Hopper-v4"] = "HalfCheetah-v4",
    seed: int = 1,
    core: int = 0,
    timeout: float = math.inf,
) -> None:
    """Print a CSV row, on Linux. Run both implementations at once on different cores, so that they share any drift.

    Args:
        implementation: mbpo.py or SBX's SAC, each with its defaults
        run_dir: a new run directory
        env_id: the task, which selects the target return
        seed: the run's seed
        core: index of the CPU core
        timeout: seconds after which to stop; the row's best return is then below the target
    """
    if run_dir.exists():
        sys.exit(f"error: --run-dir {run_dir} already exists")
    os.sched_setaffinity(0, [core])
    flags = ["--env-id", env_id, "--seed", str(seed), "--run-dir", str(run_dir)]
    command = [sys.executable, "-m", *MODULE_ARGUMENTS[implementation], *flags]
    seconds = time_command(command, run_dir / "progress.csv", TARGET_RETURNS[env_id], timeout)
    best_return, best_step = read_best_evaluation(run_dir / "progress.csv")
    if best_return < TARGET_RETURNS[env_id] and seconds < timeout:
        sys.exit(f"error: the run ended after {seconds:.0f} seconds, below a return of {TARGET_RETURNS[env_id]}")
    print("implementation,env_id,seed,target_return,best_return,best_step,seconds")
    print(f"{implementation},{env_id},{seed},{TARGET_RETURNS[env_id]},{best_return:.0f},{best_step},{seconds:.0f}")


if __name__ == "__main__":
    tyro.cli(main)
