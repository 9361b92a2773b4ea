"""Digests of what a config points at: data files, weights and the user's source code."""

import ast
import hashlib
import json
import os
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from runner.system.atomic import write_text

# An upgrade of one of these must not orphan the runs that are under way.
_OURS = {"runner", "runner_plugins", "torch", "lightning", "torchmetrics", "transformers"}
_INSTALLED = {sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")}
_REMEMBER_FROM_BYTES = 64 << 20
_NOT_CONTENT = {"__pycache__", "lightning_logs", "Thumbs.db"}


def of_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def of_path(path: Path, output_root: Path) -> str:
    """The content of a file or folder. For a large one it is remembered until a file is touched."""
    files = sorted(_walk(path, output_root.resolve())) if path.is_dir() else [path]
    stats = [file.stat() for file in files]
    marks = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    memo = output_root / ".digests" / of_value([files, marks])
    with suppress(OSError):
        return memo.read_text()
    digest = of_value([(file.relative_to(path).as_posix(), of_file(file)) for file in files])
    # A file that changed a moment ago could change again within the same timestamp.
    settled = all(stat.st_ctime < time.time() - 2 for stat in stats)
    if settled and sum(stat.st_size + 4096 for stat in stats) >= _REMEMBER_FROM_BYTES:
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
        folders[:] = sorted(name for name in folders if _is_content(name))
        paths = (Path(parent, name) for name in files if _is_content(name))
        yield from filter(Path.is_file, paths)


def _is_content(name: str) -> bool:
    return not name.startswith(".") and name not in _NOT_CONTENT


def of_source(target: str) -> str | None:
    """The code behind a dotted name, found without importing it.

    That is its file and every file of the user's that it imports, or a whole installed package.
    """
    top = target.split(".")[0]
    if top in _OURS or top in sys.stdlib_module_names:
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
                queue += [n for n in _imports(origin, spec.parent) if n not in queue]
            elif spec.name == top:
                members = origin.parent.rglob("*.py") if spec.parent else [origin]
                files[top] = of_value([of_file(member) for member in sorted(members)])
            else:
                break
    return of_value(files)


def _specs(name: str) -> Iterator[ModuleSpec]:
    """The packages and the module along a dotted name."""
    top, *rest = name.split(".")
    if top == "__main__":
        yield ModuleSpec(top, None, origin=getattr(sys.modules[top], "__file__", None))
        return
    try:
        spec = None if top in _OURS else find_spec(top)
    except (ImportError, ValueError):
        return
    while spec:
        yield spec
        if not rest or spec.submodule_search_locations is None:
            return
        # Asked by its last name, because a namespace package looks its parent up in sys.modules.
        found = PathFinder.find_spec(rest[0], list(spec.submodule_search_locations))
        if found is None:
            return
        folder = Path(next(iter(spec.submodule_search_locations)), rest[0])
        spec = ModuleSpec(f"{spec.name}.{rest.pop(0)}", None, origin=found.origin)
        if found.submodule_search_locations is not None:
            spec.submodule_search_locations = [str(folder)]


def _imports(file: Path, package: str | None) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)
