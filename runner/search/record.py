"""What a search leaves in the run's `optimization` folder, and what it says in the result."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import yaml
from rich import filesize

from runner.compression.recipe.config import OptimizationConfig
from runner.runs import json_files
from runner.runs.result import BudgetCheck, Note, Result
from runner.search.allocation import OptionTable
from runner.search.budget import Budget
from runner.search.budget_search import SearchResult, cautious_drop
from runner.search.units import Unit, rule_label
from runner.system.atomic import write_text

RECIPE = "recipe.yaml"
RECORD = "search.json"
_KINDS_SHOWN = 6


def findings(
    units: Sequence[Unit], table: OptionTable, found: SearchResult, budget: Budget
) -> dict[str, Any]:
    """Return the keys `curve` and `modules` of search.json."""
    curve = [
        {
            **attrs.asdict(trial, filter=lambda key, _: key.name not in ("choice", "drop")),
            "met": not budget.breaches(cautious_drop(trial, found.trials), trial.bytes, ""),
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
        for unit, options, index in zip(units, table.units, found.chosen.choice, strict=True)
    ]
    return {"curve": curve, "modules": modules}


def write_recipe(folder: Path, recipe: OptimizationConfig, budget: Budget) -> None:
    """Write recipe.yaml, with one line for each rule."""

    def flow(value: object) -> str:
        listed = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=10**6)
        return listed.strip()[1:-1]

    text = f"# Found by optimization=auto within its budget: {budget}.\n"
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


def with_budget_check(result: Result, drop: float, folder: Path) -> Result:
    """Add to `result` whether its validation `drop` and its size keep the budget.

    The record is corrected if the search itself had found otherwise.
    """
    record = read(folder)
    budget = Budget(**record["budget"])
    packed = result.optimized
    breaches = budget.breaches(drop, packed.bytes, result.metric)
    met = not breaches
    if record["met"] != met:
        write(folder, {**record, "met": met})

    notes = list(record["notes"])
    if breaches:
        notes.append(f"The budget is NOT met: {' and '.join(breaches)}.")
    rules = [module["candidates"][module["chosen"]]["rule"] for module in record["modules"]]
    if not any(rules):
        gain = "faster" if budget.minimize == "latency" else "smaller"
        notes.append(
            f"The search found no gain: no candidate made a module {gain} within the budget, so "
            "all that it could choose for stay float. Loosen the budget, or add candidates."
        )

    noise = ""
    if record["noise"] is not None:
        noise = f" (standard error {record['noise']:.2g})"
    summary = [
        f"The search chose: {_count_rules(record['modules'])}.",
        f"The budget ({budget}) {'holds' if met else 'is NOT met'}: validation {result.metric} "
        f"goes from {result.baseline.val_score:.4f} to {packed.val_score:.4f}{noise}, "
        f"in {filesize.decimal(packed.bytes)}.",
        f"The recipe is {folder.name}/{RECIPE} in the run directory.",
    ]
    check = BudgetCheck(
        **record["budget"], met=met, drop=drop, noise=record["noise"], summary=summary
    )
    return attrs.evolve(result, search=check, notes=[*result.notes, *map(Note, notes)])


def _count_rules(modules: Sequence[dict[str, Any]]) -> str:
    """Count the chosen rules, as in `3 x quantize to 4 bit(s), 1 x float`."""
    counts: Counter[str] = Counter()
    for module in modules:
        rule = module["candidates"][module["chosen"]]["rule"] or {}
        methods = [_method_in_brief(name, settings) for name, settings in rule.items()]
        counts[" + ".join(methods) or "float"] += len(module["names"])

    ranked = counts.most_common()
    shown = [f"{count} x {kind}" for kind, count in ranked[:_KINDS_SHOWN]]
    others = sum(count for _, count in ranked[_KINDS_SHOWN:])
    if others:
        shown.append(f"{others} others")
    return ", ".join(shown)


def _method_in_brief(name: str, settings: dict[str, Any]) -> str:
    if "bits" in settings:
        return f"{name} to {settings['bits']} bit(s)"
    if "sparsity" in settings:
        return f"{name} {settings['sparsity']:.0%}"
    return name
