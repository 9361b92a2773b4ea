"""Digest what a config names: data files, weights and the user's source code."""

import ast
import hashlib
import json
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

import attrs

from runner.system import file_watch
from runner.system.atomic import write_text

# Our own configs name these, so an upgrade of one must not change a fingerprint.
OURS = {"runner", "runner_plugins", "torch", "lightning", "torchmetrics", "transformers"}
# A file that changed a moment ago could change again within the same timestamp.
SETTLING_SECONDS = 2
_INSTALLED = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
_REMEMBER_FROM_BYTES = 64 << 20
_NOT_CONTENT = {"__pycache__", "lightning_logs", "Thumbs.db"}

_shared: ContextVar["Snapshot | None"] = ContextVar("snapshot", default=None)
# The folders that users' code has put on `sys.path`. A new process would not search them.
_added_to_path: set[Path] = set()


def of_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def marks(status: os.stat_result) -> list[int]:
    """Return the figures of a file that change whenever it is written."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_content(name: str) -> bool:
    return not name.startswith(".") and name not in _NOT_CONTENT


def is_path(text: str) -> bool:
    """Whether a config value names a file or a folder that exists."""
    try:
        path = Path(text).expanduser()
        return bool(text.strip("/\\~")) and (path.is_file() or path.is_dir())
    except (OSError, ValueError, RuntimeError):
        return False


@attrs.frozen
class _Content:
    """`digest` is None if there is no such path."""

    digest: str | None
    marks: dict[Path, list[int]]


class Snapshot:
    """Digests that are each taken once, so that a folder is walked once and they stay put."""

    def __init__(self) -> None:
        self._paths: dict[tuple[str, Path], _Content] = {}
        self._sources: dict[str, str | None] = {}

    def of_path(self, text: str, output_root: Path) -> str | None:
        """Digest the file or folder that a config value names; None if it names none."""
        if (text, output_root) not in self._paths:
            self._paths[text, output_root] = _look_at(text, output_root)
        return self._paths[text, output_root].digest

    def stamps(self, text: str, output_root: Path) -> dict[str, file_watch.Stamp]:
        """Return the size and time of each file that `of_path` digested, by absolute path."""
        self.of_path(text, output_root)
        files = self._paths[text, output_root].marks
        return {os.path.normpath(file.absolute()): found[1:3] for file, found in files.items()}

    def of_source(self, target: str) -> str | None:
        if target not in self._sources:
            with file_watch.paused():
                self._sources[target] = _of_source(target)
        return self._sources[target]

    def take_in(self, is_own: Callable[[str, bool], bool]) -> None:
        """Digest again each path in which only the run's own files have changed.

        `is_own` gets a file's absolute path, and whether the file is new.
        """
        for key, before in self._paths.items():
            now = _look_at(*key, before)
            changed = [
                file
                for file in {*before.marks, *now.marks}
                if before.marks.get(file) != now.marks.get(file)
            ]
            is_new = {os.path.normpath(f.absolute()): f not in before.marks for f in changed}
            if all(is_own(file, new) for file, new in is_new.items()):
                self._paths[key] = now


def snapshot() -> Snapshot:
    """Return the snapshot of the enclosing `one_snapshot` block, or else a new one."""
    return _shared.get() or Snapshot()


@contextmanager
def one_snapshot() -> Iterator[None]:
    """Let all fingerprints in the block see files and code as the first of them did."""
    token = _shared.set(Snapshot())
    try:
        yield
    finally:
        _shared.reset(token)


def leave_out_additions_to(search_path: list[str]) -> None:
    """Keep what was added to `sys.path` since it was `search_path` out of later fingerprints."""
    before = {Path(folder).resolve() for folder in (*search_path, ".")}
    _added_to_path.update({Path(folder).resolve() for folder in sys.path} - before)


def _look_at(text: str, output_root: Path, before: _Content | None = None) -> _Content:
    if not is_path(text):
        return _Content(None, {})
    path = Path(text).expanduser()
    with file_watch.paused():
        files = [path]
        if path.is_dir():
            files = sorted(_walk(path, output_root.resolve()))
        statuses = {file: file.stat() for file in files}
        file_marks = {file: marks(status) for file, status in statuses.items()}
        if before is not None and before.digest is not None and before.marks == file_marks:
            return before
        return _Content(_of_files(path, statuses, output_root), file_marks)


def _of_files(path: Path, statuses: dict[Path, os.stat_result], output_root: Path) -> str:
    """Hash the files of `path`. For large ones the digest is kept until a file is touched."""
    key = of_value([list(statuses), [marks(status) for status in statuses.values()]])
    memo = output_root / ".digests" / key
    with suppress(OSError):
        return memo.read_text()

    digest = of_value([(file.relative_to(path).as_posix(), of_file(file)) for file in statuses])
    settled = all(status.st_ctime < time.time() - SETTLING_SECONDS for status in statuses.values())
    size = sum(status.st_size + 4096 for status in statuses.values())
    if settled and size >= _REMEMBER_FROM_BYTES:
        with suppress(OSError):
            write_text(memo, digest)
    return digest


def _walk(folder: Path, output_root: Path) -> Iterator[Path]:
    seen = {output_root}
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = Path(parent).resolve()
        if real in seen or ("run.json" in files and "config.yaml" in files):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_content(name))
        paths = (Path(parent, name) for name in files if is_content(name))
        yield from filter(Path.is_file, paths)


def _of_source(target: str) -> str | None:
    """Digest the code behind a dotted name, without importing it.

    That is its file and every file of the user's that it imports, or a whole installed package.
    """
    top = target.split(".")[0]
    if top in OURS or top in sys.stdlib_module_names:
        return None
    files: dict[str, str] = {}
    queue = [target]
    for name in queue:
        for spec in _specs(name):
            if spec.name in files or not spec.origin or not Path(spec.origin).is_file():
                continue
            origin = Path(spec.origin)
            if not any(origin.is_relative_to(folder) for folder in _INSTALLED):
                files[spec.name] = of_file(origin)
                queue += [other for other in imports_in(origin, spec.parent) if other not in queue]
            elif spec.name == top:
                members = origin.parent.rglob("*.py") if spec.parent else [origin]
                files[top] = of_value([of_file(member) for member in sorted(members)])
            else:
                break
    return of_value(files)


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Yield the packages and the module along a dotted name."""
    top, *rest = name.split(".")
    if top == "__main__":
        yield ModuleSpec(top, None, origin=getattr(sys.modules[top], "__file__", None))
        return
    spec = _top_spec(top)
    while spec:
        yield spec
        if not rest or spec.submodule_search_locations is None:
            return
        # Asked by its last name, because a namespace package looks its parent up in sys.modules.
        part = rest.pop(0)
        found = PathFinder.find_spec(part, list(spec.submodule_search_locations))
        if found is None:
            return
        folder = Path(next(iter(spec.submodule_search_locations)), part)
        spec = ModuleSpec(f"{spec.name}.{part}", None, origin=found.origin)
        if found.submodule_search_locations is not None:
            spec.submodule_search_locations = [str(folder)]


def _top_spec(name: str) -> ModuleSpec | None:
    if name in OURS:
        return None
    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    place = next(iter(spec.submodule_search_locations or []), spec.origin)
    if place and Path(place).parent.resolve() in _added_to_path:
        return None
    return spec


def imports_in(file: Path, package: str | None) -> tuple[str, ...]:
    """List the dotted names that a source file imports, also inside its functions."""
    try:
        return _imports_of(file.read_bytes(), package)
    except (SyntaxError, ValueError, OSError):
        return ()


@lru_cache(maxsize=1024)  # A run asks again at each checkpoint.
def _imports_of(source: bytes, package: str | None) -> tuple[str, ...]:
    names: list[str] = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
    return tuple(names)
