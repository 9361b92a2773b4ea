"""Which rule wins for a module. Pure functions that do not look inside the rules."""

import sys
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

import attrs
from torch import nn

from runner.compression.attached.shadow import original_class
from runner.compression.tensor.layers import SUPPORTED_NAMES, may_be_supported
from runner.errors import UserError, suggest

R = TypeVar("R")
_WILD = "*?["


@attrs.frozen
class Match(Generic[R]):
    """A winning rule. It is `exact` if it names this very module, or its very class."""

    label: str | None
    path: str
    config: R
    exact: bool


def flatten(
    tree: Mapping[Any, Any], methods: Collection[str], path: str, problems: list[str]
) -> dict[str, Any]:
    """Rules by module name, from the nested tree that dotted overrides build.

    A rule that is nested more deeply came from an override, so it is merged in last.
    """

    def walk(keys: tuple[str, ...], node: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
        if not isinstance(node, Mapping) or not node:
            yield keys, node
            return
        if own := {key: value for key, value in node.items() if key in methods}:
            yield keys, own
        for key, child in node.items():
            if key in methods:
                continue
            # Two levels without a method are a path with a misspelt one further down.
            deeper = isinstance(child, Mapping) and any(
                isinstance(v, Mapping) for v in child.values()
            )
            if deeper or _leads_to_rule(child, methods):
                yield from walk((*keys, str(key)), child)
            else:
                at = ".".join((path, *keys, str(key)))
                problems.append(f"{at}: unknown method.{suggest(key, methods)}")

    found: list[tuple[tuple[str, ...], Any]] = []
    for key, node in tree.items():
        if isinstance(key, str | int) and not isinstance(key, bool):
            found.extend(walk((str(key),), node))
        else:
            problems.append(f"{path}.{key}: YAML did not read this name as text. Quote it.")
    flat: dict[str, Any] = {}
    for keys, rule in sorted(found, key=lambda item: len(item[0])):
        flat[".".join(keys)] = _merged(flat.get(".".join(keys)), rule)
    return flat


def _leads_to_rule(node: Any, methods: Collection[str]) -> bool:
    if not isinstance(node, Mapping):
        return node is None
    return any(key in methods or _leads_to_rule(child, methods) for key, child in node.items())


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new


def reach(pattern: str, name: str) -> int | None:
    """How many levels above `name` the pattern matches: 0 for the module itself, else None."""
    parts = name.split(".") if name else []
    for up in range(len(parts) + 1):
        above = ".".join(parts[: len(parts) - up])
        if above == pattern or (fnmatchcase(above, pattern) and (above or not up)):
            return up
    return None


def _specificity(pattern: str) -> tuple[int, int]:
    """Parts without a wildcard, then the letters in the others: long names gain nothing."""
    parts = pattern.split(".") if pattern else []
    wild = [part for part in parts if any(sign in part for sign in _WILD)]
    return len(parts) - len(wild), sum(len(part.replace("*", "")) for part in wild)


def by_name(rules: Mapping[str, R], name: str, path: str) -> Match[R] | None:
    if name in rules:
        return Match(f"name:{name}", f"{path}.{name}", rules[name], exact=True)
    ranks = {
        pattern: (*_specificity(pattern), -up)
        for pattern in rules
        if (up := reach(pattern, name)) is not None
    }
    if not ranks:
        return None
    best, *tied = sorted(pattern for pattern in ranks if ranks[pattern] == max(ranks.values()))
    for other in tied:
        if rules[other] != rules[best]:
            raise UserError(
                f'{path}: "{best}" and "{other}" both match "{name}", are equally specific '
                f'and disagree. Add a rule for "{name}", or make one of them more specific.'
            )
    return Match(f"name:{best}", f"{path}.{best}", rules[best], exact=False)


def type_key(key: type | str) -> str:
    """A class as its dotted path, which YAML can hold and which is matched without importing."""
    return f"{key.__module__}.{key.__qualname__}" if isinstance(key, type) else key


def _loaded_class(key: type | str) -> Any:
    """The class that a dotted path such as `torch.nn.Linear` names, if it is imported."""
    if isinstance(key, type):
        return key
    module, _, name = key.rpartition(".")
    return getattr(sys.modules.get(module), name, None)


def names_class(key: type | str, cls: type) -> bool:
    return key in (cls.__name__, type_key(cls)) or _loaded_class(key) is cls


def by_type(rules: Mapping[type | str, R], module: nn.Module, path: str) -> Match[R] | None:
    for depth, cls in enumerate(original_class(module).__mro__):
        keys = [key for key in rules if names_class(key, cls)]
        if keys:
            key = min(keys, key=lambda key: key == cls.__name__)
            at = f"{path}.{getattr(key, '__name__', key)}"
            return Match(f"type:{cls.__name__}", at, rules[key], exact=depth == 0)
    return None


def type_problem(key: object, *, compressed: bool) -> str | None:
    """What is wrong with a type key, as far as can be told without the model."""
    if not isinstance(key, type | str):
        return "this is neither a class nor a class name."
    cls = _loaded_class(key) or getattr(nn, str(key), None)
    if compressed and isinstance(cls, type) and not may_be_supported(cls):
        return f"{cls.__name__} can't be compressed. Choose from: {', '.join(SUPPORTED_NAMES)}."
    return None


def is_known_type(key: type | str) -> bool:
    """Whether a key surely names a class, so that a model may simply have none of it."""
    return key in SUPPORTED_NAMES or isinstance(_loaded_class(key) or vars(nn).get(str(key)), type)
