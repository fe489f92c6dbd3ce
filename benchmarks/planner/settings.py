"""Train cem_planner.py with default flags, then evaluate other planner settings with the same model and episode seeds.

python -m benchmarks.planner.settings --env-id Pendulum-v1 --seed 1 --run-dir runs/pendulum
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import tyro

import cem_planner
from benchmarks.common import write_csv

# The default search scores 64 + 51 + 41 = 156 sequences and fits 8 elites. The other searches have the same budget.
SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "plain CEM": dict(population_size=52, elite_fraction=8 / 52, noise_beta=0, keep_fraction=0, population_decay=1),
    "random shooting": dict(planner="random-shooting", population_size=156),
    "no value": dict(terminal_value=False),
    "H = 3": dict(plan_horizon=3),
    "H = 3, no value": dict(plan_horizon=3, terminal_value=False),
    "H = 8": dict(plan_horizon=8),
    "H = 8, no value": dict(plan_horizon=8, terminal_value=False),
    "H = 30": dict(plan_horizon=30),
}


def evaluate_settings(trained: cem_planner.Controller, run_dir: Path) -> Iterator[list[object]]:
    """Yield a CSV row for each of SETTINGS."""
    for name, overrides in SETTINGS.items():
        args = replace(trained.args, **overrides)
        networks = trained.scorer.dynamics, trained.scorer.termination, trained.scorer.value
        scorer = cem_planner.TrajectoryScorer(*networks, args)
        agent = cem_planner.Controller(scorer, len(trained.high), args.plan_horizon or trained.horizon, args)
        with cem_planner.make_env(args) as env:
            metrics = cem_planner.evaluate_policy(agent.make_eval_policy, env, run_dir, args.total_timesteps)
        yield [args.env_id, args.seed, name, agent.horizon, round(metrics["eval/return"], 1)]


def main(run_dir: Path, env_id: str = "Pendulum-v1", seed: int = 1, num_threads: int | None = None) -> None:
    """Write the run and planner_settings.csv into --run-dir."""
    trained = cem_planner.train(cem_planner.preset(env_id, seed=seed, num_threads=num_threads, run_dir=run_dir))
    header = ["env_id", "seed", "setting", "horizon", "eval_return"]
    write_csv(run_dir / "planner_settings.csv", header, evaluate_settings(trained, run_dir))


if __name__ == "__main__":
    tyro.cli(main)
