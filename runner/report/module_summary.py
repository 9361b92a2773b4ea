"""Sum up in a few lines which modules are compressed, and what became of the others."""

import re
from collections import defaultdict

from runner.console.text import escape_line, first_few
from runner.report.figures import format_count
from runner.runs.result import ModuleFigures, Result

# BatchNorm2d, LayerNorm, LlamaRMSNorm and their kin. No recipe compresses them.
_NORMALIZATION = re.compile(r"Norm(\d[dD])?$")
# Float modules that hold less of the packed file than this are not worth the user's time.
_SHARE_WORTH_NAMING = 0.02
_MOST_NAMES = 3
_MOST_REASONS = 3


def count_compressed(result: Result) -> str:
    """Write `3 of 4`."""
    compressed = [module for module in result.modules if module.methods]
    return f"{len(compressed)} of {len(result.modules)}"


def summarize_modules(result: Result) -> list[str]:
    """Return the lines on float modules, on rules applied in part, and on unfused modules."""
    lines = [f"{count_compressed(result)} modules are compressed."]
    lines += _float_modules(result)

    notes = {_name(module): module.note for module in result.modules if module.note}
    lines += _lines_by_reason("Compressed, but not as the rule asks", notes)
    for file in result.files:
        lines += _lines_by_reason(f"Computed in float in {file.file}", file.unfused)
    return [escape_line(line) for line in lines]


def _float_modules(result: Result) -> list[str]:
    """Count the float modules by reason, and name those that hold a real share of the file."""
    normalizations = 0
    by_reason: dict[str, list[ModuleFigures]] = defaultdict(list)
    for module in sorted(result.modules, key=lambda module: -module.bytes):
        if module.methods:
            continue
        if _NORMALIZATION.search(module.type):
            normalizations += 1
        else:
            by_reason[module.skipped or "no reason is recorded"].append(module)

    named = []
    counted = []
    for reason, modules in by_reason.items():
        share = sum(module.bytes for module in modules) / result.packed.bytes
        if share >= _SHARE_WORTH_NAMING:
            names = first_few([_name(module) for module in modules], _MOST_NAMES)
            named.append(f"Left float, with {share:.0%} of the packed file: {names} ({reason}).")
        else:
            counted.append(f"{format_count(len(modules), 'small module')} ({reason})")
    if len(counted) > _MOST_REASONS:
        counted[_MOST_REASONS:] = ["others that result.json lists"]
    if normalizations:
        counted.insert(0, format_count(normalizations, "normalization layer"))

    if counted:
        return [*named, f"Left float: {', '.join(counted)}."]
    return named


def _lines_by_reason(label: str, reasons: dict[str, str]) -> list[str]:
    """Write a line for each of the commonest reasons. `reasons` is by module name."""
    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name or "(the model)")
    groups = sorted(names_by_reason.items(), key=lambda group: -len(group[1]))

    lines = []
    for reason, names in groups[:_MOST_REASONS]:
        lines.append(f"{label}: {first_few(names, _MOST_NAMES)} ({reason}).")
    others = sum(len(names) for _, names in groups[_MOST_REASONS:])
    if others:
        lines.append(f"{label}: {format_count(others, 'other module')}; see result.json.")
    return lines


def _name(module: ModuleFigures) -> str:
    return module.name or module.type
