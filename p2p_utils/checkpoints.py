"""Load the networks of a run, with the script that defines them. A checkpoint never selects code of its own."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

import mbpo
from p2p_utils.errors import UsageError, print_notice
from p2p_utils.scripts import find_script

INSTALLED_SCRIPTS = ("cem_planner.py", "dhmbpo.py", "maze_uncertainty.py", "mbpo.py", "p2p_mpc.py", "p2p_rl.py")


@contextmanager
def convert_run_errors(script: Any) -> Iterator[None]:
    """Each script has its own RunError class."""
    try:
        yield
    except script.RunError as error:
        raise UsageError(str(error)) from error


@cache
def import_script(name: str) -> Any:
    """`name` is a path or an installed script. As under `python FILE`, the file can import its siblings."""
    path = find_script(name)
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"user_script_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise UsageError(f"--script {name} is not a Python file")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    if not hasattr(script, "Trained"):
        raise UsageError(f"--script {name} does not define Trained")
    return script


def load_script(run_dir: Path, name: str | None = None) -> Any:
    """Return the installed script if the run's copy equals it, and otherwise prefer the script `name`."""
    path = run_dir / "checkpoint.pt"
    with convert_run_errors(mbpo), mbpo.explain_errors(f"cannot load {path}", Exception):
        filename = torch.load(path, "cpu", weights_only=True, mmap=True)["script"]
    installed_script: Any = filename in INSTALLED_SCRIPTS and importlib.import_module(Path(filename).stem)
    sources = map(Path.read_bytes, run_dir.glob("script*.py"))
    if installed_script and Path(installed_script.__file__).read_bytes() in sources:
        return installed_script
    if name is not None:
        return import_script(name)
    advice = f"If you trust its code, add --script with its path, or with the run's copy, {run_dir / 'script.py'}"
    if not installed_script:
        raise UsageError(f"{run_dir} was written by {filename!r}. {advice}")
    print_notice(f"warning: using the installed {filename}, but an older or edited one wrote {run_dir}. {advice}")
    return installed_script


def open_run(script: Any, run_dir: Path, env_id: str | None) -> tuple[Any, Any]:
    """Return the script's `Trained` on the CPU, and a `Collector` with the only instance of the run's environment."""
    args, _ = script.read_checkpoint(run_dir)
    if env_id not in (None, args.env_id):
        raise UsageError(f"--env-id is {env_id}, but {run_dir} has {args.env_id}")
    if ":" in args.env_id:
        if env_id is None:
            raise UsageError(f"to import the checkpoint's module, add --env-id {args.env_id}")
        sys.path.append(os.getcwd())
    args.cuda = False
    args.single_env = True  # skips the comparison of two instances
    collector = script.Collector(args)
    return script.Trained(run_dir, collector.env.env, cuda=False, precision="float32"), collector
