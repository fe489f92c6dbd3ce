"""Expand scripts, tasks, seeds and a grid of flag values into jobs."""

import hashlib
import re
import shlex
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from p2p_utils.errors import UsageError
from p2p_utils.jobs import Job
from p2p_utils.scripts import ArgsField, find_script, group_flags, join_flags, read_args_fields, read_flag_names

DEFAULT_ENV_IDS = ("Hopper-v4", "HalfCheetah-v4")
REQUIRED_FLAGS = ("seed", "run-dir", "resume", "num-threads")
RESERVED_FLAGS = {
    "seed": "use --seeds",
    "env-id": "use --env-ids",
    "run-dir": "use --output-directory",
    "resume": "a sweep always resumes",
    "evaluate": "a sweep only trains",
}


def split_values(text: str) -> list[str]:
    """Split at the commas that are outside JSON strings, objects and arrays."""
    values = [""]
    depth = 0
    for token in re.findall(r'"(?:\\.|[^"\\])*"|.', text, re.DOTALL):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        if token == "," and depth == 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]


def parse_grid(entries: Sequence[str]) -> dict[str, list[str]]:
    grid = {}
    for entry in entries:
        name, _, text = entry.partition("=")
        name = name.replace("_", "-")
        values = split_values(text)
        if not name or not all(values):
            raise UsageError(f"--grid expects NAME=VALUE,VALUE,... but got {entry!r}")
        if name in grid:
            raise UsageError(f"--grid names {name} twice")
        grid[name] = list(dict.fromkeys(values))
    return grid


def format_flag(name: str, value: str, field: ArgsField) -> list[str]:
    """The command-line tokens that set the flag `name` to a value from the grid."""
    if field.annotation == "bool":
        if value.lower() not in ("true", "false"):
            raise UsageError(f"--grid {name} takes true or false, not {value!r}")
        return [f"--{name}" if value.lower() == "true" else f"--no-{name}"]
    if field.annotation.startswith(("tuple[", "list[")):
        return [f"--{name}", *value.split()]
    return [f"--{name}", value]


def make_variant_name(script: Path, settings: dict[str, str]) -> str:
    """A directory name. If characters are replaced or cut, a hash keeps it distinct from that of other `settings`."""
    suffix = "".join(f"__{name}={value}" for name, value in settings.items())
    safe_suffix = re.sub(r"[^\w.=+-]", "_", suffix, flags=re.ASCII)[:150]
    if safe_suffix != suffix:
        safe_suffix += "-" + hashlib.sha256(suffix.encode()).hexdigest()[:8]
    return script.stem + safe_suffix


def check_flag_names(scripts: list[Path], flag_names: list[str], has_env_ids: bool) -> None:
    known_names: set[str] = set()
    for script in scripts:
        script_flag_names = read_flag_names(script)
        known_names |= script_flag_names
        for name in REQUIRED_FLAGS:
            if name not in script_flag_names:
                raise UsageError(f"{script} has no flag --{name}, which a sweep requires")
    for name in flag_names:
        if name in RESERVED_FLAGS:
            raise UsageError(f"--{name} is not allowed in --flags or --grid: {RESERVED_FLAGS[name]}")
        if flag_names.count(name) > 1:
            raise UsageError(f"--{name} is in both --flags and --grid")
    for name in [*flag_names, "env-id"] if has_env_ids else flag_names:
        if name not in known_names:
            raise UsageError(f"no script has the flag --{name} (scripts: {', '.join(path.name for path in scripts)})")


def expand_variants(
    script: Path, env_ids: Sequence[str], flag_groups: dict[str, list[str]], grid: dict[str, list[str]]
) -> list[tuple[Path, list[str], list[str]]]:
    """For each task and grid point: the relative directory, the flags that select the task, and the other flags."""
    fields = read_args_fields(script)
    flag_names = read_flag_names(script)
    if "env-id" in flag_names:
        task_flags = {env_id: ["--env-id", env_id] for env_id in env_ids}
    else:  # The script has a fixed task, as the maze does.
        task_flags = {str(fields["env-id"].default) if "env-id" in fields else "default": []}
    common_flags = join_flags({name: tokens for name, tokens in flag_groups.items() if name in flag_names})
    grid_names = sorted(grid.keys() & flag_names)
    variants = []
    for env_id, values in product(task_flags, product(*(grid[name] for name in grid_names))):
        settings = dict(zip(grid_names, values, strict=True))
        grid_flags = join_flags({name: format_flag(name, value, fields[name]) for name, value in settings.items()})
        directory = Path(re.sub(r"[^\w-]", "_", env_id), make_variant_name(script, settings))
        variants.append((directory, task_flags[env_id], common_flags + grid_flags))
    return variants


def build_jobs(
    script_names: Sequence[str],
    env_ids: Sequence[str] | None,
    seeds: Sequence[int],
    flags: str,
    grid_entries: Sequence[str],
    output_directory: Path,
) -> list[Job]:
    """Each flag applies to the scripts that have it. The jobs of one seed all precede those of the next."""
    if not script_names or not seeds or (env_ids is not None and not env_ids):
        raise UsageError("--scripts, --env-ids and --seeds each need at least one value")
    scripts = list(dict.fromkeys(map(find_script, script_names)))
    try:
        flag_groups = group_flags(shlex.split(flags))
    except ValueError as error:
        raise UsageError(f"cannot parse --flags {flags!r}: {error}") from error
    grid = parse_grid(grid_entries)
    check_flag_names(scripts, [*flag_groups, *grid], has_env_ids=env_ids is not None)
    variants = {script: expand_variants(script, env_ids or DEFAULT_ENV_IDS, flag_groups, grid) for script in scripts}
    jobs: dict[Path, Job] = {}
    for seed, script in product(seeds, scripts):
        for directory, task_flags, other_flags in variants[script]:
            run_directory = output_directory / directory / f"seed{seed}"
            job = Job(script, run_directory, [*task_flags, "--seed", str(seed), *other_flags])
            if jobs.setdefault(run_directory, job) != job:
                raise UsageError(f"two runs would use {run_directory}: rename a script, or use separate sweeps")
    return list(jobs.values())
