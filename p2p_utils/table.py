"""The Markdown table of each variant's returns, and of their differences from a baseline."""

import math
from collections.abc import Iterable

import numpy as np

from p2p_utils.intervals import compute_mean_and_margin, estimate_contrast, format_mean_and_margin
from p2p_utils.variants import Variant


def format_estimate(mean: float, margin: float, sign: str = "") -> str:
    """Three significant digits, and up to three more decimals where `margin` would otherwise print as zero."""
    magnitude = np.nanmax([abs(mean), margin])
    decimal_count = max(2 - math.floor(math.log10(magnitude)), 0) if magnitude else 0
    if margin >= 10 ** -(decimal_count + 3):
        decimal_count = max(decimal_count, -math.floor(math.log10(margin)))
    return format_mean_and_margin(mean, margin, f"{sign},.{decimal_count}f")


def compute_scores(variant: Variant, steps: list[int]) -> list[np.ndarray]:
    """Each run's return at the last of `steps`, and its mean return over them."""
    returns = variant.get_returns(steps)
    return [returns[:, -1], returns.mean(1)]


def format_comparison(variant: Variant, baseline: Variant | None) -> list[str]:
    """Compare the scores over the steps that both variants have."""
    if baseline is None or baseline is variant:
        return ["", ""]
    steps = sorted(set(variant.steps) & set(baseline.steps))
    if not steps:
        return ["no common step", "no common step"]
    suffix = "" if variant.steps == baseline.steps else f" (common steps, to {steps[-1]:,})"
    score_pairs = zip(compute_scores(variant, steps), compute_scores(baseline, steps), strict=True)
    contrasts = [estimate_contrast(pair, [1, -1]) for pair in score_pairs]
    return [format_estimate(contrast.mean, contrast.margin, sign="+") + suffix for contrast in contrasts]


def format_row(cells: list[str]) -> str:
    return "| " + " | ".join(" ".join(cell.splitlines()).replace("|", r"\|") for cell in cells) + " |"


def format_markdown_table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(map(format_row, [header, ["---"] * len(header), *rows]))


def format_table(variants_by_task: dict[str, list[Variant]], baseline_label: str | None) -> str:
    header = ["Task", "Variant", "Runs", "Step", "Final return, ± 95%", "Mean over the curve"]
    if baseline_label is not None:
        header += [f"Final return vs. {baseline_label}", f"Mean vs. {baseline_label}"]
    rows = []
    for task, variants in variants_by_task.items():
        baseline = next((variant for variant in variants if variant.label == baseline_label), None)
        for variant in variants:
            row = [task, variant.label, str(len(variant.runs)), f"{variant.steps[-1]:,}"]
            for scores in compute_scores(variant, variant.steps):
                mean, margin = compute_mean_and_margin(scores)
                row.append(format_estimate(float(mean), float(margin)))
            if baseline_label is not None:
                row += format_comparison(variant, baseline)
            rows.append(row)
    return format_markdown_table(header, rows)
