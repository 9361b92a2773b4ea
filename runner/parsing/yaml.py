"""Read YAML as OmegaConf does, within stated limits, and without YAML 1.1's silent misreadings."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any

import yaml

from runner.errors import UserError
from runner.parsing.text import decode, read_text

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 20_000  # keys and values, with every alias expanded

_TAG = "tag:yaml.org,2002:"
_INVISIBLE = re.compile("[\xa0\u2000-\u200b\u202f\u2060\u3000]")
_PACKAGE = re.compile(r"#\s*@package\b.*")
_CURLY_QUOTES = tuple("\u2018\u2019\u201c\u201d\u201e")
_WINDOWS_PATH = re.compile(r'"[A-Za-z]:\\[^\\]')
_OCTAL = re.compile(r"[-+]?0[0-7_]+")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9]\d*")


def load_yaml(source: str | Path | IO[str] | IO[bytes]) -> Any:
    """Return the data in a file or an open stream."""
    if isinstance(source, str | Path):
        name = str(source)
        text = read_text(source, MAX_BYTES, encoding_key=None)
    else:
        name = str(getattr(source, "name", "the YAML stream"))
        content = source.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(
                f"{name}: is over the limit of {MAX_BYTES:,} bytes. Use a smaller file."
            )
        text = decode(content, name, encoding_key=None)
    _, data = _check_and_load(text, name)
    return data


def read_yaml_text(path: str | Path) -> str:
    """Return the file as checked text, from which Hydra reads what `load_yaml` does."""
    text = read_text(path, MAX_BYTES, encoding_key=None)
    text, _ = _check_and_load(text, str(path))
    lines = text.split("\n")
    # Hydra ignores a package header that follows another comment or `---`.
    for number, line in enumerate(map(str.strip, lines)):
        if _PACKAGE.fullmatch(line):
            del lines[number]
            lines.insert(0, " ".join(line.split()))
            break
        if line and not line.startswith(("#", "---", "%")):
            break
    return "\n".join(lines)


@cache
def _loader_class() -> Any:
    """Return OmegaConf's loader, to which `1e-3` is a number and a date is text."""
    # Imported here, because loading a packed model comes through this module and reads no YAML.
    from omegaconf._utils import get_yaml_loader

    loader = get_yaml_loader()
    # OmegaConf adds tags that build `pathlib` objects, but a config holds plain values only.
    loader.yaml_constructors = yaml.SafeLoader.yaml_constructors
    return loader


def _check_and_load(text: str, name: str) -> tuple[str, Any]:
    """Return the text with quotes around the keys that need them, and its data."""
    try:
        text = _Checker(text).run()
        return text, yaml.load(text, _loader_class())
    except yaml.MarkedYAMLError as error:
        raise UserError(_explain(error, text, name)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{name}, line {line}: has a control character. Remove it.") from error
    # These are PyYAML's, for `!!int x` and the like.
    except (ValueError, KeyError, AttributeError, TypeError, IndexError) as error:
        raise UserError(f"{name}: a value does not fit its type ({error}). Quote it.") from error


def _explain(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    """Word PyYAML's error with its line and, for the common slips, the fix."""
    mark = error.problem_mark or error.context_mark
    number = mark.line if mark else 0
    line = "".join(text.split("\n")[number : number + 1])
    problem = ", ".join(filter(None, [error.context, error.problem])).rstrip(".") + "."
    if error.context_mark and error.context_mark.line != number:
        problem += f" It begins on line {error.context_mark.line + 1}."
    if "'\\t'" in problem:
        problem = "has a tab, which YAML does not allow here. Use spaces."
    elif "alias" in problem and error.context:
        problem += ' Put a name that starts with * in quotes, as in "*.fc".'
    elif "double-quoted" in problem and "escape" in problem:
        problem += " Put text with backslashes in single quotes."
    message = f"{name}, line {number + 1}: {problem}"
    if line.strip():
        message += f"\n    {line.strip()[:100]}"
    return message


def _problem(event: yaml.Event, text: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=event.start_mark)  # type: ignore[arg-type]


@dataclass
class _Collection:
    """A mapping or list whose end is still to come."""

    start: Any
    values_before: int
    children: int = 0
    depth: int = 1
    key_lines: dict[str, int] = field(default_factory=dict)

    def expects_key(self) -> bool:
        return isinstance(self.start, yaml.MappingStartEvent) and self.children % 2 == 0


class _Checker:
    """Checks the parser's events one by one, so that a limit strikes before anything is built."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.loader: Any = _loader_class()(text)
        self.open: list[_Collection] = []
        self.anchors: dict[str, tuple[int, int]] = {}  # values and depth that each stands for
        self.values = 0
        self.keys_to_quote: list[Any] = []

    def run(self) -> str:
        """Return the text, with quotes around keys that would otherwise not stay as written."""
        while self.loader.check_event():
            self._check_event(self.loader.get_event())
        pieces = []
        copied = 0
        for key in self.keys_to_quote:
            end = key.end_mark.index
            start = end - len(key.value)
            pieces += [self.text[copied:start], f"'{key.value}'"]
            copied = end
        return "".join(pieces) + self.text[copied:]

    def _check_event(self, event: Any) -> None:
        if isinstance(event, yaml.DocumentStartEvent) and self.values:
            raise _problem(event, "starts a second document. Remove this --- or what follows it.")
        if isinstance(event, yaml.CollectionStartEvent):
            self.open.append(_Collection(event, self.values))
            self._count(event, 1, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            done = self.open.pop()
            self._finish(done.start, self.values - done.values_before, done.depth)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise _problem(
                    event, f"*{event.anchor} names no finished anchor. If it is text, quote it."
                )
            self._count(event, *self.anchors[event.anchor])
            self._finish(event, *self.anchors[event.anchor])
        elif isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, 0)
            self._check_scalar(event)
            self._finish(event, 1, 0)

    def _count(self, event: Any, values: int, depth: int) -> None:
        """Count a node's values and depth against the limits."""
        self.values += values
        if self.values > MAX_VALUES:
            raise _problem(
                event, f"is over the limit of {MAX_VALUES:,} keys and values, aliases expanded."
            )
        if len(self.open) + depth > MAX_DEPTH:
            raise _problem(event, f"is over the limit of {MAX_DEPTH} levels of nesting.")

    def _finish(self, event: Any, values: int, depth: int) -> None:
        """Record a complete node under its anchor, and in its parent."""
        if event.anchor:
            self.anchors[event.anchor] = values, depth
        if self.open:
            self.open[-1].children += 1
            self.open[-1].depth = max(self.open[-1].depth, depth + 1)

    def _check_scalar(self, event: Any) -> None:
        value = event.value
        plain = event.style is None and event.tag is None
        invisible = _INVISIBLE.search(value)
        if plain and invisible:
            raise _problem(event, f"has the unusual space U+{ord(invisible[0]):04X}. Retype it.")
        if plain and value.startswith(_CURLY_QUOTES):
            raise _problem(event, 'has curly quotes, which are not quotes to YAML. Use ".')
        if event.style == '"' and _WINDOWS_PATH.match(self.text, event.start_mark.index):
            raise _problem(event, "backslashes are escapes in double quotes. Use single quotes.")

        kind = self.loader.resolve(yaml.ScalarNode, value, (plain, True)).removeprefix(_TAG)
        if self.open and self.open[-1].expects_key():
            self._check_key(event, kind, self.open[-1])
        elif kind in ("int", "float") and ":" in value:
            raise _problem(event, f"YAML reads {value} as a number in base 60. Put it in quotes.")
        elif kind == "int" and _OCTAL.fullmatch(value):
            raise _problem(event, f"YAML reads {value} as octal. Drop the first 0, or quote it.")

    def _check_key(self, event: Any, kind: str, parent: _Collection) -> None:
        key = event.value
        # OmegaConf lets a repeated number through, and the layers of a Sequential are numbers.
        if key in parent.key_lines:
            raise _problem(
                event, f'the key "{key}" is already on line {parent.key_lines[key]}. Keep one.'
            )
        parent.key_lines[key] = event.start_mark.line + 1
        following = self.text[event.end_mark.index : event.end_mark.index + 200]
        if parent.start.flow_style and not following.lstrip().startswith(":"):
            raise _problem(
                event, f'"{key}" has no value. Put a space after a colon, and a point in a number.'
            )
        if kind not in ("str", "merge") and not _PLAIN_INTEGER.fullmatch(key):
            self.keys_to_quote.append(event)
