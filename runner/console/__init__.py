"""Print messages and the log on the terminal, with users' text made harmless."""

import logging
import sys

from runner.console.text import escape_controls

# Pass as `extra=` to write a line to the run's log only.
FILE_ONLY = {"file_only": True}

# The streams are looked up at each call, because a progress bar replaces them while it shows.


def print_message(text: str = "") -> None:
    """Print `text` on stdout, with its control characters escaped."""
    print(escape_controls(text), flush=True)


def print_error(text: str) -> None:
    """Print `text` on stderr, with its control characters escaped."""
    print(escape_controls(text), file=sys.stderr)


class ConsoleHandler(logging.Handler):
    """Print bare messages on stdout, and warnings and errors, marked as such, on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        message = self.format(record)
        try:
            if record.levelno < logging.WARNING:
                print_message(message)
            else:
                print_error(f"{record.levelname.title()}: {message}")
        except OSError:
            self.handleError(record)
