"""The arguments and the prerequisites of the speed benchmarks."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import mbpo

VALIDATION_INTERVAL = 50  # updates between validations in EnsembleDynamics.fit
NO_EARLY_STOPPING = 10**9  # a value of `model_patience` that no fit reaches
SIZE_FLAGS = (
    "learning_starts", "updates_per_step", "policy_frequency", "hidden_size", "ensemble_size", "num_elites",
    "model_hidden_size", "model_train_frequency", "rollout_batch_size",
)  # fmt: skip


def configure_benchmark(env_id: str, **overrides: Any) -> mbpo.Args:
    """Configure torch as mbpo.py does, and return the resolved preset. Standard output is reserved for CSV rows."""
    try:
        with redirect_stdout(sys.stderr):
            return mbpo.configure_runtime(mbpo.preset(env_id, **overrides))
    except mbpo.RunError as error:
        sys.exit(f"error: {error}")


def get_equal_work_flags(env_id: str) -> dict[str, Any]:
    """Return MBPO's published sizes, which the baselines can match, and a fixed budget for each fit."""
    paper_args = mbpo.preset(env_id, paper=True)
    return {name: getattr(paper_args, name) for name in SIZE_FLAGS} | dict(model_max_updates=600)


def make_script_args(script: Any, args: Any, **overrides: Any) -> Any:
    """Return the preset of `script` for the task of `args`, with the same device, precision and compilation."""
    return script.preset(args.env_id, cuda=args.cuda, precision=args.precision, compile=args.compile, **overrides)


def fix_update_count(args: Any, update_count: int) -> Any:
    """Return a copy of `args` with which every fit makes exactly `update_count` updates."""
    return replace(args, model_max_updates=update_count, model_max_epochs=None, model_patience=NO_EARLY_STOPPING)


def require_baselines() -> None:
    if find_spec("mbrl") is None:
        sys.exit("error: mbrl-lib is not installed. Run `make .venv-speed/installed`, and use .venv-speed/bin/python")
