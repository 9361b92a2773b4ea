"""Tell whether other jobs under the same `output_root` are at work on this machine."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

NOTE = "Other jobs ran on this machine while the latencies were taken, so they may be too high."


def _folder(output_root: Path) -> Path:
    return output_root / ".running" / socket.gethostname()


@contextmanager
def at_work(output_root: Path) -> Iterator[None]:
    """Be seen by the others. The system frees the lock when its process dies."""
    marker = _folder(output_root).absolute() / str(os.getpid())
    with ExitStack() as stack:
        # Under a read-only `output_root`, a job works unseen.
        with suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(marker).acquire()
            stack.callback(marker.unlink, missing_ok=True)
            stack.enter_context(lock)
        yield


def others_at_work(output_root: Path) -> bool:
    # In a sweep, the job's parent has a marker too: its imports take a core.
    own = {str(os.getpid()), str(os.getppid())}
    for marker in _folder(output_root).glob("*"):
        try:
            if marker.name not in own:
                with FileLock(marker, timeout=0):
                    pass
        except Timeout:
            return True
        except OSError:
            continue
    return False
