"""Time each part of the algorithms at a task's sizes, interleaved with the baselines that have the same part.

make speed
python -m benchmarks.speed.parts --env-id Hopper-v4 --num-threads 1 --no-baselines
"""

import os
import statistics
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from torch.utils.flop_counter import FlopCounterMode

import cem_planner
import mbpo
import p2p_mpc
import p2p_rl
from benchmarks.common import collect_random_transitions, get_dims
from benchmarks.speed import workloads
from benchmarks.speed.config import (
    VALIDATION_INTERVAL,
    configure_benchmark,
    fix_update_count,
    get_equal_work_flags,
    make_script_args,
    require_baselines,
)
from benchmarks.speed.timing import Workload, format_header, measure_milliseconds, repeat_workload, summarize_ratios

# By row name and implementation. "NAME, VARIANT" is compared with the baselines of NAME.
type Workloads = dict[tuple[str, str], Workload]

PROJECT = "plan-to-predict"
REFERENCE_NAME = "Large matrix multiplication"
# cem_planner.py's defaults at a typical horizon, and those of PETS.
PLAN_SIZES = {
    "Small CEM plan": dict(population_size=64, num_particles=5, plan_horizon=15, cem_iterations=3),
    "PETS-sized CEM plan": dict(population_size=400, num_particles=20, plan_horizon=30, cem_iterations=5),
}


def make_sac_workloads(args: Any, buffer: Any, baselines: Any) -> Workloads:
    result: Workloads = {}
    if baselines:
        result["SAC update", "mbrl-lib"] = baselines.make_sac_workload(args, buffer)
        result["SAC update", "SBX"] = baselines.make_sbx_workload(args)
    result["SAC update", PROJECT] = workloads.make_sac_workload(args, buffer)
    args = replace(args, critic_layer_norm=False)
    result["SAC update, no LayerNorm", PROJECT] = workloads.make_sac_workload(args, buffer)
    return result


def make_fit_workloads(args: Any, buffer: Any, baselines: Any) -> Workloads:
    args = fix_update_count(args, 2 * VALIDATION_INTERVAL)
    result: Workloads = {}
    if baselines:
        result["Ensemble update", "mbrl-lib"] = baselines.make_fit_workload(args, buffer)
    result["Ensemble update", PROJECT] = workloads.make_fit_workload(args, buffer)
    return result


def make_rollout_workloads(args: Any, buffer: Any, baselines: Any) -> Workloads:
    args = replace(args, rollout_schedule=(0, 1, 15, 15), rollout_retain_steps=1)
    generator = workloads.make_rollout_generator(args, buffer)
    result: Workloads = {}
    for length in 1, 15:
        name = f"{args.rollout_batch_size} rollouts of length {length}"
        if baselines:
            result[name, "mbrl-lib"] = baselines.make_rollout_workload(args, buffer, length)
        result[name, PROJECT] = Workload(partial(generator.generate_rollouts, length))
    return result


def make_plan_workloads(args: Any, buffer: Any, baselines: Any) -> Workloads:
    result: Workloads = {}
    for name, sizes in PLAN_SIZES.items():
        plan_args = make_script_args(cem_planner, args, population_decay=1, **sizes)
        plan_count = 10 if name == "Small CEM plan" else 1  # a single small plan is too short to time
        if baselines:
            result[name, "mbrl-lib"] = repeat_workload(baselines.make_plan_workload(plan_args, buffer), plan_count)
        result[name, PROJECT] = repeat_workload(workloads.make_plan_workload(plan_args, buffer), plan_count)
    return result


def make_p2p_workloads(args: Any, buffer: Any, baselines: Any) -> Workloads:
    """The parts that P2P adds to MBPO, and an evaluation. No baseline has them."""
    mpc_args = make_script_args(p2p_mpc, args, total_timesteps=1, rollout_batch_size=10_000, predictor_updates=100)
    networks = p2p_mpc.build_networks(*get_dims(buffer), mpc_args)
    generator = workloads.make_planned_rollout_generator(networks, mpc_args, buffer)

    rl_args = make_script_args(p2p_rl, args, model_updates=10)
    mdp = p2p_rl.ModelMDP(networks["model"], networks["agent"])
    dice = p2p_rl.DualDICE(mdp, rl_args).to(buffer.device)
    model_sac = p2p_rl.ModelSAC(mdp, rl_args).to(buffer.device)
    data, holdout = p2p_rl.split_holdout(buffer, rl_args)
    zeta = dice.compute_weights(data)
    env = mbpo.make_env(args)

    result = {
        "1,000 planned rollout steps": Workload(partial(generator.generate_rollouts, 1), 10),
        "Error predictor update": Workload(partial(networks["error_predictor"].fit, data, holdout), 100),
        "DualDICE update": Workload(partial(dice.fit, data, buffer, 20), 20),
        "Model critic and actor update": Workload(partial(model_sac.fit, data, holdout, zeta), 10),
        "Evaluation": Workload(partial(mbpo.evaluate_policy, networks["agent"].make_eval_policy, env, Path(), 0)),
    }
    return {(name, PROJECT): workload for name, workload in result.items()}


PARTS = {
    "sac": make_sac_workloads,
    "model": make_fit_workloads,
    "rollouts": make_rollout_workloads,
    "plan": make_plan_workloads,
    "p2p": make_p2p_workloads,
}


def make_reference_workload(args: Any, size: int = 2048) -> Workload:
    """A matrix multiplication that is large enough to reach the device's peak rate, with the scripts' BLAS library."""
    x, y, out = torch.randn(3, size, size, device=mbpo.get_device(args), dtype=getattr(torch, args.precision))
    multiply = mbpo.compile_function(partial(torch.mm, x, y, out=out), replace(args, compile=False))
    return repeat_workload(Workload(multiply), 3)


def count_matmul_flops(workload: Workload) -> float:
    """Return the floating-point operations of one unit's matrix multiplications. CUDA graphs would hide them."""
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        workload.function()
    return counter.get_total_flops() / workload.unit_count


def print_timings(all_workloads: Workloads, args: Any, round_count: int) -> None:
    """Warm up and time `all_workloads`, which include REFERENCE_NAME, and print the CSV table."""
    device = mbpo.get_device(args)
    names = [name for name, implementation in all_workloads if implementation == PROJECT]
    counted_names = names if device.type == "cpu" else [REFERENCE_NAME]
    flops = {name: count_matmul_flops(all_workloads[name, PROJECT]) for name in counted_names}
    for name in names:
        all_workloads[name, PROJECT].function()  # compiles
    times: dict[tuple[str, str], list[float]] = {key: [] for key in all_workloads}
    for _ in range(round_count):
        for key, workload in all_workloads.items():
            times[key].append(measure_milliseconds(workload, device))

    peak_flops_per_ms = flops[REFERENCE_NAME] / statistics.median(times[REFERENCE_NAME, PROJECT])
    print(f"{format_header(args)}, {round_count} rounds, {peak_flops_per_ms / 1e6:.0f} GFLOP/s")
    print("workload,median_ms,matmul_efficiency,baseline,median_speed_up,min_speed_up,max_speed_up")
    for name in names:
        median_ms = statistics.median(times[name, PROJECT])
        efficiency = f"{flops[name] / median_ms / peak_flops_per_ms:.2f}" if name in flops else ""
        comparisons = [
            [implementation, *summarize_ratios(baseline_times, times[name, PROJECT])]
            for (baseline_name, implementation), baseline_times in times.items()
            if implementation != PROJECT and baseline_name == name.partition(", ")[0]
        ]
        for cells in comparisons or [[""] * 4]:
            print(f'"{name}"', f"{median_ms:.2f}", efficiency, *cells, sep=",")


def main(
    env_id: str = "HalfCheetah-v4",
    num_threads: int | None = None,
    precision: Literal["auto", "float32", "bfloat16"] = "auto",
    rounds: int = 3,
    parts: tuple[Literal["sac", "model", "rollouts", "plan", "p2p"], ...] | None = None,
    baselines: bool = True,
) -> None:
    """Print a CSV table. A speed-up is a baseline's time over this project's, within a round.

    matmul_efficiency is the FLOP rate of a workload's matrix multiplications, over that of one large multiplication.

    Args:
        env_id: the task, whose preset gives the sizes
        num_threads: CPU threads (None: torch's default)
        precision: this project's; the baselines use float32
        rounds: timings per workload
        parts: the parts to time (None: all)
        baselines: also time mbrl-lib and SBX, which `make speed` installs, and use MBPO's published sizes
    """
    if num_threads and sys.platform == "linux":  # JAX has no thread setting, and uses every core in the affinity mask
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:num_threads])
    if baselines:
        require_baselines()
    baseline_module = import_module("benchmarks.speed.baselines") if baselines else None
    sizes = get_equal_work_flags(env_id) if baselines else {}
    args = configure_benchmark(env_id, num_threads=num_threads, precision=precision, **sizes)
    buffer = collect_random_transitions(args)
    all_workloads: Workloads = {}
    for part in parts or PARTS:
        all_workloads |= PARTS[part](args, buffer, baseline_module)
    all_workloads[REFERENCE_NAME, PROJECT] = make_reference_workload(args)
    print_timings(all_workloads, args, rounds)


if __name__ == "__main__":
    tyro.cli(main)
