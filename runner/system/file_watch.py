"""Note which files Python code opens and lists, through the interpreter's audit events.

Each access is also appended to a journal. That is how loader workers and DDP ranks report theirs,
and how they outlast a kill. Readers written in C raise no event.
"""

import glob
import hashlib
import json
import os
import site
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

from runner.system import failed_lookups

# "create" is a write to a path that was not there. The path of a "list" is a glob pattern.
# A "miss" is a path that the user's code looked for and did not find.
Kind = Literal["read", "import", "list", "write", "create", "miss"]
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
SHARED_MEMORY = "/dev/shm"

_JOURNAL_VARIABLE = "SHRINK_RUNNER_JOURNAL"
_SYSTEM = (
    *("/dev", "/etc", "/lib", "/proc", "/sys", "/usr/bin", "/usr/lib", "/usr/local/cuda"),
    *("/usr/share/fonts", "/usr/share/zoneinfo"),
)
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
_IMPORTER = "<frozen importlib._bootstrap"
_LISTINGS = ("os.listdir", "os.scandir")
_GLOBS = ("glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob")
_CREATIONS = ("os.mkdir", "os.rename", "tempfile.mkstemp")
_EVENTS = frozenset(("open", *_LISTINGS, *_GLOBS, *_CREATIONS))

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


def is_installed(path: str) -> bool:
    """Whether an absolute path belongs to Python, an installed library or the system."""
    if f"{os.sep}site-packages{os.sep}" in path:
        return True
    return path.startswith(_installed_folders()) and not path.startswith(SHARED_MEMORY + os.sep)


@cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [site.getusersitepackages(), *_SYSTEM]
    return tuple(folder + os.sep for folder in folders)


@cache
def _install_hook() -> None:
    """Install the hook once: Python can't remove one."""
    _installed_folders()
    sys.addaudithook(_on_event)
    if hasattr(os, "register_at_fork"):
        # Else each epoch's workers would report the same files again.
        os.register_at_fork(before=_catch_up_all)


def _catch_up_all() -> None:
    for watch in _watches:
        watch._catch_up()


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _watches or getattr(_thread, "paused", False):
        return
    # An error here would be raised from the user's own call. A descriptor gives a TypeError.
    with paused(), suppress(OSError, TypeError, ValueError):
        caller = sys._getframe(1)
        access = _access(event, arguments, caller)
        if access is not None:
            _note(*access, _is_relative(event, arguments), caller)


def _on_failed_lookup(path: Any, caller: FrameType) -> None:
    if _watches and not getattr(_thread, "paused", False):
        with paused(), suppress(OSError, TypeError, ValueError):
            _note("miss", _absolute(path), _is_relative("os.stat", (path,)), caller)


def _is_relative(event: str, arguments: tuple[Any, ...]) -> bool:
    """Whether the event's path starts from the working directory that the run began in."""
    parts = [arguments[0]]
    if event == "glob.glob/2":
        parts.append(arguments[2])
    if any(os.path.isabs(part or ".") for part in parts):  # noqa: PTH117
        return False
    return os.getcwd() == _watches[-1]._folder  # noqa: PTH109


def _access(event: str, arguments: tuple[Any, ...], caller: FrameType) -> tuple[Kind, str] | None:
    """Turn an event into a kind and an absolute path."""
    if event in _GLOBS:
        return "list", _pattern(event, arguments)
    if event in _LISTINGS:
        if _lists_for_itself(caller):
            return None
        return "list", glob.escape(_absolute(arguments[0] or ".")) + os.sep + "*"

    path = _absolute(arguments[1] if event == "os.rename" else arguments[0])
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
        if not caller.f_code.co_filename.startswith(_IMPORTER):
            return "read", path
        if f"{os.sep}__pycache__{os.sep}" in path:
            path = source_from_cache(path)
        return "import", path
    if os.path.lexists(path):
        return "write", path
    return "create", path


def _pattern(event: str, arguments: tuple[Any, ...]) -> str:
    if event == "glob.glob/2":
        pattern, recursive, folder, _ = arguments
        pattern = os.fsdecode(pattern)
        if not recursive:
            pattern = pattern.replace("**", "*")
    else:
        folder, pattern = arguments
        if event == "pathlib.Path.rglob":
            pattern = Path("**", pattern)
    return os.path.normpath(Path(glob.escape(_absolute(folder or ".")), pattern))


def _lists_for_itself(caller: FrameType) -> bool:
    """Whether a listing is part of an import, a removal, or a glob that has its own event."""
    module = str(caller.f_globals.get("__name__")).partition(".")[0]
    if module == "pathlib":
        return caller.f_code.co_name not in ("iterdir", "walk")
    return module in ("glob", "shutil") or caller.f_code.co_filename.startswith(_IMPORTER)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100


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
    while frame is not None and not frame.f_code.co_filename.startswith(_IMPORTER):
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
        if file.startswith(_IMPORTER) or module.startswith(_NO_MISSES):
            return False
        if not (file.startswith("<frozen ") or is_installed(file)):
            return True
        frame = frame.f_back
    return False
