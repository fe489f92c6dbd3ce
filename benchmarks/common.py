"""Helpers for benchmarks of any subject, and for the tests. They need no package that mbpo.py does not need."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import mbpo

RESULTS_DIRECTORY = Path(__file__).resolve().parent / "results"


def collect_random_transitions(args: Any, device: torch.device | None = None) -> mbpo.ReplayBuffer:
    """Return a full buffer of `args.learning_starts` transitions under random actions, by default on args' device."""
    collector = mbpo.Collector(args)
    env = collector.env
    buffer = mbpo.ReplayBuffer(args.learning_starts, env.obs_dim, env.action_dim, device or mbpo.get_device(args))
    for _ in range(args.learning_starts):
        transition, _ = collector.step(env.action_space.sample())
        buffer.add(transition)
    return buffer


def load_real_transitions(run_dir: Path) -> tuple[mbpo.Args, mbpo.Transitions]:
    """Return the arguments of a run of mbpo.py, and its real transitions in the order of their collection."""
    args, state = mbpo.read_checkpoint(run_dir)
    columns = zip(*state["real_buffer"]["segments"], strict=True)
    return args, mbpo.Transitions(*map(torch.cat, columns))


def get_dims(buffer: Any) -> tuple[int, int]:
    """Return obs_dim and action_dim of a ReplayBuffer."""
    return buffer.storage.obs.shape[1], buffer.storage.action.shape[1]


def write_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])
