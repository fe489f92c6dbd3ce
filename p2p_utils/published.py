"""Mean returns that other authors have published, by task and step."""

import re
from typing import NamedTuple


class PublishedCurves(NamedTuple):
    label: str
    marker: str
    steps: tuple[int, ...]
    returns_by_task: dict[str, tuple[int, ...]]

    def get_curve(self, task: str) -> dict[int, int]:
        """Return the mean at each step, for any version of `task`. It is empty if none is published."""
        return dict(zip(self.steps, self.returns_by_task.get(re.sub(r"-v\d+$", "", task), ()), strict=False))


# From MBPO's result files in the history of facebookresearch/svg.
MBPO = PublishedCurves(
    "MBPO, published on v2",
    "x",
    (6000, 10_000, 15_000, 20_000, 30_000, 50_000, 100_000),
    {
        "Hopper": (167, 328, 458, 529, 697, 1700, 3315),
        "Walker2d": (93, 214, 352, 418, 480, 836, 3476),
        "HalfCheetah": (691, 1769, 3214, 4277, 5842, 7948, 9563),
        "Ant": (121, 337, 622, 683, 747, 782, 1456),
        "Humanoid": (116, 220, 308, 353, 381, 398, 644),
    },
)
# From the result files in 4kubo/erl_lib.
DHMBPO = PublishedCurves(
    "DHMBPO, published",
    "+",
    (20_000, 50_000, 100_000),
    {
        "Hopper": (2101, 3470, 3399),
        "Walker2d": (1486, 4264, 6457),
        "HalfCheetah": (5381, 7356, 9878),
        "Ant": (2393, 4690, 6064),
        "Humanoid": (444, 4077, 5186),
    },
)
# The highest of REDQ, SimbaV2 and XQC at each step, from the result files in dojeon-ai/SimbaV2 and danielpalenicek/xqc.
MODEL_FREE = PublishedCurves(
    "Best model-free agent, published",
    ".",
    (50_000, 100_000),
    {
        "Hopper": (3231, 2927),
        "Walker2d": (2584, 4488),
        "HalfCheetah": (6754, 8597),
        "Ant": (1921, 3942),
        "Humanoid": (580, 3265),
    },
)
