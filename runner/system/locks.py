"""Locks between processes. The system frees one when its process dies."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from runner.errors import UserError

log = logging.getLogger(__name__)


@contextmanager
def held(path: Path, holder: str, *, refusal: str | None = None) -> Iterator[None]:
    """Wait for `holder`, and say so; or with `refusal`, raise that instead."""
    lock = FileLock(path)
    try:
        # A process that was just killed needs a moment to go.
        lock.acquire(timeout=1 if refusal else 0)
    except Timeout:
        if refusal:
            raise UserError(refusal) from None
        log.info("Waiting for %s", holder)
        lock.acquire(poll_interval=0.2)
    try:
        yield
    finally:
        lock.release()
