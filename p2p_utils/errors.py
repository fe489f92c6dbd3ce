"""The error type and the diagnostics that the commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """Invalid input that the user can correct. The commands print it without a traceback."""


def print_notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def exit_on_usage_error() -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        sys.exit(f"error: {error}")
