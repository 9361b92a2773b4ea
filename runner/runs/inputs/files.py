"""Describe the files that a run read and the folders that it listed, and compare them later."""

import glob
import os
import re
import tempfile
import time
from collections.abc import Collection, Iterable
from pathlib import Path

import attrs

from runner.runs import digests
from runner.system.installed import SHARED_MEMORY

# In place of the digest of a file that changed between its reading and its hashing.
UNKNOWN = "unknown"
_WILDCARD = re.compile(r"[*?[]")


@attrs.frozen
class FileState:
    """A file's content.

    Attributes:
        marks: while these are the same, the file need not be hashed again.
        temporary: it may go away without counting as a change, as a job's copy of its data does.
        relative: it was opened relative to the working directory, and so moves with that.
    """

    sha256: str
    marks: list[int] | None = None
    temporary: bool = False
    relative: bool = False


@attrs.frozen
class Listing:
    """The names that a glob pattern matched.

    Attributes:
        own: what the run itself made there, relative to the pattern's folder. It does not count.
    """

    digest: str
    own: list[str] = attrs.field(factory=list)
    temporary: bool = False
    relative: bool = False


@attrs.frozen
class Absence:
    """A path that the user's code looked for and did not find."""

    relative: bool = False


def is_temporary(path: str) -> bool:
    """Whether a path is in one of the system's temporary folders, and outside the project."""
    folders = (tempfile.gettempdir(), SHARED_MEMORY)
    return any(map(Path(path).is_relative_to, folders)) and shown(path) == path


def file_state(path: str, *, relative: bool) -> FileState:
    status = Path(path).stat()
    sha256 = digests.of_file(Path(path))
    temporary = is_temporary(path) and not relative
    if status.st_ctime > time.time() - digests.SETTLING_SECONDS:
        return FileState(sha256, None, temporary, relative)
    return FileState(sha256, digests.marks(status), temporary, relative)


def file_change(path: str, state: FileState) -> str | None:
    """Say how the file differs from `state`, if it does."""
    try:
        if digests.marks(Path(path).stat()) == state.marks:
            return None
        if digests.of_file(Path(path)) == state.sha256:
            return None
    except OSError:
        if state.temporary:
            return None
        return f"{shown(path)} is gone"
    return f"{shown(path)} changed"


def absence_change(path: str) -> str | None:
    if os.path.exists(path):  # noqa: PTH110
        return f"{shown(path)} has appeared"
    return None


def folder_of(pattern: str) -> str:
    """Return the folder before the pattern's first wildcard."""
    return _WILDCARD.split(pattern)[0].rpartition(os.sep)[0] + os.sep


def matches(pattern: str, own: Collection[str] = ()) -> list[str]:
    """List what the pattern matches, relative to its folder, without litter and `own` paths."""
    folder = folder_of(pattern)
    left_out = set(own)
    names = []
    for path in glob.iglob(pattern, recursive=True):  # noqa: PTH207
        parts = path.removeprefix(folder).split(os.sep)  # noqa: PTH206
        parents = (os.sep.join(parts[: end + 1]) for end in range(len(parts)))  # noqa: PTH118
        if all(map(digests.is_content, parts)) and left_out.isdisjoint(parents):
            names.append(path.removeprefix(folder))
    return sorted(names)


def names_inside(pattern: str, paths: Iterable[str]) -> set[str]:
    """Return those of `paths` that are in the pattern's folder, relative to it."""
    folder = folder_of(pattern)
    return {path.removeprefix(folder) for path in paths if path.startswith(folder)}


def listing_change(pattern: str, listing: Listing) -> str | None:
    if listing.temporary and not Path(folder_of(pattern)).exists():
        return None
    if digests.of_value(matches(pattern, listing.own)) == listing.digest:
        return None
    return f"{shown(pattern)} matches other files"


def shown(path: str) -> str:
    """Shorten a path inside the working directory."""
    return path.removeprefix(f"{Path.cwd()}{os.sep}")
