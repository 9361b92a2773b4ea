"""Call a function in a forked process, so that nothing it does or leaks reaches the caller."""

import faulthandler
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

from runner.system import signals

T = TypeVar("T")


class JobDied(RuntimeError):
    """The process ended without an answer."""


def call_in_fork(function: Callable[[], T]) -> T:
    """Call `function` in a forked process, and return its answer or raise `JobDied`.

    The answer must be small: it waits in a pipe until the process has ended.
    A signal is passed on, and raised here as `Stopped` once the process has saved its work.
    A second Ctrl-C does not wait for that.
    """
    received: list[int] = []
    parent_end, child_end = multiprocessing.Pipe()

    def stop_once(number: int) -> None:
        # Ctrl-C arrives twice, from the terminal and from the parent.
        signals.listen(received.append)
        signals.stop(number)

    def in_child() -> None:
        parent_end.close()
        signals.listen(stop_once)
        if received:
            stop_once(received[0])
        faulthandler.enable(2)
        threading.Thread(target=_exit_with_parent, args=(child_end,), daemon=True).start()
        child_end.send(function())

    process = multiprocessing.get_context("fork").Process(target=in_child)
    with signals.handled(received.append), parent_end, child_end:
        process.start()
        _wait(process, received)
        exit_code = process.exitcode or 0
        process.close()
        if received:
            raise signals.Stopped(received[0])
        if parent_end.poll():
            answer: T = parent_end.recv()
            return answer
    raise JobDied(_describe_death(exit_code))


def _wait(process: BaseProcess, received: list[int]) -> None:
    """Wait for the process to end, and pass on the signals that appear in `received`."""
    asked_to_stop = False
    while process.is_alive():
        if received.count(signal.SIGINT) > 1:
            process.kill()
        elif received and not asked_to_stop:
            process.terminate()
            asked_to_stop = True
        process.join(0.1)


def _exit_with_parent(parent: Connection) -> None:
    """Exit when the pipe closes, which it does however the parent ends."""
    parent.poll(None)
    os._exit(1)


def _describe_death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"The job's process exited with code {exit_code} before it was done."
    number = -exit_code
    names = {known.value: known.name for known in signal.Signals}
    message = f"The job's process was killed by {names.get(number, f'signal {number}')}."
    if number == signal.SIGKILL:
        message += " That is often a lack of memory."
    return message
