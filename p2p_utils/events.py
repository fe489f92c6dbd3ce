"""Read a run's TensorBoard event files."""

import logging
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_scalars(run_dir: Path | str) -> dict[str, dict[int, float]]:
    """Return every TensorBoard scalar in `run_dir`, by tag and step."""
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It warns of a "TensorFlow restart" for a resumed run.
    events = EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
