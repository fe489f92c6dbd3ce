"""The figure of learning curves: a panel per task, with each variant's mean and its individual runs."""

import math
import textwrap
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from p2p_utils import published
from p2p_utils.curves import RETURN_COLUMN
from p2p_utils.errors import UsageError
from p2p_utils.metrics import RETURN_TAG, Metric, Series, compute_mean_series
from p2p_utils.variants import Variant

COLOR_COUNT = 10
LINE_STYLES = ("solid", "dashed", "dashdot")
TEXT_WIDTH = 45
LEGEND_FONT_POINTS = 8
LEGEND_LINE_INCHES = 0.17
LEGEND_OFFSET_POINTS = 36  # below the x axis's tick labels and title


def draw_series(axes: Axes, series: Series, **style: Any) -> list[Line2D]:
    return axes.plot(series.x, series.y, marker="o" if len(series.x) == 1 else "", **style)


def draw_variant(axes: Axes, variant: Variant, metric: Metric, label_index: int) -> list[Line2D]:
    """Draw the runs and their mean, and return the mean's line. `label_index` selects the style."""
    style_index, color_index = divmod(label_index, COLOR_COUNT)
    color = f"C{color_index}"
    for runs, run_style in (variant.runs, "solid"), (variant.short_runs, "dotted"):
        for series in metric.get_series(runs):
            draw_series(axes, series, color=color, alpha=0.35, linewidth=0.7, linestyle=run_style)
    return draw_series(
        axes,
        compute_mean_series(variant, metric),
        color=color,
        linewidth=2,
        linestyle=LINE_STYLES[style_index % len(LINE_STYLES)],
        zorder=3,
        label=textwrap.fill(f"{variant.label} (n={len(metric.get_series(variant.runs))})", TEXT_WIDTH),
    )


def draw_published_returns(axes: Axes, task: str, variants: list[Variant]) -> list[Line2D]:
    """Every panel has MBPO's points, up to its last step. One with DHMBPO also has the strongest published agents."""
    last_step = max(run.last_step for variant in variants for run in variant.runs)
    has_dhmbpo = any(variant.label.startswith("dhmbpo") for variant in variants)
    lines = []
    for curves in (published.MBPO, published.DHMBPO, published.MODEL_FREE) if has_dhmbpo else (published.MBPO,):
        if points := [point for point in curves.get_curve(task).items() if point[0] <= last_step]:
            lines += axes.plot(*zip(*points, strict=True), f"k{curves.marker}", zorder=4, label=curves.label)
    return lines


def draw_panel(axes: Axes, task: str, variants: list[Variant], metric: Metric, labels: list[str]) -> int:
    """Return the number of text lines in the legend. A variant's index in `labels` selects its style in every panel."""
    handles = []
    for variant in variants:
        handles += draw_variant(axes, variant, metric, labels.index(variant.label))
    is_return = metric.name in (RETURN_COLUMN, RETURN_TAG)
    axes.set(title=textwrap.fill(task, TEXT_WIDTH), ylabel="Return" if is_return else metric.name)
    if metric.x_axis == "time":
        axes.set_xlabel("Wall-clock hours")
    else:
        axes.set_xlabel("Environment steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if is_return:
            handles += draw_published_returns(axes, task, variants)
    entries = [str(handle.get_label()) for handle in handles]
    axes.legend(
        handles,
        entries,
        fontsize=LEGEND_FONT_POINTS,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=LEGEND_OFFSET_POINTS / LEGEND_FONT_POINTS,
    )
    return sum(len(entry.splitlines()) for entry in entries)


@matplotlib.rc_context({"text.parse_math": False})  # A label may contain dollar signs.
def draw_figure(variants_by_task: dict[str, list[Variant]], metric: Metric) -> Figure:
    """Variants and tasks that do not have `metric` are omitted."""
    labels = sorted({variant.label for variants in variants_by_task.values() for variant in variants})
    panels = {
        task: drawn_variants
        for task, variants in variants_by_task.items()
        if (drawn_variants := [variant for variant in variants if metric.get_series(variant.runs)])
    }
    if not panels:
        raise UsageError(f"only runs that are excluded from the means have --metric {metric.name}")
    column_count = min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure(layout="constrained")
    legend_line_counts = [
        draw_panel(figure.add_subplot(row_count, column_count, panel_number), task, variants, metric, labels)
        for panel_number, (task, variants) in enumerate(panels.items(), start=1)
    ]
    panel_scale = 1.5 if column_count == 1 else 1.0
    row_inches = 3.2 * panel_scale + LEGEND_LINE_INCHES * max(legend_line_counts)
    figure.set_size_inches(4.2 * panel_scale * column_count, row_inches * row_count)
    return figure
