"""Decide which rule wins for a module. These pure functions never look inside a rule."""

import sys
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

import attrs
from torch import nn

from runner.compression.attached.shadow import original_class
from runner.compression.tensor.layers import SUPPORTED_NAMES, may_be_supported
from runner.errors import UserError

R = TypeVar("R")
_WILDCARDS = "*?["


@attrs.frozen
class Match(Generic[R]):
    """A winning rule. It is `exact` if it names this very module, or its very class."""

    label: str | None
    path: str
    config: R
    exact: bool


def match_distance(pattern: str, name: str) -> int | None:
    """Count how many levels above `name` the pattern matches: 0 for itself, None for no match."""
    parts = _name_parts(name)
    for distance in range(len(parts) + 1):
        ancestor = ".".join(parts[: len(parts) - distance])
        if ancestor == pattern:
            return distance
        # A glob does not reach a module through the root, whose name is empty.
        through_root = distance > 0 and not ancestor
        if fnmatchcase(ancestor, pattern) and not through_root:
            return distance
    return None


def _name_parts(name: str) -> list[str]:
    return name.split(".") if name else []


def _specificity(pattern: str) -> tuple[int, int]:
    """Count the parts without a wildcard, then the letters in the others.

    Letters in plain parts do not count, so that a long name gains nothing.
    """
    parts = _name_parts(pattern)
    globs = [part for part in parts if any(sign in part for sign in _WILDCARDS)]
    letters = sum(len(part.replace("*", "")) for part in globs)
    return len(parts) - len(globs), letters


def by_name(rules: Mapping[str, R], name: str, path: str) -> Match[R] | None:
    """Find the rule for this exact name, or else the most specific glob or ancestor."""
    if name in rules:
        return Match(f"name:{name}", f"{path}.{name}", rules[name], exact=True)
    ranks = {}
    for pattern in rules:
        distance = match_distance(pattern, name)
        if distance is not None:
            ranks[pattern] = (*_specificity(pattern), -distance)
    if not ranks:
        return None
    top_rank = max(ranks.values())
    best, *tied = sorted(pattern for pattern, rank in ranks.items() if rank == top_rank)
    for other in tied:
        if rules[other] != rules[best]:
            raise UserError(
                f'{path}: "{best}" and "{other}" both match "{name}", are equally specific '
                f'and disagree. Add a rule for "{name}", or make one of them more specific.'
            )
    return Match(f"name:{best}", f"{path}.{best}", rules[best], exact=False)


def type_key(key: type | str) -> str:
    """Return a class's dotted path, which YAML can hold and which is matched without importing."""
    if isinstance(key, type):
        return f"{key.__module__}.{key.__qualname__}"
    return key


def short_name(key: object) -> str:
    """Return a rule's key as errors show it: a class by its name, anything else as text."""
    return str(getattr(key, "__name__", key))


def _loaded_class(key: type | str) -> Any:
    """Find the class that a dotted path such as `torch.nn.Linear` names, if it is imported."""
    if isinstance(key, type):
        return key
    module, _, name = key.rpartition(".")
    return getattr(sys.modules.get(module), name, None)


def names_class(key: type | str, cls: type) -> bool:
    """Tell whether `key` is the class, its name or a dotted path to it."""
    return key in (cls.__name__, type_key(cls)) or _loaded_class(key) is cls


def by_type(rules: Mapping[type | str, R], module: nn.Module, path: str) -> Match[R] | None:
    """Find the rule for the module's class, or else for its nearest base class that has one."""
    for depth, cls in enumerate(original_class(module).__mro__):
        keys = [key for key in rules if names_class(key, cls)]
        if keys:
            # The class itself or its dotted path wins over its bare name.
            key = min(keys, key=lambda key: key == cls.__name__)
            rule_path = f"{path}.{short_name(key)}"
            return Match(f"type:{cls.__name__}", rule_path, rules[key], exact=depth == 0)
    return None


def invalid_type_reason(key: object, *, compressed: bool) -> str | None:
    """Say what is wrong with a type key, as far as can be told without the model."""
    if not isinstance(key, type | str):
        return "this is neither a class nor a class name."
    cls = _loaded_class(key) or getattr(nn, str(key), None)
    if compressed and isinstance(cls, type) and not may_be_supported(cls):
        return f"{cls.__name__} can't be compressed. Choose from: {', '.join(SUPPORTED_NAMES)}."
    return None


def is_known_type(key: type | str) -> bool:
    """Tell whether a key surely names a class, so that a model may simply have none of it."""
    if key in SUPPORTED_NAMES:
        return True
    cls = _loaded_class(key) or vars(nn).get(str(key))
    return isinstance(cls, type)
