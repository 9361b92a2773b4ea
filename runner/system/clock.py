"""The clocks of all timings. They leave out work that a deployed model would not do."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_offsets = {"wall": 0.0, "cpu": 0.0}


def perf_counter() -> float:
    return time.perf_counter() + _offsets["wall"]


def process_time() -> float:
    return time.process_time() + _offsets["cpu"]


@contextmanager
def untimed() -> Iterator[None]:
    """Stop both clocks for the length of the block."""
    wall = perf_counter()
    cpu = process_time()
    try:
        yield
    finally:
        add_time(wall - perf_counter(), cpu - process_time())


def add_time(wall: float, cpu: float) -> None:
    """Count seconds that another process has measured, while these clocks stood still."""
    _offsets["wall"] += wall
    _offsets["cpu"] += cpu
