"""Keep the exporter's libraries off the console."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr


@contextmanager
def silence_libraries() -> Iterator[None]:
    """Turn off logging, warnings and stderr for the whole process, until the block ends.

    The libraries warn about their own internals, and torch prints partial graphs when it fails.
    """
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
