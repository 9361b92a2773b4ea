"""Turn a run's identity, the flat keys that are hashed, into settings that people can read."""

import json
import re
from typing import Any

from runner.runs.fingerprint import Identity
from runner.runs.recipe_labels import short_recipe_key

# A search's list has over a hundred keys. The report draws its entries instead.
_CANDIDATES = "optimization.candidates"


def readable_settings(identity: Identity, recipe: str | None) -> dict[str, Any]:
    """Name classes without their module, join lists, and put the recipe under `optimization`.

    `recipe` is the command's name for it. If there is none, the recipe is named by what it holds.
    """
    settings: dict[str, Any] = {}
    for key, value in identity.items():
        if key.startswith(_CANDIDATES):
            continue
        parent, _, last = key.rpartition(".")
        is_list_item = last.isdigit() and not key.startswith("optimization.")
        if key == "data._target_" and value is None:
            settings["data"] = "from_model"
        elif last == "_target_":
            settings[parent] = re.sub(r"^\S*\.", "", str(value))
        elif is_list_item and parent in settings:
            settings[parent] = f"{settings[parent]}, {value}"
        elif is_list_item:
            settings[parent] = str(value)
        elif isinstance(value, str | int | float):
            settings[key] = value
        else:
            settings[key] = json.dumps(value)

    if recipe:
        settings["optimization"] = recipe
    elif identity:
        settings["optimization"] = _describe_recipe(identity)
    return settings


def _describe_recipe(identity: Identity) -> str:
    is_search = any(key.startswith(_CANDIDATES) for key in identity)
    words = []
    if is_search:
        is_fast = any(key.startswith(f"{_CANDIDATES}.speed.") for key in identity)
        words.append("fast" if is_fast else "auto")
    for key, value in identity.items():
        if not key.startswith("optimization.") or key.startswith(_CANDIDATES):
            continue
        # Null is "float" in a rule, which is worth showing, and "no limit" in a budget.
        is_unset_limit = is_search and value is None and key.count(".") == 1
        if not is_unset_limit:
            words.append(f"{short_recipe_key(key)}={json.dumps(value)}")
    return " ".join(words) or "none"
