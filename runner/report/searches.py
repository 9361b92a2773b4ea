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
    speedup: float | None = None
    finetuned: bool = False


@attrs.frozen
class ModuleSensitivity:
    """The candidates that the search tried on one module, or on several that share a weight."""

    name: str
    chosen: SearchPoint
    candidates: list[SearchPoint]


@attrs.frozen
class GroupWidth:
    """Layers whose outputs are coupled, and how many channels or heads they have."""

    layers: list[str]
    unit: str
    before: int
    after: int


@attrs.frozen
class ReportedSearch:
    """A finished search. `met` says whether the chosen recipe keeps the budget.

    Attributes:
        timed_file: the file whose speed it aimed at, if it did.
    """

    met: bool
    float_model: SearchPoint
    recipes: list[SearchPoint]
    modules: list[ModuleSensitivity]
    widths: list[GroupWidth] = attrs.field(factory=list)
    timed_file: str | None = None


def read_search(path: Path) -> ReportedSearch | None:
    """Return None if the run made no search."""
    if not path.exists():
        return None
    content = json_files.read(path)
    recipes = [_recipe(entry) for entry in content["curve"]]
    # A search for speed leaves a module without a choice if no candidate makes it faster.
    modules = content["modules"]
    timed_file = None
    if "timing" in content:
        modules = [module for module in modules if len(module["candidates"]) > 1]
        timed_file = str(content["timing"]["file"] or "the packed file")
    return ReportedSearch(
        met=bool(content["met"]),
        float_model=_point("float", content["baseline"], "val_score", chosen=False),
        recipes=[recipe for recipe in recipes if math.isfinite(recipe.value)],
        modules=[_sensitivity(module) for module in modules],
        widths=[_group_width(group) for group in content.get("widths", [])],
        timed_file=timed_file,
    )


def _recipe(entry: dict[str, Any]) -> SearchPoint:
    label = "meets the budget" if entry["met"] else "misses the budget"
    finetuned = bool(entry.get("finetuned"))
    if finetuned:
        label = f"fine-tuned, {label}"
    point = _point(label, entry, "val_score", chosen=entry["chosen"])
    speedup = entry.get("speedup")
    if speedup is not None and not 0 < speedup < math.inf:
        raise ValueError(f"a recipe's speedup is {speedup}")
    return attrs.evolve(point, speedup=speedup, finetuned=finetuned)


def _group_width(group: dict[str, Any]) -> GroupWidth:
    layers = [str(name) for name in group["layers"]]
    return GroupWidth(layers, str(group["unit"]), int(group["before"]), int(group["after"]))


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
