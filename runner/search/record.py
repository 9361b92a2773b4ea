"""What a search leaves in the run's `optimization` folder, and what it says in the result."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import yaml
from rich import filesize

from runner.compression.recipe.config import OptimizationConfig
from runner.runs import results
from runner.runs.results import Result
from runner.search.allocation import OptionTable
from runner.search.budget_search import SearchResult, cautious_drop
from runner.search.units import Unit, label
from runner.system.atomic import write_text

RECIPE, RECORD = "recipe.yaml", "search.json"
_KINDS_SHOWN = 6


@attrs.frozen(kw_only=True)
class Budget:
    """The limits in force; None where there is none."""

    max_drop: float | None
    max_bytes: int | None
    minimize: str

    def breaches(self, drop: float, file_bytes: int, metric: str) -> list[str]:
        found = []
        if self.max_drop is not None and not drop <= self.max_drop:
            found.append(f"validation {metric} is worse by {drop:.4g}, over {self.max_drop:.4g}")
        if self.max_bytes is not None and file_bytes > self.max_bytes:
            found.append(f"the file takes {file_bytes} bytes, over {self.max_bytes}")
        return found

    def __str__(self) -> str:
        limits = [] if self.max_drop is None else [f"a drop of {self.max_drop:.4g}"]
        return " and ".join(limits + ([f"{self.max_bytes} bytes"] if self.max_bytes else []))


def drop_of(before: float, after: float | None, mode: str) -> float:
    """How much worse `after` is, without the last digits that subtraction leaves."""
    if after is None or not math.isfinite(after):
        return math.inf
    return float(f"{before - after if mode == 'max' else after - before:.12g}")


def findings(
    units: Sequence[Unit], table: OptionTable, walk: SearchResult, budget: Budget
) -> dict[str, Any]:
    """The keys `curve` and `modules` of search.json."""
    curve = [
        {
            **attrs.asdict(trial, filter=lambda key, _: key.name not in ("choice", "drop")),
            "met": not budget.breaches(cautious_drop(trial, walk.trials), trial.bytes, ""),
            "chosen": trial is walk.chosen,
        }
        for trial in sorted(walk.trials, key=lambda trial: trial.bytes)
    ]
    modules = [
        {
            "names": unit.names,
            "chosen": index,
            "candidates": [{"label": label(o.rule), **attrs.asdict(o)} for o in options],
        }
        for unit, options, index in zip(units, table.units, walk.chosen.choice, strict=True)
    ]
    return {"curve": curve, "modules": modules}


def write_recipe(folder: Path, recipe: OptimizationConfig, budget: Budget) -> None:
    """One line for each rule."""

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


def read(folder: Path) -> Result:
    return dict(json.loads((folder / RECORD).read_text(encoding="utf-8")))


def judged(result: Result, folder: Path) -> Result:
    """`result` with its `search` key. The verdict is on the result's own numbers."""
    record, packed = read(folder), result["optimized"]
    budget, metric = Budget(**record["budget"]), result["metric"]
    before, after = result["baseline"]["val_score"], packed["val_score"]
    drop = drop_of(before, after, result["mode"])
    breaches = budget.breaches(drop, packed["bytes"], metric)
    notes = [f"The budget is NOT met: {' and '.join(breaches)}."] if breaches else []
    if record["met"] == bool(breaches):
        results.write(folder / RECORD, {**record, "met": not breaches})
    noise = "" if record["noise"] is None else f" (standard error {record['noise']:.2g})"
    summary = [
        f"The search chose: {_kinds(record['modules'])}.",
        f"The budget ({budget}) {'is NOT met' if breaches else 'holds'}: validation {metric} "
        f"goes from {before:.4f} to {after:.4f}{noise}, in {filesize.decimal(packed['bytes'])}.",
        f"The recipe is {folder.name}/{RECIPE} in the run directory.",
    ]
    search = {**record["budget"], "met": not breaches, "drop": drop, "noise": record["noise"]}
    return {
        **result,
        "search": {**search, "summary": summary},
        "notes": [*result["notes"], *record["notes"], *notes],
    }


def _kinds(modules: Sequence[dict[str, Any]]) -> str:
    """`3 x quantize (4 bits), 1 x float`."""
    counts: Counter[str] = Counter()
    for module in modules:
        rule = module["candidates"][module["chosen"]]["rule"] or {}
        words = [
            f"{name} to {settings['bits']} bit(s)"
            if "bits" in settings
            else f"{name} {settings['sparsity']:.0%}"
            if "sparsity" in settings
            else name
            for name, settings in rule.items()
        ]
        counts[" + ".join(words) or "float"] += len(module["names"])
    shown = [f"{count} x {kind}" for kind, count in counts.most_common(_KINDS_SHOWN)]
    others = sum(count for _, count in counts.most_common()[_KINDS_SHOWN:])
    return ", ".join(shown + ([f"{others} others"] if others else []))
