"""Size and digest a file of a run together with its parts, such as the weights beside a graph."""

from collections.abc import Sequence
from pathlib import Path

from runner.runs import digests


def size(folder: Path, file: str, parts: Sequence[str]) -> int:
    """Add up the bytes on disk. Raise OSError if a file is missing."""
    return sum((folder / name).stat().st_size for name in _members(folder, file, parts))


def digest(folder: Path, file: str, parts: Sequence[str]) -> str:
    """Return a lone file's SHA-256, or one over the names and digests of several."""
    if not parts:
        return digests.of_file(folder / file)
    names = _members(folder, file, parts)
    return digests.of_value({name: digests.of_file(folder / name) for name in names})


def _members(folder: Path, file: str, parts: Sequence[str]) -> list[str]:
    if parts and (folder / file).is_dir():
        return list(parts)
    return [file, *parts]
