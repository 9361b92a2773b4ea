"""See the paths that `os.stat` does not find, for which Python raises no audit event.

`os.path.exists`, `isfile` and `isdir`, and their `Path` methods, all go through `os.stat`.
"""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

Listener = Callable[[Any, FrameType], None]

_real_stat = os.stat
_listeners: list[Listener] = []


def listen(listener: Listener) -> None:
    """Call `listener` with each path that is not found, and the frame that asked for it."""
    _listeners.append(listener)
    # Callers such as `shutil` look a function up in these sets before they use its options.
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if _real_stat in supported:
            supported.add(_stat)
    os.stat = _stat


def stop_listening(listener: Listener) -> None:
    _listeners.remove(listener)
    if not _listeners and os.stat is _stat:
        os.stat = _real_stat


def _stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
    try:
        return _real_stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
    except FileNotFoundError:
        if dir_fd is None and _listeners:
            _listeners[-1](path, sys._getframe(1))
        raise
