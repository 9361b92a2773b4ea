"""Build attrs classes from plain data, strictly, with every problem in one message."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import attrs
import cattrs
from cattrs.cols import list_structure_factory

from runner.errors import UserError, refuse, suggest

T = TypeVar("T")
_NOUNS: dict[type, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    NoneType: "null",
}


@attrs.frozen
class Range:
    """Inclusive bounds for `Annotated[int, Range(2, 8)]`; `above` and `below` are exclusive."""

    low: float | None = None
    high: float | None = None
    above: float | None = None
    below: float | None = None

    def check(self, value: float) -> None:
        bounds = [
            ("at least", self.low, operator.ge),
            ("above", self.above, operator.gt),
            ("at most", self.high, operator.le),
            ("below", self.below, operator.lt),
        ]
        rules = []
        in_range = True
        for words, bound, holds in bounds:
            if bound is not None:
                rules.append(f"{words} {bound}")
                in_range = in_range and holds(value, bound)
        if not in_range:
            raise UserError(f"{value} is out of range. It must be {' and '.join(rules)}.")


Count = Annotated[int, Range(0)]
Positive = Annotated[int, Range(1)]


def structure(data: object, cls: type[T], path: str) -> T:
    """Build `cls` from `data`, which stands at the dotted `path` of the config.

    A `UserError` from the class's `__attrs_post_init__` is reported under that path too.
    """
    try:
        return _converter.structure(data, cls)
    except Exception as error:
        failure = error
    refuse(_problems(failure, path))
    raise failure


def _problems(error: BaseException, path: str) -> Iterator[str]:
    """Yield a message, with its dotted key, for each cause in cattrs' exception groups."""

    def below(key: object) -> str:
        return f"{path}.{key}" if path else str(key)

    if isinstance(error, cattrs.ClassValidationError):
        fields, whole = error.group_exceptions()
        for cause, note in fields:
            if isinstance(cause, KeyError):
                yield f"{below(note.name)}: is missing. Give it a value."
            else:
                yield from _problems(cause, below(note.name))
        for cause in whole:
            yield from _problems(cause, path)
    elif isinstance(error, cattrs.IterableValidationError):
        for cause, item in error.group_exceptions()[0]:
            yield from _problems(cause, below(item.index))
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        known = [field.name for field in attrs.fields(error.cl) if field.init]
        for key in sorted(error.extra_fields, key=str):
            yield f"{below(key)}: unknown key.{suggest(key, known)}"
    else:
        yield f"{path}: {error}"


def _shown(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, str):
        return f'"{value}"'
    return f"{value}"


def _scalar(value: Any, kind: type) -> Any:
    if kind is float and type(value) in (int, float) and math.isfinite(value):
        return float(value)
    if kind is not float and type(value) is kind:
        return value
    raise UserError(f"{_shown(value)} is not {_NOUNS[kind]}.")


def _literal(value: Any, kind: Any) -> Any:
    if any(type(value) is type(choice) and value == choice for choice in get_args(kind)):
        return value
    raise UserError(f"{_shown(value)} is not a valid choice.{suggest(value, get_args(kind))}")


def _annotated(value: Any, kind: Any) -> Any:
    base, *marks = get_args(kind)
    result = _converter.structure(value, base)
    for mark in marks:
        mark.check(result)
    return result


def _union(value: Any, kind: Any) -> Any:
    if value is None and NoneType in get_args(kind):
        return None
    failures = []
    for member in get_args(kind):
        if member is not NoneType:
            try:
                return _converter.structure(value, member)
            except Exception as error:
                failures.append(error)
    words: list[Any] = []
    for member in get_args(kind):
        if get_origin(member) is Literal:
            words += get_args(member)
    if words and len(failures) > 1 and isinstance(failures[0], UserError):
        raise UserError(f"{failures[0]} It may also be {' or '.join(map(_shown, words))}.")
    raise failures[0]


def _sequence(kind: Any) -> Callable[[Any, Any], Any]:
    """Make the hook for a list, or for a tuple of any length: `tuple[int, ...]`."""
    as_list: Any = list[get_args(kind)[0]]  # type: ignore[misc]
    items = list_structure_factory(as_list, _converter)
    return lambda value, _: get_origin(kind)(items(value, kind))


def _with_type_check(expected: Any, noun: str, build: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap a hook factory, so that its hooks refuse a value that is not of the `expected` type.

    cattrs would read text as a list of letters, and fail obscurely on a scalar for a class.
    """

    def factory(kind: Any) -> Callable[[Any, Any], Any]:
        inner = build(kind)

        def hook(value: Any, _: Any) -> Any:
            if not isinstance(value, expected):
                raise UserError(f"{_shown(value)} is not {noun}.")
            return inner(value, kind)

        return hook

    return factory


def _has_origin(*origins: Any) -> Callable[[Any], bool]:
    return lambda kind: get_origin(kind) in origins


def _strict_converter() -> cattrs.Converter:
    strict = cattrs.Converter(forbid_extra_keys=True)
    for kind in (bool, int, float, str):
        strict.register_structure_hook(kind, _scalar)
    strict.register_structure_hook_func(_has_origin(Literal), _literal)
    strict.register_structure_hook_func(_has_origin(Annotated), _annotated)
    strict.register_structure_hook_func(_has_origin(Union, UnionType), _union)
    strict.register_structure_hook_factory(
        lambda t: isinstance(t, type) and attrs.has(t),
        _with_type_check(
            Mapping, "a mapping of keys to values", strict.gen_structure_attrs_fromdict
        ),
    )
    strict.register_structure_hook_factory(
        _has_origin(dict),
        _with_type_check(Mapping, "a mapping of keys to values", strict.gen_structure_mapping),
    )
    strict.register_structure_hook_factory(
        _has_origin(list, tuple),
        _with_type_check((list, tuple), "a list, such as [1,2]", _sequence),
    )
    return strict


_converter = _strict_converter()
