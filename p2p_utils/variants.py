"""Group runs into variants, whose runs are replicates: the same task, script and flags, and different seeds."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from p2p_utils.errors import UsageError, print_notice
from p2p_utils.runs import Run, make_label

# Such a run uses no model, so its label must differ from the script's name even if it is the only variant.
SAC_SETTINGS = {"real-ratio": "1.0"}


@dataclass
class Variant:
    label: str
    runs: list[Run]
    """the replicates in the mean"""
    short_runs: list[Run]
    """the replicates that end too early for the mean"""
    steps: list[int]
    """the steps at which all of `runs` were evaluated"""

    def get_returns(self, steps: list[int]) -> np.ndarray:
        """Shape: [runs, steps]."""
        return np.array([[run.curve[step] for step in steps] for run in self.runs])


def find_distinguishing_keys(all_settings: list[dict[str, str]]) -> list[str]:
    """The keys with several values. A key that a run lacks does not count as another value."""
    values_by_key = defaultdict(set)
    for settings in all_settings:
        for key, value in settings.items():
            values_by_key[key].add(value)
    keys = sorted(key for key, values in values_by_key.items() if len(values) > 1)
    if "paper" not in keys:
        return keys
    # --paper changes many flags. Those whose value follows from it would only lengthen the labels.
    paper_value_count = len({settings.get("paper") for settings in all_settings})
    return [
        key
        for key in keys
        if key in ("paper", "script")
        or len({(settings.get("paper"), settings.get(key)) for settings in all_settings}) > paper_value_count
    ]


def label_runs(name: str, runs: list[Run]) -> dict[str, list[Run]]:
    """Split the runs of one task and `name` by their settings. Bare CSV files are split by their directory."""
    all_settings = [run.settings for run in runs if run.settings is not None]
    keys = find_distinguishing_keys(all_settings)
    if any(SAC_SETTINGS.items() <= settings.items() for settings in all_settings):
        keys = sorted({*keys, *SAC_SETTINGS})
    csv_directories = {run.path.parent for run in runs if run.settings is None}
    runs_by_label = defaultdict(list)
    for run in runs:
        if run.settings is not None:
            label = make_label(name, {key: run.settings.get(key, "unrecorded") for key in keys})
        elif all_settings or len(csv_directories) > 1:
            label = f"{name} ({run.path.parent})"
        else:
            label = name
        runs_by_label[label].append(run)
    return runs_by_label


def remove_duplicate_seeds(runs: list[Run]) -> list[Run]:
    """Keep the longest run of each seed."""
    run_by_seed: dict[int, Run] = {}
    for run in sorted(runs, key=lambda run: -run.last_step):
        kept_run = run_by_seed.setdefault(run.seed, run)
        if kept_run is not run:
            print_notice(f"warning: ignoring {run.path}, which repeats seed {run.seed} of {kept_run.path}")
    return list(run_by_seed.values())


def choose_final_step(runs: list[Run]) -> int:
    """The most common length of the finished runs, or the step that all runs have reached if none is finished."""
    length_counts = Counter(run.last_step for run in runs if run.is_finished)
    if not length_counts:
        return min(run.last_step for run in runs)
    return max(length_counts, key=lambda length: (length_counts[length], length))


def build_variant(task: str, label: str, runs: list[Run]) -> Variant:
    runs = remove_duplicate_seeds(runs)
    final_step = choose_final_step(runs)
    full_runs = [run for run in runs if run.last_step >= final_step]
    short_runs = [run for run in runs if run.last_step < final_step]
    steps = sorted(set.intersection(*(set(run.curve) for run in full_runs)))
    if not steps:
        paths = ", ".join(str(run.path) for run in full_runs)
        raise UsageError(f"the runs of {label} on {task} have no evaluation step in common: {paths}")
    prefix = f"warning: {label} on {task}:"
    for run in short_runs:
        print_notice(f"{prefix} the mean excludes {run.path}, which ends at step {run.last_step:,} of {final_step:,}")
    if not any(run.is_finished for run in runs):
        print_notice(f"{prefix} no run is finished, and the mean ends at step {steps[-1]:,}")
    elif any(run.last_step > steps[-1] for run in full_runs):
        print_notice(f"{prefix} the mean ends at step {steps[-1]:,}, the last that its runs have in common")
    key_sets = [set(run.settings or ()) for run in full_runs]
    if unrecorded_keys := set.union(*key_sets) - set.intersection(*key_sets):
        print_notice(f"{prefix} assuming equal values where a run does not record {', '.join(sorted(unrecorded_keys))}")
    return Variant(label, full_runs, short_runs, steps)


def get_natural_sort_key(label: str) -> list[str | int]:
    """Sorts `k=2` before `k=10`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", label)]


def group_runs(runs: list[Run]) -> dict[str, list[Variant]]:
    """The variants of each task."""
    runs_by_name = defaultdict(list)
    for run in runs:
        runs_by_name[run.task, run.name].append(run)
    variants_by_task = defaultdict(list)
    for task, name in sorted(runs_by_name):
        runs_by_label = label_runs(name, runs_by_name[task, name])
        for label in sorted(runs_by_label, key=get_natural_sort_key):
            variants_by_task[task].append(build_variant(task, label, runs_by_label[label]))
    return dict(variants_by_task)
