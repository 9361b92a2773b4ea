"""Read from one of the interpreter's audit events which path is accessed, and how."""

import glob
import os
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any, Literal

# "create" is a write to a path that was not there. The path of a "list" is a glob pattern.
# A "miss" is a path that the user's code looked for and did not find.
Kind = Literal["read", "import", "list", "write", "create", "miss"]
IMPORTER = "<frozen importlib._bootstrap"
_LISTINGS = ("os.listdir", "os.scandir")
_GLOBS = ("glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob")
_CREATIONS = ("os.mkdir", "os.rename", "tempfile.mkstemp")
EVENTS = frozenset(("open", *_LISTINGS, *_GLOBS, *_CREATIONS))


def access_of(event: str, arguments: tuple[Any, ...], caller: FrameType) -> tuple[Kind, str] | None:
    """Turn an event into a kind and an absolute path."""
    if event in _GLOBS:
        return "list", _pattern(event, arguments)
    if event in _LISTINGS:
        if _lists_for_itself(caller):
            return None
        return "list", glob.escape(absolute(arguments[0] or ".")) + os.sep + "*"

    path = absolute(arguments[1] if event == "os.rename" else arguments[0])
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC):
        if not caller.f_code.co_filename.startswith(IMPORTER):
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
    return os.path.normpath(Path(glob.escape(absolute(folder or ".")), pattern))


def _lists_for_itself(caller: FrameType) -> bool:
    """Whether a listing is part of an import, a removal, or a glob that has its own event."""
    module = str(caller.f_globals.get("__name__")).partition(".")[0]
    if module == "pathlib":
        return caller.f_code.co_name not in ("iterdir", "walk")
    return module in ("glob", "shutil") or caller.f_code.co_filename.startswith(IMPORTER)


def absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))  # noqa: PTH100
