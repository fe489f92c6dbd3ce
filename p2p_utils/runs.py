"""Find runs on disk, and read what identifies each one: task, name, seed, flags and source code."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from p2p_utils.curves import Curve, read_curve
from p2p_utils.errors import UsageError, print_notice
from p2p_utils.files import find_files

CSV_PATH_PATTERN = re.compile(r"([^/]+-v\d+)/([^/]+)/seed(\d+)\.csv$")
# The flags that define a variant of a task, with the values that runs had before these flags existed.
TASK_FLAG_DEFAULTS = {"env_kwargs": {}, "action_repeat": 1}
# The keys of args.json that a resumed run does not take from its checkpoint.
MACHINE_KEYS = {
    "cuda", "compile", "precision", "num_threads", "run_dir", "resume", "checkpoint_seconds", "evaluate",
    "capture_video", "track", "wandb_project_name", "wandb_entity",
}  # fmt: skip
# The keys of args.json that may differ between replicates.
IGNORED_KEYS = {
    "env_id", "seed", "versions", "runtime", "total_timesteps", "exp_name", "eval_episodes", "eval_frequency",
    "eval_env", *MACHINE_KEYS, *TASK_FLAG_DEFAULTS,
}  # fmt: skip


@dataclass
class Run:
    path: Path
    task: str
    """the environment id, followed by the flags that modify the task"""
    name: str
    seed: int
    settings: dict[str, str] | None
    """the flags that affect learning, and a hash of the script; None for a bare CSV file"""
    total_timesteps: int | None
    curve: Curve

    @property
    def last_step(self) -> int:
        return max(self.curve)

    @property
    def is_finished(self) -> bool:
        return self.total_timesteps is None or self.last_step >= self.total_timesteps


def format_settings(values: dict[str, Any]) -> dict[str, str]:
    return {
        name.replace("_", "-"): value if isinstance(value, str) else json.dumps(value, sort_keys=True)
        for name, value in values.items()
    }


def make_label(name: str, settings: dict[str, str]) -> str:
    return " ".join([name, *(f"{key}={value}" for key, value in settings.items())])


def read_run_directory(progress_path: Path) -> Run:
    args_path = progress_path.with_name("args.json")
    try:
        args = json.loads(args_path.read_bytes())
    except FileNotFoundError as error:
        raise UsageError(f"{progress_path} has no args.json beside it") from error
    except ValueError as error:
        raise UsageError(f"{args_path} is not valid JSON: {error}") from error
    for key, value_type in {"env_id": str, "exp_name": str, "seed": int, "total_timesteps": int}.items():
        if not isinstance(args, dict) or not isinstance(args.get(key), value_type):
            raise UsageError(f"{args_path} needs the key {key}, of type {value_type.__name__}")
    with suppress(KeyError, TypeError, ValueError):  # a user's script may omit the flag or give it another format
        args["env_kwargs"] = json.loads(args["env_kwargs"])
    task_flags = {
        name: args[name] for name, default in TASK_FLAG_DEFAULTS.items() if args.get(name) not in (None, default)
    }
    settings = format_settings({name: args[name] for name in sorted(args.keys() - IGNORED_KEYS)})
    # A run that was resumed with a changed script has several copies, and is a replicate of neither version.
    script_paths = [*progress_path.parent.glob("script.py"), *progress_path.parent.glob("script-step*.py")]
    if script_paths:
        sources = sorted({path.read_bytes() for path in script_paths})
        settings["script"] = hashlib.sha256(b"".join(sources)).hexdigest()[:7]
    return Run(
        path=progress_path,
        task=make_label(args["env_id"], format_settings(task_flags)),
        name=args["exp_name"],
        seed=args["seed"],
        settings=settings,
        total_timesteps=args["total_timesteps"],
        curve=read_curve(progress_path, warn=True),
    )


def read_run(path: Path) -> Run | None:
    """Read a run directory's progress.csv, or a bare ENV_ID/NAME/seedN.csv. Any other file gives None."""
    if path.name == "progress.csv":
        return read_run_directory(path)
    match = CSV_PATH_PATTERN.search(str(path.resolve())) or CSV_PATH_PATTERN.search(str(path.absolute()))
    if match is None:
        return None
    return Run(
        path=path,
        task=match[1],
        name=match[2],
        seed=int(match[3]),
        settings=None,
        total_timesteps=None,
        curve=read_curve(path, warn=True),
    )


def find_runs(directories: Sequence[Path]) -> list[Run]:
    """Every run under `directories` that has an evaluation."""
    runs = []
    for run in filter(None, map(read_run, find_files(directories, "*.csv"))):
        if run.curve:
            runs.append(run)
        else:
            print_notice(f"warning: ignoring {run.path}, which has no evaluation")
    if not runs:
        raise UsageError(f"found no run with an evaluation in: {', '.join(map(str, directories))}")
    return runs
