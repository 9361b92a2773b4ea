"""Merge nested mappings."""

from collections.abc import Mapping
from typing import Any


def deep_merge(old: Any, new: Any) -> Any:
    """Lay `new` over `old`, and change neither. Mappings merge by key; other values replace."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    merged = dict(old)
    for key, value in new.items():
        merged[key] = deep_merge(old.get(key), value)
    return merged
