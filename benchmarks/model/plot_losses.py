"""Plot the RL and behaviour cloning losses of a run of p2p_rl.py, as in the paper's Appendix C.

python -m benchmarks.model.plot_losses RUN_DIR
"""

import sys
from pathlib import Path

import tyro
from matplotlib.figure import Figure

from benchmarks.common import write_csv
from p2p_utils.events import read_scalars

PANEL_TITLES = {"model/rl_loss": "RL loss", "model/bc_loss": "Behaviour cloning loss"}
TAGS = [
    *PANEL_TITLES,
    "model/lambda",
    "model/qf_values",
    "dice/zeta_std",
    "dice/zeta_ess",
    "model/error_before_rl",
    "model/error_after_rl",
]


def main(run_dir: Path, /) -> None:
    """Write losses.png, and its data as losses.csv, into the run directory."""
    scalars = read_scalars(run_dir) if run_dir.is_dir() else {}
    if not scalars.keys() >= set(TAGS):
        sys.exit(f"error: {run_dir} contains no run of p2p_rl.py that has started learning")
    steps = sorted(set.intersection(*(set(scalars[tag]) for tag in TAGS)))
    rows = [[step, *(f"{scalars[tag][step]:.5g}" for tag in TAGS)] for step in steps]
    write_csv(run_dir / "losses.csv", ["step", *TAGS], rows)

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, (tag, title) in zip(figure.subplots(1, 2), PANEL_TITLES.items(), strict=True):
        axes.plot(steps, [scalars[tag][step] for step in steps], marker=".")
        axes.set(title=title, xlabel="Environment steps", ylabel="Per member")
        axes.grid(alpha=0.3)
    figure.savefig(run_dir / "losses.png", dpi=120)
    print(f"Wrote {run_dir / 'losses.png'}")


if __name__ == "__main__":
    tyro.cli(main)
