"""Temporary handlers for the signals that stop a sweep."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handle_stop_signals(handler: Callable[[int], object]) -> Iterator[None]:
    """Call `handler` with the signal's number. A signal that is ignored, as under `nohup`, stays ignored."""
    with ExitStack() as stack:
        for signal_number in STOP_SIGNALS:
            if signal.getsignal(signal_number) != signal.SIG_IGN:
                previous_handler = signal.signal(signal_number, lambda number, _: handler(number))
                stack.callback(signal.signal, signal_number, previous_handler)
        yield


def exit_with_signal(signal_number: int) -> None:
    """Raise SystemExit with the shell's exit status for the signal, so that cleanup code runs."""
    sys.exit(128 + signal_number)
