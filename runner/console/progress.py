"""Show the progress of long steps: a bar on a terminal, else a log line now and then."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from runner.console.text import escape_line

T = TypeVar("T")
log = logging.getLogger(__name__)
_SECONDS_PER_LINE = 10.0


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, showing how far along they are."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    if sys.stderr.isatty():
        yield from _with_bar(items, description, total)
    else:
        yield from _with_log_lines(items, description, total)


def _with_bar(items: Iterable[T], description: str, total: int | None) -> Iterable[T]:
    from rich import markup, progress
    from rich.console import Console

    title = markup.escape(escape_line(description))
    return progress.track(items, title, total, transient=True, console=Console(stderr=True))


def _with_log_lines(items: Iterable[T], description: str, total: int | None) -> Iterator[T]:
    out_of = f"/{total}" if total else ""
    last_logged = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if time.monotonic() - last_logged >= _SECONDS_PER_LINE:
            log.info("%s: %d%s", description, done, out_of)
            last_logged = time.monotonic()
