"""The child process of whole_run.py: one instrumented training run, of a script or of the baseline."""

import os
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.speed.probe import Phase, Probe, train_script

BASELINE = "mbrl-lib"


def run_implementation(name: str, env_id: str, flags: dict[str, Any], connection: Connection) -> None:
    """`name` is BASELINE or a script's module."""
    os.dup2(2, 1)  # standard output is reserved for the parent's CSV table
    script: Any = import_module("mbpo" if name == BASELINE else name)
    args = script.preset(env_id, **flags)
    probe = Probe(connection, args.updates_per_step)
    if name == BASELINE:
        torch.set_num_threads(args.num_threads or torch.get_num_threads())
        args.run_dir.mkdir()
        import_module("benchmarks.speed.baselines").train_mbpo(args, probe)
    else:
        train_script(script, args, probe)
    probe.end_phase(Phase.SHUTDOWN)
