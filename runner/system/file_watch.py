"""Note which files Python code opens and lists, through the interpreter's audit events.

Each access is also appended to a journal. That is how loader workers and DDP ranks report theirs,
and how they outlast a kill. Readers written in C raise no event.
"""

import hashlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from runner.system import failed_lookups
from runner.system.audit_events import EVENTS, IMPORTER, Kind, absolute, access_of
from runner.system.installed import installed_folders, is_installed

# A file's size and time of change; None if there is no such file.
Stamp = list[int] | None


class Access(NamedTuple):
    """What is known of a path just before its first access of some kind.

    Attributes:
        relative: it was given relative to the working directory.
        sha256: of a file that the run may have written unseen, as `torch.save` does.
    """

    stamp: Stamp = None
    relative: bool = False
    sha256: str | None = None


Accesses = dict[tuple[Kind, str], Access]

_JOURNAL_VARIABLE = "SHRINK_RUNNER_JOURNAL"
# What these read decides no result: source lines for tracebacks, package lists, trackers' stores.
_BYSTANDERS = (
    *("linecache.", "inspect.", "pkgutil.", "importlib.metadata.", "importlib_metadata."),
    *("lightning.pytorch.loggers.", "lightning.fabric.loggers.", "lightning.pytorch.callbacks."),
    *("aim.", "clearml.", "comet_ml.", "git.", "mlflow.", "neptune.", "tensorboard.", "wandb."),
)
# What these look for is no data of the user's: `shutil` searches PATH, and opens by descriptor.
_NO_MISSES = ("runner.", "runner_plugins.", "shutil.")
# The coarsest file systems round a file's time down by this much.
_CLOCK_STEP_NS = 2 * 10**9

_watches: list["FileWatch"] = []
_thread = threading.local()
# A module runs once in a process, so what it read then counts for every later watch too.
_during_imports: Accesses = {}


class FileWatch:
    """The first access of each kind to each path, by this process and those that it starts."""

    def __init__(self) -> None:
        self._accesses: Accesses = dict(_during_imports)
        self._journal: Path | None = None
        self._journal_position = 0
        self._folder = str(Path.cwd())
        self._began_ns = time.time_ns()

    @contextmanager
    def active(self, journal: Path) -> Iterator[None]:
        """Watch for the length of the block, and append to `journal`."""
        _install_hook()
        self.move_to(journal)
        _watches.append(self)
        failed_lookups.listen(_on_failed_lookup)
        try:
            yield
        finally:
            failed_lookups.stop_listening(_on_failed_lookup)
            self._catch_up()
            _watches.remove(self)
            self._journal = None
            os.environ.pop(_JOURNAL_VARIABLE, None)

    def move_to(self, journal: Path) -> None:
        """Go on in another journal, which begins empty."""
        self._catch_up()
        with paused():
            journal.write_bytes(b"")
        self._journal = journal.absolute()
        self._journal_position = 0
        os.environ[_JOURNAL_VARIABLE] = str(self._journal)

    def accesses(self) -> Accesses:
        self._catch_up()
        return dict(self._accesses)

    def _may_have_written_unseen(self, path: str, stamp: list[int]) -> bool:
        if ("write", path) in self._accesses or ("create", path) in self._accesses:
            return False
        return stamp[1] > self._began_ns - _CLOCK_STEP_NS and Path(path).is_file()

    def _add(self, kind: Kind, path: str, access: Access) -> None:
        self._accesses[kind, path] = access
        if self._journal is not None:
            # Mode "a" would bring back a journal that was removed.
            descriptor = os.open(self._journal, os.O_WRONLY | os.O_APPEND)
            with os.fdopen(descriptor, "w", encoding="ascii") as file:
                file.write(json.dumps([kind, path, *access]) + "\n")

    def _catch_up(self) -> None:
        """Take in what other processes have appended."""
        if self._journal is not None:
            accesses, self._journal_position = read_journal(self._journal, self._journal_position)
            self._accesses = accesses | self._accesses


def read_journal(path: Path, position: int = 0) -> tuple[Accesses, int]:
    """Return the accesses from `position` on, and the position after the last whole line."""
    accesses: Accesses = {}
    with paused(), suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(position)
        for line in file:
            if not line.endswith(b"\n"):
                break
            position += len(line)
            with suppress(ValueError, TypeError):
                kind, name, *known = json.loads(line)
                accesses.setdefault((kind, name), Access(*known))
    return accesses, position


def join_parent() -> None:
    """Report to the watch of the process that started this one. A forked one does so already."""
    journal = os.environ.get(_JOURNAL_VARIABLE)
    if journal and not _watches:
        watch = FileWatch()
        watch._journal = Path(journal)
        watch._catch_up()
        _install_hook()
        _watches.append(watch)
        failed_lookups.listen(_on_failed_lookup)


@contextmanager
def paused() -> Iterator[None]:
    """Leave out what this thread does in the block."""
    was_paused = getattr(_thread, "paused", False)
    _thread.paused = True
    try:
        yield
    finally:
        _thread.paused = was_paused


def stamp_of(path: str) -> Stamp:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


@cache
def _install_hook() -> None:
    """Install the hook once: Python can't remove one."""
    installed_folders()
    sys.addaudithook(_on_event)
    if hasattr(os, "register_at_fork"):
        # Else each epoch's workers would report the same files again.
        os.register_at_fork(before=_catch_up_all)


def _catch_up_all() -> None:
    for watch in _watches:
        watch._catch_up()


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in EVENTS or not _watches or getattr(_thread, "paused", False):
        return
    # An error here would be raised from the user's own call. A descriptor gives a TypeError.
    with paused(), suppress(OSError, TypeError, ValueError):
        caller = sys._getframe(1)
        access = access_of(event, arguments, caller)
        if access is not None:
            _note(*access, _is_relative(event, arguments), caller)


def _on_failed_lookup(path: Any, caller: FrameType) -> None:
    if _watches and not getattr(_thread, "paused", False):
        with paused(), suppress(OSError, TypeError, ValueError):
            _note("miss", absolute(path), _is_relative("os.stat", (path,)), caller)


def _is_relative(event: str, arguments: tuple[Any, ...]) -> bool:
    """Whether the event's path starts from the working directory that the run began in."""
    parts = [arguments[0]]
    if event == "glob.glob/2":
        parts.append(arguments[2])
    if any(os.path.isabs(part or ".") for part in parts):  # noqa: PTH117
        return False
    return os.getcwd() == _watches[-1]._folder  # noqa: PTH109


def _note(kind: Kind, path: str, relative: bool, caller: FrameType) -> None:
    unaware = [watch for watch in _watches if (kind, path) not in watch._accesses]
    if is_installed(path + os.sep) or not (unaware or kind == "import"):
        return
    if kind == "miss" and not _is_for_user(caller):
        return
    stamp = stamp_of(path)
    if stamp is None and kind in ("read", "import"):
        if kind == "read":
            _note("miss", path, relative, caller)
        return

    frame: FrameType | None = caller
    while frame is not None and not frame.f_code.co_filename.startswith(IMPORTER):
        is_bystander = f"{frame.f_globals.get('__name__')}.".startswith(_BYSTANDERS)
        if is_bystander and kind in ("read", "list", "miss"):
            return
        frame = frame.f_back

    access = Access(stamp, relative)
    if kind == "read" and stamp and unaware[0]._may_have_written_unseen(path, stamp):
        # The run may write it again. Only its content then tells whether it has changed.
        with Path(path).open("rb") as file:
            access = Access(stamp, relative, hashlib.file_digest(file, "sha256").hexdigest())
    if frame is not None:
        _during_imports[kind, path] = access
    for watch in unaware:
        watch._add(kind, path, access)


def _is_for_user(caller: FrameType) -> bool:
    """Whether the user's code made a call, itself or through a library."""
    frame: FrameType | None = caller
    while frame is not None:
        file = frame.f_code.co_filename
        module = f"{frame.f_globals.get('__name__')}."
        if file.startswith(IMPORTER) or module.startswith(_NO_MISSES):
            return False
        if not (file.startswith("<frozen ") or is_installed(file)):
            return True
        frame = frame.f_back
    return False
