"""Draw the learning curves of the runs under some directories, and print a table of their returns.

p2p-plot runs --baseline mbpo --output curves.pdf

p2p-plot runs --metric model/holdout_error --x-axis time
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from p2p_utils.errors import UsageError, exit_on_usage_error, print_notice
from p2p_utils.figure import draw_figure
from p2p_utils.files import check_figure_path, save_figure
from p2p_utils.metrics import RETURN_TAG, XAxis, read_metric
from p2p_utils.runs import find_runs, make_label
from p2p_utils.table import format_table
from p2p_utils.variants import SAC_SETTINGS, Variant, group_runs

DEFAULT_BASELINE = "mbpo"
SAC_FLAG = make_label("", SAC_SETTINGS)


@dataclass
class Args:
    directories: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs"),)
    """searched recursively for run directories, and for ENV_ID/NAME/seedN.csv"""
    output: Annotated[Path, tyro.conf.arg(aliases=["--picture"])] = Path("curves.png")
    """the figure's path; its extension selects the format"""
    baseline: str | None = None
    """the variant that the others are compared with, as the table names it (None: mbpo, if there is one)"""
    metric: str = RETURN_TAG
    """the TensorBoard tag or the column of progress.csv that the figure draws; the table always gives returns"""
    x_axis: XAxis = "steps"
    """environment steps, or wall-clock time"""


def choose_default_baseline(labels: list[str]) -> str | None:
    """Return the label of MBPO, which includes its flags if the SAC baseline or another variant of it is present."""
    if DEFAULT_BASELINE in labels:
        return DEFAULT_BASELINE
    candidates = [label for label in labels if label.startswith(f"{DEFAULT_BASELINE} ") and SAC_FLAG not in label]
    if not candidates:
        print_notice(f"No variant is {DEFAULT_BASELINE}: to compare with another, add --baseline {labels[0]!r}.")
    elif len(candidates) > 1:
        print_notice(f"Several variants are {DEFAULT_BASELINE}: to compare with one, add --baseline {candidates[0]!r}.")
    return candidates[0] if len(candidates) == 1 else None


def choose_baseline(requested_label: str | None, variants_by_task: dict[str, list[Variant]]) -> str | None:
    labels = sorted({variant.label for variants in variants_by_task.values() for variant in variants})
    if requested_label is None:
        return choose_default_baseline(labels) if len(labels) > 1 else None
    if requested_label not in labels:
        raise UsageError(f"--baseline {requested_label!r} is not one of the variants: {', '.join(map(repr, labels))}")
    return requested_label


def plot_runs(args: Args) -> None:
    check_figure_path(args.output)
    runs = find_runs(args.directories)
    metric = read_metric(runs, args.metric, args.x_axis)
    variants_by_task = group_runs(runs)
    print(format_table(variants_by_task, choose_baseline(args.baseline, variants_by_task)))
    save_figure(draw_figure(variants_by_task, metric), args.output)


def main(arguments: list[str] | None = None) -> None:
    with exit_on_usage_error():
        plot_runs(tyro.cli(Args, args=arguments, prog="p2p-plot", description=__doc__))


if __name__ == "__main__":
    main()
