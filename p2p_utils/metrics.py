"""Read the quantity that the figure draws: a CSV column or a TensorBoard tag, against steps or wall-clock time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from p2p_utils.curves import RETURN_COLUMN, Curve, read_curve, read_rows
from p2p_utils.errors import UsageError, print_notice
from p2p_utils.events import read_scalars
from p2p_utils.runs import Run
from p2p_utils.variants import Variant

XAxis = Literal["steps", "time"]
RETURN_TAG = "eval/return"


class Series(NamedTuple):
    steps: np.ndarray
    x: np.ndarray
    """the steps, or the wall-clock hours"""
    y: np.ndarray


@dataclass
class Metric:
    name: str
    x_axis: XAxis
    series_by_path: dict[Path, Series]
    """by `Run.path`, for the runs that have the metric"""

    def get_series(self, runs: list[Run]) -> list[Series]:
        return [self.series_by_path[run.path] for run in runs if run.path in self.series_by_path]


def read_values(run: Run, name: str) -> tuple[Curve, set[str]]:
    """Return the values of the metric `name`, if the run has it, and the names of the metrics that were searched."""
    column = RETURN_COLUMN if name == RETURN_TAG else name
    header, _ = read_rows(run.path)
    if column in header:
        return read_curve(run.path, column=column), set(header)
    scalars = {} if run.settings is None else read_scalars(run.path.parent)
    return scalars.get(name, {}), {*header, *scalars}


def make_series(run: Run, values: Curve, x_axis: XAxis) -> Series:
    """Values after the last evaluation are dropped. Times between evaluations are interpolated."""
    last_step = run.last_step
    steps = sorted(step for step in values if step <= last_step)
    x = np.array(steps, float)
    if x_axis == "time":  # Unlike the events' timestamps, wall_seconds excludes the time before a resume.
        seconds = {0: 0.0} | read_curve(run.path, column="wall_seconds")
        x = np.interp(steps, list(seconds), list(seconds.values())) / 3600
    return Series(np.array(steps), x, np.array([values[step] for step in steps]))


def read_metric(runs: list[Run], name: str, x_axis: XAxis) -> Metric:
    series_by_path = {}
    available_names: set[str] = set()
    for run in tqdm(runs, f"Reading {name}", unit="run", delay=1, leave=False):
        values, names = read_values(run, name)
        available_names |= names
        series = make_series(run, values, x_axis)
        if len(series.steps):
            series_by_path[run.path] = series
    if name in available_names and not series_by_path:
        raise UsageError(f"--metric {name} has no value before a run's last evaluation")
    if not series_by_path:
        raise UsageError(f"no run has --metric {name}. Available: {', '.join(sorted(available_names - {'step', ''}))}")
    if omitted_paths := [run.path for run in runs if run.path not in series_by_path]:
        print_notice(f"warning: {len(omitted_paths)} of {len(runs)} runs have no {name}, such as {omitted_paths[0]}")
    return Metric(name, x_axis, series_by_path)


def compute_mean_series(variant: Variant, metric: Metric) -> Series:
    """Average x and y over the steps that all runs span. Interpolate, because episodes end at different steps."""
    all_series = metric.get_series(variant.runs)
    first_step = max(series.steps[0] for series in all_series)
    last_step = min(variant.steps[-1], *(series.steps[-1] for series in all_series))
    steps = np.unique(np.concatenate([series.steps for series in all_series]))
    steps = steps[(first_step <= steps) & (steps <= last_step)]
    x = np.mean([np.interp(steps, series.steps, series.x) for series in all_series], axis=0)
    y = np.mean([np.interp(steps, series.steps, series.y) for series in all_series], axis=0)
    return Series(steps, x, y)
