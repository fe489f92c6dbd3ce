"""Look for logged values that drift: run narrow networks for as many rounds and updates as the longest preset makes.

python -m benchmarks.drift run p2p_rl runs/drift
python -m benchmarks.drift plot runs/drift
"""

import math
import sys
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from matplotlib.figure import Figure

from benchmarks.common import write_csv
from p2p_utils.events import read_scalars

# HalfCheetah's preset has 1,581 rounds of 250 steps. These rounds have 10 steps, and the same updates per round of the
# ensemble, the error predictor, the model's actors and critics, and DualDICE. SAC has a tenth of its updates.
SHORT_ROUNDS: dict[str, Any] = dict(
    learning_starts=5000,
    total_timesteps=5000 + 10 * 1580,
    model_train_frequency=10,
    rollout_retain_steps=40,
    rollout_batch_size=1000,
    updates_per_step=100,
    dice_start_step=5160,
    dice_updates_per_step=50,
)
COMMON_FLAGS: dict[str, Any] = dict(
    eval_episodes=1,
    num_threads=1,
    cuda=False,
    resume=True,
    **dict.fromkeys(("hidden_size", "model_hidden_size", "predictor_hidden_size", "dice_hidden_size"), 32),
    **dict.fromkeys(("batch_size", "model_batch_size", "dice_batch_size"), 32),
)


def run_script(script_name: Literal["mbpo", "p2p_mpc", "p2p_rl", "cem_planner"], run_dir: Path, /) -> None:
    """Start or resume the run. The planner's preset is short enough to run in full."""
    script: Any = import_module(script_name)
    flag_names = {field.name for field in fields(script.Args)}
    flags = COMMON_FLAGS if script_name == "cem_planner" else COMMON_FLAGS | SHORT_ROUNDS
    flags = {name: value for name, value in flags.items() if name in flag_names}
    script.train(script.preset("HalfCheetah-v4", run_dir=run_dir, **flags))


def plot_scalars(run_dir: Path, /) -> None:
    """Write drift.png with every logged value, and drift.csv with its median in each tenth of the run."""
    scalars = {tag: series for tag, series in read_scalars(run_dir).items() if len(series) >= 10}
    if not scalars:
        sys.exit(f"error: {run_dir} has no value that was logged 10 times")
    row_count = math.ceil(len(scalars) / 6)
    figure = Figure(figsize=(20, 2.2 * row_count), layout="constrained")
    rows = []
    for index, (tag, series) in enumerate(sorted(scalars.items()), start=1):
        figure.add_subplot(row_count, 6, index, title=tag).plot(list(series), list(series.values()), linewidth=0.7)
        rows.append([tag, max(series), *(f"{np.median(part):.4g}" for part in np.array_split([*series.values()], 10))])
    figure.savefig(run_dir / "drift.png", dpi=75)
    write_csv(run_dir / "drift.csv", ["tag", "last_step", *(f"tenth_{index + 1}" for index in range(10))], rows)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"run": run_script, "plot": plot_scalars}, description=__doc__)
