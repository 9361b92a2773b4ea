"""Tell a module's dotted name from the rule that follows it, in overrides and in nested YAML.

In `layer1.0.conv1.quantize.bits`, the name ends at the first key that is a method. This module
imports no torch, because overrides are read while Hydra composes the config.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from runner.errors import suggest
from runner.parsing.merging import deep_merge

Keys = tuple[str, ...]


def split_at_method(keys: Sequence[str], methods: Collection[str]) -> tuple[Keys, Keys]:
    """Split a path into the module's name and the keys inside its rule, which may be none."""
    # The first key is always part of the name, so that a module may be called `prune`.
    for position in range(1, len(keys)):
        if keys[position] in methods:
            return tuple(keys[:position]), tuple(keys[position:])
    return tuple(keys), ()


def merge_rule(rules: dict[str, Any], name: Keys, rule_keys: Keys, value: Any) -> None:
    """Merge `value` into the rule of the module `name`, at `rule_keys`. This changes `rules`."""
    for key in reversed(rule_keys):
        value = {key: value}
    dotted_name = ".".join(name)
    rules[dotted_name] = deep_merge(rules.get(dotted_name), value)


def flatten_rules(
    tree: Mapping[Any, Any], methods: Collection[str], path: str, problems: list[str]
) -> dict[str, Any]:
    """Return the rules of a nested tree by dotted module name, and add errors to `problems`."""

    def walk(keys: Keys, node: Any) -> Iterator[tuple[Keys, Keys, Any]]:
        name, rule_keys = split_at_method(keys, methods)
        if rule_keys or not isinstance(node, Mapping) or not node:
            yield name, rule_keys, node
            return
        for key, child in node.items():
            if key in methods or _leads_to_rule(child, methods) or _has_two_levels(child):
                yield from walk((*keys, str(key)), child)
            else:
                key_path = ".".join((path, *keys, str(key)))
                problems.append(f"{key_path}: unknown method.{suggest(key, methods)}")

    found: list[tuple[Keys, Keys, Any]] = []
    for key, node in tree.items():
        if isinstance(key, str | int) and not isinstance(key, bool):
            found.extend(walk((str(key),), node))
        else:
            problems.append(f"{path}.{key}: YAML did not read this name as text. Quote it.")

    # A rule that is nested more deeply came from an override, so it is merged in last.
    found.sort(key=lambda item: len(item[0]))
    rules: dict[str, Any] = {}
    for name, rule_keys, value in found:
        merge_rule(rules, name, rule_keys, value)
    return rules


def _leads_to_rule(node: Any, methods: Collection[str]) -> bool:
    if not isinstance(node, Mapping):
        return node is None
    return any(key in methods or _leads_to_rule(child, methods) for key, child in node.items())


def _has_two_levels(node: Any) -> bool:
    """Spot more of a name: two levels without a method have a misspelt one further down."""
    return isinstance(node, Mapping) and any(isinstance(child, Mapping) for child in node.values())
