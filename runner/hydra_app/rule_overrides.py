"""Apply overrides of per-module rules, whose dotted keys hold a module's dotted name."""

from collections.abc import Collection
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from runner import registry
from runner.errors import UserError
from runner.parsing.rule_paths import Keys, merge_rule, split_at_method

TABLES = ("optimization.module_name_configs", "optimization.module_type_configs")


def table_of(key: str) -> str | None:
    """Return the table of rules that an override's key names or lies in, if there is one."""
    for table in TABLES:
        if key == table or key.startswith(f"{table}."):
            return table
    return None


def apply_all(config: DictConfig, overrides: list[Override]) -> None:
    """Apply, in order and in place, those of the overrides that name a rule."""
    for override in overrides:
        table = table_of(override.key_or_group)
        if table is None:
            continue
        node = OmegaConf.select(config, table)
        rules: Any = None
        if OmegaConf.is_dict(node):
            rules = OmegaConf.to_container(node)
        path = override.key_or_group.removeprefix(table).removeprefix(".")
        methods = registry.methods.names()
        if override.is_delete():
            rules = delete(rules, path, methods)
        else:
            rules = apply(rules, path, override.value(), methods)
        config.optimization[table.removeprefix("optimization.")] = rules


def apply(
    rules: dict[Any, Any] | None, path: str, value: Any, methods: Collection[str]
) -> dict[str, Any]:
    """Return `rules` with `path` set to `value`. An empty path means the table itself."""
    merged = _with_text_names(rules)
    if path:
        name, rule_keys = _split(path, value, methods)
        merge_rule(merged, name, rule_keys, value)
        return merged
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise UserError(f"{value} is no table of rules. Write {{name:{{quantize:{{bits:4}}}}}}.")
    for module_name, rule in value.items():
        merge_rule(merged, (str(module_name),), (), rule)
    return merged


def delete(rules: dict[Any, Any] | None, path: str, methods: Collection[str]) -> dict[str, Any]:
    """Return `rules` without the rule or the setting that `path` names."""
    if not path:
        return {}
    name, rule_keys = _split(path, None, methods)
    *parents, last = [".".join(name), *rule_keys]
    remaining = _with_text_names(rules)
    node = remaining
    for key in parents:
        node = node.get(key) or {}
    if last not in node:
        raise UserError(f'"{path}" can\'t be deleted: there is no such rule.')
    del node[last]
    return remaining


def _with_text_names(rules: dict[Any, Any] | None) -> dict[str, Any]:
    return {str(name): rule for name, rule in (rules or {}).items()}


def _split(path: str, value: Any, methods: Collection[str]) -> tuple[Keys, Keys]:
    name, rule_keys = split_at_method(path.split("."), methods)
    if rule_keys or isinstance(value, dict | None):
        return name, rule_keys
    # A plain value with no method before it follows a misspelt method and one of its settings.
    # Both go into the rule, whose check then names the method.
    name_length = max(len(name) - 2, 1)
    return name[:name_length], name[name_length:]
