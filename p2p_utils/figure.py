"""The figure of learning curves: a panel per task, with each variant's mean and its individual runs."""

import math
import re
import textwrap

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from p2p_utils.variants import Variant

# MBPO's mean returns on the v2 tasks, from its authors' result files in the history of facebookresearch/svg.
PUBLISHED_STEPS = (6000, 10_000, 15_000, 20_000, 30_000, 50_000, 100_000)
PUBLISHED_RETURNS = {
    "Hopper": (167, 328, 458, 529, 697, 1700, 3315),
    "Walker2d": (93, 214, 352, 418, 480, 836, 3476),
    "HalfCheetah": (691, 1769, 3214, 4277, 5842, 7948, 9563),
    "Ant": (121, 337, 622, 683, 747, 782, 1456),
    "Humanoid": (116, 220, 308, 353, 381, 398, 644),
}
COLOR_COUNT = 10
LINE_STYLES = ("solid", "dashed", "dashdot")
TEXT_WIDTH = 45


def draw_panel(axes: Axes, task: str, variants: list[Variant], labels: list[str]) -> None:
    """A variant's index in `labels` selects its style, which is thus the same in every panel."""
    handles = []
    for variant in variants:
        style_index, color_index = divmod(labels.index(variant.label), COLOR_COUNT)
        color = f"C{color_index}"
        for runs, run_style in (variant.runs, "solid"), (variant.short_runs, "dotted"):
            for run in runs:
                axes.plot(*zip(*run.curve.items(), strict=True), color=color, alpha=0.35, lw=0.7, ls=run_style)
        handles += axes.plot(
            variant.steps,
            variant.get_returns(variant.steps).mean(0),
            color=color,
            linewidth=2,
            linestyle=LINE_STYLES[style_index % len(LINE_STYLES)],
            marker="o" if len(variant.steps) == 1 else "",
            zorder=3,
            label=textwrap.fill(f"{variant.label} (n={len(variant.runs)})", TEXT_WIDTH),
        )
    last_step = max(variant.steps[-1] for variant in variants)
    published_returns = PUBLISHED_RETURNS.get(re.sub(r"-v\d+$", "", task), ())
    points = [point for point in zip(PUBLISHED_STEPS, published_returns, strict=False) if point[0] <= last_step]
    if points:
        handles += axes.plot(*zip(*points, strict=True), "kx", zorder=4, label="MBPO, published on v2")
    axes.set(title=textwrap.fill(task, TEXT_WIDTH), xlabel="Environment steps", ylabel="Return")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.legend(handles, [handle.get_label() for handle in handles], fontsize=8)


@matplotlib.rc_context({"text.parse_math": False})  # A label may contain dollar signs.
def draw_figure(variants_by_task: dict[str, list[Variant]]) -> Figure:
    labels = sorted({variant.label for variants in variants_by_task.values() for variant in variants})
    column_count = min(len(variants_by_task), 3)
    row_count = math.ceil(len(variants_by_task) / column_count)
    panel_scale = 1.5 if column_count == 1 else 1.0
    figure = Figure(figsize=(4.2 * panel_scale * column_count, 3.2 * panel_scale * row_count), layout="constrained")
    for panel_number, (task, variants) in enumerate(variants_by_task.items(), start=1):
        draw_panel(figure.add_subplot(row_count, column_count, panel_number), task, variants, labels)
    return figure
