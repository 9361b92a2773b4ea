"""Writing files so that a crash leaves either the old content or the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


def sync(path: Path) -> None:
    """Flush a file or a folder to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a sibling path to write to; it replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_files(folder: Path, *, last: str) -> Iterator[Path]:
    """Yield an empty folder to write into; its entries move to `folder` if the block succeeds.

    The entry called `last` is absent while others move, so it never lies beside files that are
    not its own. A folder replaces its namesake whole.
    """
    partial = folder / f".{last}.{os.getpid()}{PARTIAL}"
    new = partial / "new"
    old = partial / "old"
    remove(partial)
    try:
        new.mkdir(parents=True)
        old.mkdir()
        yield new
        for written in new.rglob("*"):
            sync(written)
        entries = sorted(new.iterdir(), key=lambda entry: entry.name == last)
        if len(entries) > 1 and (folder / last).is_file():
            (folder / last).unlink()
        for entry in entries:
            target = folder / entry.name
            if entry.is_dir() and target.is_dir():
                target.replace(old / entry.name)
            entry.replace(target)
        sync(folder)
    finally:
        remove(partial)


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")
