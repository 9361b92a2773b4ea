"""Find the line of the user's code that a failed export is about."""

import inspect
import linecache
import re
import sysconfig
import textwrap
import traceback
from collections.abc import Iterator
from pathlib import Path

from torch import fx, nn

_Line = tuple[str, int]

_QUOTED_FRAME = re.compile(r'File "(.+?)", line (\d+)')


def failing_line(error: BaseException, model: nn.Module) -> str:
    """Quote the innermost line of the model's own code that `error` names, or else its `forward`.

    Code outside installed packages goes before a library's, and torch's is never the model's.
    """
    model_files = _source_files(model)
    lines = list(_lines_in(error))
    for index, (file, _) in enumerate(lines):
        if file in model_files:
            # From here on the model is running, and may call functions in any file.
            inside = [line for line in lines[index:] if _is_own(line[0], model_files)]
            unpackaged = [line for line in inside if not _is_installed(line[0])]
            return _quote((unpackaged or inside)[-1])
    return forward_line(model)


def forward_line(model: nn.Module) -> str:
    """Say where the outermost `forward` that is not torch's begins, or name the model's class."""
    for module in model.modules():
        code = _forward_place(module)
        if code is not None:
            return _quote(code)
    return type(model).__name__


def _lines_in(error: BaseException | None) -> Iterator[_Line]:
    """Yield the lines of an error and its causes, from the outermost call to the innermost."""
    while error is not None:
        for frame, number in traceback.walk_tb(error.__traceback__):
            yield frame.f_code.co_filename, number
            # When an operator can't be translated, only its node knows where it came from.
            node = frame.f_locals.get("node")
            if isinstance(node, fx.Node):
                yield from _quoted_lines(node.stack_trace or "")
        yield from _quoted_lines(str(error))
        error = error.__cause__


def _quoted_lines(text: str) -> list[_Line]:
    return [(file, int(number)) for file, number in _QUOTED_FRAME.findall(text)]


def _source_files(model: nn.Module) -> set[str]:
    places = map(_forward_place, model.modules())
    return {place[0] for place in places if place is not None}


def _forward_place(module: nn.Module) -> _Line | None:
    forward = inspect.unwrap(type(module).forward)
    if not inspect.isfunction(forward) or forward.__module__.startswith(("torch.", "lightning.")):
        return None
    return forward.__code__.co_filename, forward.__code__.co_firstlineno


def _is_own(file: str, model_files: set[str]) -> bool:
    if file in model_files:
        return True
    is_ours = Path(file).is_relative_to(Path(__file__).parents[1])
    return Path(file).is_file() and not _is_installed(file) and not is_ours


def _is_installed(file: str) -> bool:
    path = Path(file)
    is_packaged = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_packaged or path.is_relative_to(sysconfig.get_path("stdlib"))


def _quote(line: _Line) -> str:
    file, number = line
    path = Path(file)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    elif _is_installed(file):
        path = Path(*path.parts[-2:])
    code = textwrap.shorten(linecache.getline(file, number), 80, placeholder=" ...")
    return f"{path}, line {number} (`{code}`)"
