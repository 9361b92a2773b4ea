"""Read what the report shows of a recipe search from optimization/search.json."""

import math
from pathlib import Path
from typing import Any

import attrs

from runner.runs import json_files


@attrs.frozen
class SearchPoint:
    """A module's candidate with its divergence, or a whole recipe with its validation score."""

    label: str
    bytes: int
    value: float
    chosen: bool


@attrs.frozen
class ModuleSensitivity:
    """The candidates that the search tried on one module, or on several that share a weight."""

    name: str
    chosen: SearchPoint
    candidates: list[SearchPoint]


@attrs.frozen
class ReportedSearch:
    """A finished search. `met` says whether the chosen recipe keeps the budget."""

    met: bool
    float_model: SearchPoint
    recipes: list[SearchPoint]
    modules: list[ModuleSensitivity]


def read_search(path: Path) -> ReportedSearch | None:
    """Return None if the run made no search."""
    if not path.exists():
        return None
    content = json_files.read(path)
    recipes = [_recipe(entry) for entry in content["curve"]]
    return ReportedSearch(
        met=bool(content["met"]),
        float_model=_point("float", content["baseline"], "val_score", chosen=False),
        recipes=[recipe for recipe in recipes if math.isfinite(recipe.value)],
        modules=[_sensitivity(module) for module in content["modules"]],
    )


def _recipe(entry: dict[str, Any]) -> SearchPoint:
    label = "meets the budget" if entry["met"] else "misses the budget"
    return _point(label, entry, "val_score", chosen=entry["chosen"])


def _sensitivity(module: dict[str, Any]) -> ModuleSensitivity:
    candidates = []
    for index, entry in enumerate(module["candidates"]):
        chosen = index == module["chosen"]
        candidates.append(_point(entry["label"], entry, "divergence", chosen=chosen))
    name = ", ".join(module["names"]) or "(the model)"
    return ModuleSensitivity(name, candidates[module["chosen"]], candidates)


def _point(label: str, entry: dict[str, Any], value_key: str, *, chosen: bool) -> SearchPoint:
    value = entry[value_key]
    if value is None:
        value = math.nan
    # Sizes go on a log scale, which has no zero.
    size = max(int(entry["bytes"]), 1)
    return SearchPoint(str(label), size, float(value), bool(chosen))
