"""What of the log reaches the terminal."""

import logging
import sys

# Pass as `extra=` to write a line to the run's log only.
FILE_ONLY = {"file_only": True}


class ConsoleHandler(logging.Handler):
    """Bare messages on stdout; warnings and errors, marked as such, on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        # The streams are looked up each time, because a progress bar replaces them while it shows.
        try:
            if record.levelno < logging.WARNING:
                print(self.format(record), flush=True)
            else:
                print(f"{record.levelname.title()}: {self.format(record)}", file=sys.stderr)
        except OSError:
            self.handleError(record)
