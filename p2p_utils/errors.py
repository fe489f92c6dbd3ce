"""The error type and the diagnostics that both commands share."""

import sys


class UsageError(Exception):
    """Invalid input that the user can correct. The commands print it without a traceback."""


def print_notice(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
