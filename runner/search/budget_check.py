"""Judge a finished run by its search's budget, and sum the search up for the user."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
from rich import filesize

from runner.runs.result import BudgetCheck, FileFigures, Note, Result, UnmeasuredFile
from runner.search import record
from runner.search.budget import Budget

_KINDS_SHOWN = 6
_WIDTHS_SHOWN = 6
_MUCH_LARGER = 1.5


def with_budget_check(result: Result, drop: float, folder: Path) -> Result:
    """Add to `result` whether its validation `drop`, its size and its speed keep the budget.

    The record is corrected if the search itself had found otherwise.
    """
    content = record.read(folder)
    budget = Budget(**content["budget"])
    timed = _timed_file(result, content)
    speedup = timed.speedup if timed else None
    sized_name = content.get("sized_file", result.packed.file)
    files: list[FileFigures | UnmeasuredFile] = [*result.files, *result.unmeasured_files]
    sized = next((file for file in files if file.file == sized_name), None)
    size = sized.bytes if sized else result.packed.bytes
    breaches = budget.breaches(drop, size, result.metric, speedup)
    if sized is None:
        breaches.append(f"{content['sized_file']} was not written")
    if "timing" in content and timed is None and budget.min_speedup is None:
        breaches.append(f"{content['timing']['file']} does not count")
    met = not breaches
    confidence = budget.confidence(drop, content["noise"])
    if confidence is not None:
        # The search's own figure does not count a lucky score. The first release stored none.
        confidence = min(confidence, content.get("confidence") or 1.0)
    judged = {**content, "met": met, "confidence": confidence}
    if judged != content:
        record.write(folder, judged)

    notes = list(content["notes"])
    if breaches:
        notes.append(f"The budget is NOT met: {' and '.join(breaches)}.")
    notes += _no_gain(content, budget)

    noise = ""
    if content["noise"] is not None:
        noise = f" (standard error {content['noise']:.2g})"
    outcome = f"in {filesize.decimal(size)}"
    if sized is not None and sized is not result.packed:
        outcome += f" of {sized.file}"
    if timed:
        outcome = f"and {timed.file} is {timed.speedup:.2f} times as fast"
    summary = [
        *_choices_in_brief(content),
        f"The budget ({budget}) {'holds' if met else 'is NOT met'}: validation {result.metric} "
        f"goes from {result.baseline.val_score:.4f} to {result.optimized.val_score:.4f}{noise}, "
        f"{outcome}.",
        *_on_new_data(confidence if met else None),
        *(_larger_exports(result) if sized is result.packed and not timed else []),
        f"The recipe is {folder.name}/{record.RECIPE} in the run directory.",
    ]
    check = BudgetCheck(
        **attrs.asdict(budget),
        met=met,
        drop=drop,
        speedup=speedup,
        noise=content["noise"],
        confidence=confidence,
        summary=summary,
    )
    return attrs.evolve(result, search=check, notes=[*result.notes, *map(Note, notes)])


def _on_new_data(confidence: float | None) -> list[str]:
    if confidence is None:
        return []
    percent = min(math.floor(100 * confidence), 99)
    return [f"On new data of the same kind, the drop holds with {percent}% confidence."]


def _larger_exports(result: Result) -> list[str]:
    """Say which files gain much less from the search than the packed file, which it counted."""
    return [
        f"The search counted the bytes of {result.packed.file}. {file.file} has no entropy coding, "
        f"and is {file.bytes / result.packed.bytes:.1f} times as large; see docs/smaller.md."
        for file in result.files
        if not file.rejected and file.bytes > _MUCH_LARGER * result.packed.bytes
    ]


def _timed_file(result: Result, content: dict[str, Any]) -> FileFigures | None:
    """Find the file whose speed the search aimed at, if it was written and counts."""
    if "timing" not in content:
        return None
    name = content["timing"]["file"] or result.packed.file
    return next((file for file in result.files if file.file == name and not file.rejected), None)


def _no_gain(content: dict[str, Any], budget: Budget) -> list[str]:
    rules = [module["candidates"][module["chosen"]]["rule"] for module in content["modules"]]
    groups = content.get("widths", [])
    if any(rules) or any(group["after"] < group["before"] for group in groups):
        return []
    gain = "smaller"
    advice = "Loosen the budget, or add candidates."
    if budget.minimize == "latency":
        gain = "faster"
        advice = "Loosen the budget, or let optimization=fast remove channels."
    if groups:
        advice = "Loosen the budget, or set optimization.finetune.epochs."
    return [
        f"The search found no gain: no candidate made a module {gain} within the budget, so "
        f"all that it could choose for stay float. {advice}"
    ]


def _choices_in_brief(content: dict[str, Any]) -> list[str]:
    rules = _count_rules(content["modules"])
    widths = _widths_in_brief(content.get("widths", []))
    lines = [f"The search chose: {rules}."]
    if widths:
        lines = [f"The search narrowed {widths}.", f"For the weights it chose: {rules}."]
    epochs = content.get("finetune", {}).get("epochs")
    if epochs:
        lines.append(f"The model was then fine-tuned for {epochs} epoch(s).")
    return lines


def _widths_in_brief(groups: Sequence[dict[str, Any]]) -> str:
    """Write `conv1 16 to 8, fc 128 to 32`, or count if that would be long."""
    narrowed = [group for group in groups if group["after"] < group["before"]]
    if len(narrowed) <= _WIDTHS_SHOWN:
        changes = [f"{group['name']} {group['before']} to {group['after']}" for group in narrowed]
        return ", ".join(changes)
    totals: dict[str, Counter[str]] = {}
    for group in groups:
        total = totals.setdefault(group["unit"], Counter())
        total.update(before=group["before"], after=group["after"])
    kept = [f"{own['after']:,} of {own['before']:,} {unit}" for unit, own in totals.items()]
    return f"{len(narrowed)} groups of layers, and kept {' and '.join(kept)}"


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
    if "step" in settings:
        return f"{name} with step {settings['step']:g}"
    if "bits" in settings:
        return f"{name} to {settings['bits']} bit(s)"
    if "sparsity" in settings:
        return f"{name} {settings['sparsity']:.0%}"
    return name
