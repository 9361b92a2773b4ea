"""Calling a function in a forked process, so that nothing it does or leaks reaches the caller."""

import faulthandler
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TypeVar

from runner.system import signals

T = TypeVar("T")


class Died(RuntimeError):
    """The process ended without an answer."""


def isolated(function: Callable[[], T]) -> T:
    """The answer must be small: it waits in a pipe until the process has ended.

    A signal is passed on, and raised here as `Stopped` once the process has saved its work.
    A second Ctrl-C does not wait for that.
    """
    received: list[int] = []
    ours, theirs = multiprocessing.Pipe()

    def stop_once(number: int) -> None:
        # Ctrl-C arrives twice, from the terminal and from the parent.
        signals.listen(received.append)
        signals.stop(number)

    def serve() -> None:
        ours.close()
        signals.listen(stop_once)
        if received:
            stop_once(received[0])
        faulthandler.enable(2)
        threading.Thread(target=_end_with, args=(theirs,), daemon=True).start()
        theirs.send(function())

    process = multiprocessing.get_context("fork").Process(target=serve)
    with signals.handled(received.append), ours, theirs:
        process.start()
        told = False
        while process.is_alive():
            if received.count(signal.SIGINT) > 1:
                process.kill()
            elif received and not told:
                process.terminate()
                told = True
            process.join(0.1)
        code = process.exitcode
        process.close()
        if received:
            raise signals.Stopped(received[0])
        if ours.poll():
            answer: T = ours.recv()
            return answer
    raise Died(_cause(code or 0))


def _end_with(parent: Connection) -> None:
    """The pipe closes however the parent ends."""
    parent.poll(None)
    os._exit(1)


def _cause(code: int) -> str:
    if code >= 0:
        return f"The job's process exited with code {code} before it was done."
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    hint = " That is often a lack of memory." if -code == signal.SIGKILL else ""
    return f"The job's process was killed by {name}.{hint}"
