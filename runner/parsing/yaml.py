"""YAML within stated limits, where whatever YAML 1.1 would silently change is kept or refused."""

import re
from dataclasses import dataclass, field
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


class _Loader(yaml.SafeLoader):
    """Reads scalars as OmegaConf does: `1e-3` is a number, and a date is text."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag != _TAG + "timestamp"]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?\d+(_\d+)*(\.[\d_]*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def load_yaml(source: str | Path | IO[str] | IO[bytes]) -> Any:
    """The data in a file or an open stream."""
    if isinstance(source, str | Path):
        return _load(read_text(source, MAX_BYTES), str(source))[1]
    name = str(getattr(source, "name", "the YAML stream"))
    content = source.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"{name}: is over the limit of {MAX_BYTES:,} bytes. Use a smaller file.")
    return _load(decode(content, name), name)[1]


def read_yaml_text(path: str | Path) -> str:
    """The file as checked text, from which Hydra reads what `load_yaml` does."""
    lines = _load(read_text(path, MAX_BYTES), str(path))[0].split("\n")
    # Hydra ignores a package header that follows another comment or `---`.
    for number, line in enumerate(map(str.strip, lines)):
        if _PACKAGE.fullmatch(line):
            lines.insert(0, " ".join(lines.pop(number).split()))
            break
        if line and not line.startswith(("#", "---", "%")):
            break
    return "\n".join(lines)


def _load(text: str, name: str) -> tuple[str, Any]:
    try:
        text = _Checker(text).run()
        return text, yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise UserError(_explain(error, text, name)) from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{name}, line {line}: has a control character. Remove it.") from error
    except (ValueError, KeyError, AttributeError) as error:  # PyYAML's, for `!!int x` and the like
        raise UserError(f"{name}: a value does not fit its type ({error}). Quote it.") from error


def _explain(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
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
    shown = f"\n    {line.strip()[:100]}" if line.strip() else ""
    return f"{name}, line {number + 1}: {problem}{shown}"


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


class _Checker:
    """One pass over the parser's events, so that a limit strikes before anything is built."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.loader: Any = _Loader(text)
        self.open: list[_Collection] = []
        self.anchors: dict[str, tuple[int, int]] = {}  # values and depth that each stands for
        self.values = 0
        self.keys_to_quote: list[Any] = []

    def run(self) -> str:
        """The text, with quotes around keys that would otherwise not stay as written."""
        while self.loader.check_event():
            self._take(self.loader.get_event())
        text = self.text
        pieces, done = [], 0
        for key in self.keys_to_quote:
            end = key.end_mark.index
            pieces += [text[done : end - len(key.value)], f"'{key.value}'"]
            done = end
        return "".join(pieces) + text[done:]

    def _take(self, event: Any) -> None:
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
            self._scalar(event)
            self._finish(event, 1, 0)

    def _count(self, event: Any, values: int, depth: int) -> None:
        self.values += values
        if self.values > MAX_VALUES:
            raise _problem(
                event, f"is over the limit of {MAX_VALUES:,} keys and values, aliases expanded."
            )
        if len(self.open) + depth > MAX_DEPTH:
            raise _problem(event, f"is over the limit of {MAX_DEPTH} levels of nesting.")

    def _finish(self, event: Any, values: int, depth: int) -> None:
        if event.anchor:
            self.anchors[event.anchor] = values, depth
        if self.open:
            self.open[-1].children += 1
            self.open[-1].depth = max(self.open[-1].depth, depth + 1)

    def _scalar(self, event: Any) -> None:
        value, start = event.value, event.start_mark.index
        plain = event.style is None and event.tag is None
        kind = self.loader.resolve(yaml.ScalarNode, value, (plain, True)).removeprefix(_TAG)
        if plain and (found := _INVISIBLE.search(value)):
            raise _problem(event, f"has the unusual space U+{ord(found[0]):04X}. Retype it.")
        if plain and value.startswith(tuple("\u2018\u2019\u201c\u201d\u201e")):
            raise _problem(event, 'has curly quotes, which are not quotes to YAML. Use ".')
        if event.style == '"' and re.match(r'"[A-Za-z]:\\[^\\]', self.text[start : start + 5]):
            raise _problem(event, "backslashes are escapes in double quotes. Use single quotes.")
        parent = self.open[-1] if self.open else None
        in_mapping = parent and isinstance(parent.start, yaml.MappingStartEvent)
        if parent and in_mapping and parent.children % 2 == 0:
            self._key(event, kind, parent)
        elif kind in ("int", "float") and ":" in value:
            raise _problem(event, f"YAML reads {value} as a number in base 60. Put it in quotes.")
        elif kind == "int" and re.fullmatch(r"[-+]?0[0-7_]+", value):
            raise _problem(event, f"YAML reads {value} as octal. Drop the first 0, or quote it.")

    def _key(self, event: Any, kind: str, parent: _Collection) -> None:
        key = event.value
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
        if kind not in ("str", "merge") and not re.fullmatch(r"0|-?[1-9]\d*", key):
            self.keys_to_quote.append(event)
