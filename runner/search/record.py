"""What a search leaves in the run's `optimization` folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import yaml

from runner.compression.recipe.config import OptimizationConfig
from runner.compression.slimming.groups import Group
from runner.runs import json_files
from runner.search.allocation import Choice, OptionTable
from runner.search.budget import Budget
from runner.search.budget_search import SearchResult, Trial, cautious_drop
from runner.search.speed.table import TimedTable
from runner.search.units import Unit, rule_label
from runner.system.atomic import write_text

RECIPE = "recipe.yaml"
RECORD = "search.json"


def findings(
    units: Sequence[Unit], table: OptionTable, found: SearchResult, budget: Budget
) -> dict[str, Any]:
    """Return the keys `curve` and `modules` of search.json."""

    def keeps_budget(trial: Trial) -> bool:
        if trial is found.chosen:
            return found.met
        drop = cautious_drop(trial, found.trials) + trial.margin
        return not budget.breaches(drop, trial.bytes, "", trial.speedup)

    curve = [
        {
            **attrs.asdict(trial, filter=lambda key, _: key.name not in ("choice", "drop")),
            "met": keeps_budget(trial),
            "chosen": trial is found.chosen,
        }
        for trial in sorted(found.trials, key=lambda trial: trial.bytes)
    ]
    modules = [
        {
            "names": unit.names,
            "chosen": index,
            "candidates": [{"label": rule_label(o.rule), **attrs.asdict(o)} for o in options],
        }
        for unit, options, index in zip(units, table.units, found.chosen.choice, strict=False)
    ]
    return {"curve": curve, "modules": modules}


def widths(groups: Sequence[Group], table: TimedTable, choice: Choice) -> list[dict[str, Any]]:
    """Return the key `widths` of search.json."""
    chosen = table.widths(choice)
    return [
        {
            "name": group.name,
            "layers": group.writers,
            "unit": group.unit,
            "before": group.width,
            "after": chosen.get(group.name, group.width),
            "candidates": [attrs.asdict(width) for width in table.groups[group.name]],
        }
        for group in groups
    ]


def write_recipe(folder: Path, recipe: OptimizationConfig, budget: Budget, preset: str) -> None:
    """Write recipe.yaml, with one line for each rule."""

    def flow(value: object) -> str:
        listed = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6)
        return listed.strip()[1:-1]

    text = f"# Found by {preset} within its budget: {budget}.\n"
    text += "# Use it with: --config-dir RUN optimization=recipe\n"
    for section, content in recipe.as_dict().items():
        if content:
            text += f"{section}:\n"
            text += "".join(f"  {flow(key)}: {flow(value)}\n" for key, value in content.items())
    write_text(folder / RECIPE, text)


def read(folder: Path) -> dict[str, Any]:
    return json_files.read(folder / RECORD)


def write(folder: Path, content: dict[str, Any]) -> None:
    json_files.write(folder / RECORD, content)
