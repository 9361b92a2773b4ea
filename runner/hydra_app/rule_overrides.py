"""Overrides of per-module rules, whose dotted keys hold a module's dotted name."""

from collections.abc import Collection
from typing import Any

from runner.errors import UserError

TABLES = ("optimization.module_name_configs", "optimization.module_type_configs")


def table_of(key: str) -> str | None:
    return next((table for table in TABLES if f"{key}.".startswith(f"{table}.")), None)


def split(path: str, value: Any, methods: Collection[str]) -> tuple[str, list[str]]:
    """Split `layer1.0.conv1.quantize.bits` into the module's name and the keys inside its rule."""
    parts = path.split(".")
    cut = next((i for i, part in enumerate(parts) if i and part in methods), None)
    if cut is None:
        # A plain value with no method before it is a misspelt method; its check names it.
        cut = len(parts) if isinstance(value, dict | None) else max(len(parts) - 2, 1)
    return ".".join(parts[:cut]), parts[cut:]


def apply(
    rules: dict[Any, Any] | None, path: str, value: Any, methods: Collection[str]
) -> dict[str, Any]:
    """`rules`, by whole module name, after setting `path` (empty: the table itself) to `value`."""
    merged = {str(name): rule for name, rule in (rules or {}).items()}
    if path:
        name, keys = split(path, value, methods)
        for key in reversed(keys):
            value = {key: value}
        value = {name: value}
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise UserError(f"{value} is no table of rules. Write {{name:{{quantize:{{bits:4}}}}}}.")
    for name, rule in value.items():
        merged[str(name)] = _merge(merged.get(str(name)), rule)
    return merged


def delete(rules: dict[Any, Any] | None, path: str, methods: Collection[str]) -> dict[str, Any]:
    """`rules` without what `path` names."""
    if not path:
        return {}
    name, keys = split(path, None, methods)
    node = remaining = apply(rules, "", {}, methods)
    *parents, last = [name, *keys]
    for key in parents:
        node = node.get(key) or {}
    if last not in node:
        raise UserError(f'"{path}" can\'t be deleted: there is no such rule.')
    del node[last]
    return remaining


def _merge(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {**old, **{key: _merge(old.get(key), value) for key, value in new.items()}}
