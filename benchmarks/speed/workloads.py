"""The parts of this project's scripts as timed workloads, with untrained networks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import cem_planner
import mbpo
import p2p_mpc
from benchmarks.common import get_dims
from benchmarks.speed.timing import Workload


def make_agent_updater(agent: Any, real_buffer: Any, model_buffer: Any, args: Any) -> Callable[[], object]:
    """Return the function with which `train` makes one step's SAC updates, including the sampling of their batches."""
    update_agent = mbpo.capture_cuda_graph(partial(agent.update, real_buffer, model_buffer, args.real_ratio), args)
    for _ in range(4 if args.cuda else 0):  # the fourth call captures the graph
        update_agent()
    return update_agent


def make_sac_workload(args: Any, buffer: Any) -> Workload:
    agent = mbpo.SAC(*get_dims(buffer), args).to(buffer.device)
    return Workload(make_agent_updater(agent, buffer, buffer, args), args.updates_per_step)


def make_fit_workload(args: Any, buffer: Any) -> Workload:
    """A fit, including its validations. `args` is from `fix_update_count`."""
    model = mbpo.EnsembleDynamics(*get_dims(buffer), args).to(buffer.device)
    return Workload(partial(model.fit, *mbpo.split_holdout(buffer, args)), args.model_max_updates)


def make_rollout_generator(args: Any, buffer: Any) -> mbpo.RolloutGenerator:
    """MBPO's rollouts, which never terminate, so that the work does not depend on the model's predictions."""
    agent, model, termination = mbpo.build_networks(*get_dims(buffer), replace(args, preset="HalfCheetah")).values()
    return mbpo.RolloutGenerator(model, model.sample_outcome, termination, agent, buffer, args)


def make_planned_rollout_generator(networks: dict[str, Any], args: Any, buffer: Any) -> p2p_mpc.RolloutGenerator:
    """P2P-MPC's rollouts, with `networks` from p2p_mpc.build_networks."""
    agent = networks["agent"]
    termination = networks["termination"]
    planner = p2p_mpc.Planner(networks["error_predictor"], termination, agent, args)
    model = networks["model"]
    return p2p_mpc.RolloutGenerator(
        model, planner.sample_outcome, termination, agent, buffer, args, args.num_candidates
    )


def make_plan_workload(args: Any, buffer: Any) -> Workload:
    """One plan of cem_planner.py. Unlike mbrl-lib's, it has coloured noise, elite reuse and a terminal value."""
    agent = cem_planner.build_networks(*get_dims(buffer), args)["agent"]
    return Workload(partial(agent.act, buffer.storage.obs[0].cpu().numpy()))


def fill_buffer(buffer: Any, transitions: mbpo.Transitions, size: int) -> None:
    """Add copies of `transitions` until the buffer holds `size` rows."""
    while buffer.size < size:
        buffer.add(transitions.select(slice(size - buffer.size)))
