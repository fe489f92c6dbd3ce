"""Measure time and memory, and format the results."""

import resource
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import mbpo


class Workload(NamedTuple):
    function: Callable[[], object]
    unit_count: int = 1  # units of work per call, such as updates or plans


def repeat_workload(workload: Workload, count: int) -> Workload:
    return Workload(lambda: [workload.function() for _ in range(count)], count * workload.unit_count)


def measure_milliseconds(workload: Workload, device: torch.device) -> float:
    """Call the workload once, and return its wall time per unit."""
    start_time = time.perf_counter()
    workload.function()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start_time) / workload.unit_count


def get_peak_gigabytes() -> float:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9  # Linux reports KiB


def summarize_ratios(numerators: list[float], denominators: list[float]) -> list[str]:
    """Return CSV cells with the median, the minimum and the maximum of the elementwise ratios."""
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    return [f"{summarize(ratios):.2f}" for summarize in (statistics.median, min, max)]


def format_header(args: Any) -> str:
    """Return a CSV comment that records the conditions of a measurement. `args` is from `configure_runtime`."""
    is_cuda = mbpo.get_device(args).type == "cuda"
    hardware = torch.cuda.get_device_name() if is_cuda else torch.cpu.get_capabilities()["cpu_name"]
    conditions = [args.env_id, hardware, f"{torch.get_num_threads()} threads", args.precision]
    return f"# {', '.join(conditions)}, torch {torch.__version__}"
