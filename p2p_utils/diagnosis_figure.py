"""The figure of p2p-diagnose: open-loop errors, the ranking of errors and, for a single run, one trajectory."""

import math

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import PercentFormatter

from p2p_utils.errors import UsageError
from p2p_utils.model_quality import Diagnosis, Trajectory

BIN_COUNT = 10
COLUMN_COUNT = 4
MAX_LEGEND_RUNS = 10
RANKING_COLORS = {"Predicted noise": "purple", "Disagreement": "teal", "Error predictor": "goldenrod"}


def draw_open_loop_errors(axes: Axes, diagnoses: dict[str, Diagnosis], max_error: float) -> None:
    for name, diagnosis in diagnoses.items():
        errors = diagnosis.open_loop_errors
        horizon = diagnosis.find_longest_horizon(max_error)
        label = f"{name}: {f'H = {horizon}' if horizon else 'no horizon'}" if len(diagnoses) <= MAX_LEGEND_RUNS else ""
        axes.plot(list(errors), list(errors.values()), "o-", markevery=[horizon - 1] if horizon else [], label=label)
    axes.axhline(max_error, color="0.5", linestyle="dashed", label=f"Threshold, {max_error:.0%}")
    axes.set(title="Open-loop error", xlabel="Horizon H, in steps", ylabel="Error / true change of state")
    first_errors = [diagnosis.open_loop_errors[1] for diagnosis in diagnoses.values()]
    axes.set_ylim(0, min(axes.get_ylim()[1], 5 * max(max_error, *first_errors)))  # later errors can diverge
    axes.locator_params("x", integer=True)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def draw_rankings(axes: Axes, diagnoses: dict[str, Diagnosis]) -> None:
    """A line rises if its estimate ranks the true errors, and is flat if it is uninformative."""
    percentiles = 100 * (np.arange(BIN_COUNT) + 0.5) / BIN_COUNT
    for name, color in RANKING_COLORS.items():
        rankings = [diagnosis.rankings[name] for diagnosis in diagnoses.values() if name in diagnosis.rankings]
        lines = []
        for estimates, errors in rankings:
            bins = np.array_split(errors[estimates.argsort()] / errors.mean(), BIN_COUNT)
            lines += axes.plot(percentiles, list(map(np.mean, bins)), ".-", color=color)
        if lines:
            correlation = np.mean([ranking.compute_correlation() for ranking in rankings])
            lines[0].set_label(f"{name}: rank correlation {correlation:.2f}")
    axes.set(title="Ranking of one-step errors", xlabel="Percentile of the estimate", ylabel="True error / its mean")
    axes.set_ylim(bottom=0)


def draw_trajectory(figure: SubFigure, trajectory: Trajectory, columns: list[int]) -> None:
    """Column 0 of `trajectory` is the reward, and the others are the observation's dimensions."""
    horizons = np.arange(1, len(trajectory.true_values) + 1)
    for panel_number, column in enumerate(columns, start=1):
        axes = figure.add_subplot(math.ceil(len(columns) / COLUMN_COUNT), COLUMN_COUNT, panel_number)
        particles = trajectory.particles[..., column]
        axes.plot(horizons, trajectory.true_values[:, column], "k.-", markersize=3, label="True")
        axes.plot(horizons, particles.mean(1), color="C3", label="The model's mean")
        bounds = np.quantile(particles, [0.05, 0.95], axis=1)
        axes.fill_between(horizons, *bounds, color="C3", alpha=0.2, linewidth=0, label="90% of the model's samples")
        axes.set_title(f"obs[{column - 1}]" if column else "Reward", fontsize=9)
        axes.locator_params("x", integer=True)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("Steps of open-loop prediction, with the real actions", fontsize=10)


def select_columns(trajectory: Trajectory, dims: tuple[int, ...]) -> list[int]:
    """Return the columns of the reward and of `dims`, by default 11 evenly spaced dimensions."""
    obs_dim = trajectory.true_values.shape[1] - 1
    if not all(0 <= dim < obs_dim for dim in dims):
        raise UsageError(f"--dims must be from 0 to {obs_dim - 1}, the last index of the run's observation")
    return [0, *(dim + 1 for dim in dims or np.linspace(0, obs_dim - 1, min(obs_dim, 11)).round().astype(int))]


@matplotlib.rc_context({"text.parse_math": False})  # A run's path may contain dollar signs.
def draw_diagnoses(diagnoses: dict[str, Diagnosis], max_error: float, dims: tuple[int, ...]) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    summary: Figure | SubFigure = figure
    if len(diagnoses) == 1:
        [diagnosis] = diagnoses.values()
        columns = select_columns(diagnosis.trajectory, dims)
        heights = 4.2, 0.6 + 1.6 * math.ceil(len(columns) / COLUMN_COUNT)
        figure.set_figheight(sum(heights))
        grid = figure.add_gridspec(2, 1, height_ratios=heights)
        summary = figure.add_subfigure(grid[0])
        draw_trajectory(figure.add_subfigure(grid[1]), diagnosis.trajectory, columns)
    error_axes, ranking_axes = summary.subplots(1, 2)
    draw_open_loop_errors(error_axes, diagnoses, max_error)
    draw_rankings(ranking_axes, diagnoses)
    for axes in error_axes, ranking_axes:
        axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=4.5)
    return figure
