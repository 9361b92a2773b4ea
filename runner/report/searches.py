"""What the report shows of a recipe search, from optimization/search.json."""

import json
import math
from pathlib import Path
from typing import Any

import attrs

from runner.runs.results import FORMAT


@attrs.frozen
class Option:
    """`value` is a candidate's divergence, or a whole recipe's validation score."""

    label: str
    bytes: int
    value: float
    chosen: bool


@attrs.frozen
class Sensitivity:
    name: str
    chosen: Option
    candidates: list[Option]


@attrs.frozen
class Search:
    met: bool
    float_model: Option
    recipes: list[Option]
    modules: list[Sensitivity]


def read_search(path: Path) -> Search | None:
    if not path.exists():
        return None
    content = json.loads(path.read_text(encoding="utf-8"))
    if content["format"] > FORMAT:
        raise ValueError("it is from a newer release")
    recipes = [
        _option(
            "meets the budget" if r["met"] else "misses the budget", r, "val_score", r["chosen"]
        )
        for r in content["curve"]
    ]
    return Search(
        met=bool(content["met"]),
        float_model=_option("float", content["baseline"], "val_score", False),
        recipes=[recipe for recipe in recipes if math.isfinite(recipe.value)],
        modules=[_sensitivity(module) for module in content["modules"]],
    )


def _sensitivity(module: dict[str, Any]) -> Sensitivity:
    candidates = [
        _option(candidate["label"], candidate, "divergence", index == module["chosen"])
        for index, candidate in enumerate(module["candidates"])
    ]
    name = ", ".join(module["names"]) or "(the model)"
    return Sensitivity(name, candidates[module["chosen"]], candidates)


def _option(label: str, entry: dict[str, Any], key: str, chosen: bool) -> Option:
    value = math.nan if entry[key] is None else float(entry[key])
    return Option(str(label), max(int(entry["bytes"]), 1), value, bool(chosen))
