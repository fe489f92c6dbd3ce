"""Time and peak memory at ten times the default rollouts, buffer, candidates and population.

python -m benchmarks.speed.scaling
"""

import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import tyro

import cem_planner
import mbpo
import p2p_mpc
from benchmarks.common import collect_random_transitions, get_dims
from benchmarks.speed import workloads
from benchmarks.speed.config import configure_benchmark, make_script_args
from benchmarks.speed.timing import Workload, get_peak_gigabytes, measure_milliseconds


def scale_rollouts(args: Any, buffer: Any, factor: int) -> Workload:
    args.rollout_batch_size *= factor
    return Workload(partial(workloads.make_rollout_generator(args, buffer).generate_rollouts, 1))


def scale_buffer(args: Any, buffer: Any, factor: int) -> Workload:
    """SAC's updates, whose time should not depend on the size of the buffer that they sample."""
    large_buffer = mbpo.ReplayBuffer(400_000 * factor, *get_dims(buffer), buffer.device)
    workloads.fill_buffer(large_buffer, buffer.storage, large_buffer.capacity)
    return workloads.make_sac_workload(args, large_buffer)


def scale_candidates(args: Any, buffer: Any, factor: int) -> Workload:
    args = make_script_args(p2p_mpc, args, total_timesteps=1, rollout_batch_size=5000)
    args.num_candidates *= factor
    networks = p2p_mpc.build_networks(*get_dims(buffer), args)
    return Workload(partial(workloads.make_planned_rollout_generator(networks, args, buffer).generate_rollouts, 1))


def scale_population(args: Any, buffer: Any, factor: int) -> Workload:
    args = make_script_args(cem_planner, args, plan_horizon=15, population_decay=1)
    args.population_size *= factor
    return workloads.make_plan_workload(args, buffer)


QUANTITIES = {
    "rollouts": scale_rollouts,
    "buffer": scale_buffer,
    "candidates": scale_candidates,
    "population": scale_population,
}


def measure_quantity(quantity: str, factor: int, env_id: str, num_threads: int | None) -> tuple[float, float]:
    """Return the median milliseconds of three calls, and the peak memory of this process in GB."""
    args = configure_benchmark(env_id, num_threads=num_threads)
    buffer = collect_random_transitions(args)
    workload = QUANTITIES[quantity](args, buffer, factor)
    workload.function()  # compiles
    return statistics.median(measure_milliseconds(workload, buffer.device) for _ in range(3)), get_peak_gigabytes()


def main(env_id: str = "HalfCheetah-v4", num_threads: int | None = None) -> None:
    """Print a CSV table, on Linux. Each size runs in a new process, because peak memory is measured per process."""
    print("quantity,time_ratio,default_peak_gb,tenfold_peak_gb", flush=True)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for quantity in QUANTITIES:
            default_ms, default_gb = pool.submit(measure_quantity, quantity, 1, env_id, num_threads).result()
            tenfold_ms, tenfold_gb = pool.submit(measure_quantity, quantity, 10, env_id, num_threads).result()
            print(f"{quantity},{tenfold_ms / default_ms:.2f},{default_gb:.2f},{tenfold_gb:.2f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
