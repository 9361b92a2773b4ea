"""SIGTERM and SIGINT end the process with 143 and 130, at once or at a safe point."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Stopped(SystemExit):
    """A signal stopped the run. It is no failure: the same command continues it."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def stop(number: int) -> None:
    raise Stopped(number)


def listen(handler: Callable[[int], None]) -> None:
    """Call `handler` on either signal. Python allows that in the main thread only."""
    if threading.current_thread() is threading.main_thread():
        for number in SIGNALS:
            signal.signal(number, lambda number, _: handler(number))


@contextmanager
def handled(handler: Callable[[int], None] | None = None) -> Iterator[None]:
    """Listen within the block, and put the earlier handlers back after it."""
    before = {number: signal.getsignal(number) for number in SIGNALS}
    if handler:
        listen(handler)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, earlier in before.items():
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
