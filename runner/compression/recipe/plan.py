"""Work out what a config would do to a model, without changing anything."""

from collections.abc import Collection, Iterable, Mapping

import attrs
from torch import nn

from runner.compression.attached.edits import Edits, apply_edits, edits_of, undone_afterwards
from runner.compression.attached.report import ModuleReport
from runner.compression.attached.resizing import is_slimmed
from runner.compression.attached.shadow import STACK, stacks_of
from runner.compression.recipe import checks, rules
from runner.compression.recipe.config import OptimizationConfig, Rule
from runner.compression.recipe.passes import apply_passes
from runner.compression.recipe.rows import file_bytes, module_reports
from runner.compression.recipe.targets import (
    ModulePlan,
    WeightPlan,
    calibration_problems,
    plan_weight,
    tie_problems,
)
from runner.compression.recipe.ties import parameter_uses
from runner.compression.recipe.widths import WidthPlan, plan_widths
from runner.compression.slimming.refit import Slimming
from runner.compression.tensor.calls import Inputs
from runner.compression.tensor.layers import unsupported_reason
from runner.errors import UserError, refuse

__all__ = ["Plan", "WeightPlan", "float_in_first_release", "make_plan"]


@attrs.frozen
class Plan:
    """`modules` has a row for each module with parameters; `bytes` predicts the file's size.

    Rows and targets describe the model as it is after `edits`, and then `slimming`.
    """

    modules: tuple[ModuleReport, ...]
    bytes: int
    targets: tuple[WeightPlan, ...]
    edits: Edits = attrs.field(factory=dict)
    slimming: Slimming | None = None


def make_plan(
    model: nn.Module,
    config: OptimizationConfig,
    *,
    has_calibration: bool,
    batches: Iterable[Inputs] | None = None,
    saved_keys: Collection[str] | None = None,
) -> Plan:
    """Return the plan, or raise one `UserError` with every problem.

    Args:
        batches: the model is run on the first, if it may have raw weights or a rule slims it.
        saved_keys: of a state dict from fine-tuning that the model is about to load. The first
            release compressed fewer kinds of weight, and its checkpoints go on as they began.
    """
    refuse(checks.model_problems(model))

    def plan_with(keep_float: Collection[str]) -> Plan:
        with undone_afterwards(model):
            edits = apply_passes(model, config, batches, keep_float=keep_float)
            widths = WidthPlan()
            # A model that goes back to a checkpoint of its own fit has its widths already.
            has_widths = saved_keys is not None and (batches is None or is_slimmed(model))
            if not has_widths:
                widths = plan_widths(model, config, batches if has_calibration else None)
            if widths.slimming:
                apply_edits(model, widths.slimming.channels.edits(widths.slimming.widths))
            plan = _plan_edited(model, config, has_calibration, keep_float, widths.notes)
        return attrs.evolve(plan, edits=edits, slimming=widths.slimming)

    plan = plan_with(())
    if saved_keys is not None:
        float_modules = float_in_first_release(plan, saved_keys)
        if float_modules:
            return plan_with(float_modules)
    return plan


def float_in_first_release(plan: Plan, saved_keys: Collection[str]) -> set[str]:
    """Name the recurrent and the edited modules that have no stack among `saved_keys`."""
    names = set()
    for target in plan.targets:
        for site in target.sites:
            key = f"{site.module}.{site.parameter}{STACK}.clock".removeprefix(".")
            is_newer = site.layer.kind == "recurrent" or site.module in plan.edits
            if is_newer and key not in saved_keys:
                names.add(site.module)
    return names


def _plan_edited(
    model: nn.Module,
    config: OptimizationConfig,
    has_calibration: bool,
    keep_float: Collection[str],
    width_notes: Mapping[str, str],
) -> Plan:
    problems = [*config.conflicts(), *checks.unmatched_rules(model, config)]
    entries = _match_modules(model, config, problems)
    by_name = {entry.name: entry for entry in entries}
    for name in by_name.keys() & keep_float:
        entry = by_name[name]
        entry.match = attrs.evolve(entry.match, config=None)
        entry.skipped = "it is float in the checkpoint that fine-tuning went on from"
    for name, note in width_notes.items():
        if name in by_name:
            by_name[name].notes.insert(0, note)

    targets = []
    for uses in parameter_uses(model, [(entry.name, entry.module) for entry in entries]):
        users = [by_name[name] for name in uses.modules]
        target = plan_weight(uses, users, problems)
        if target:
            targets.append(target)
    if not has_calibration:
        for target in targets:
            match = by_name[target.sites[0].module].match
            problems.extend(calibration_problems(match, target))
    refuse(problems)

    reports = tuple(module_reports(entries, targets))
    return Plan(reports, file_bytes(model, reports, targets), tuple(targets))


def _match_modules(
    model: nn.Module, config: OptimizationConfig, problems: list[str]
) -> list[ModulePlan]:
    """Find the rule of each module that has parameters. A module with two names is listed once."""
    entries: dict[nn.Module, ModulePlan] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        has_parameters = next(module.parameters(recurse=False), None) is not None
        if not has_parameters and unsupported_reason(module):
            continue
        try:
            match = config.match(name, module)
        except UserError as error:
            problems.append(str(error))
            continue
        if stacks_of(module):
            problems.append(
                f'"{name or type(module).__name__}" is already compressed. Start from the float '
                "model, and put all methods into one config."
            )
            break
        entry = ModulePlan(name, module, match, _skip_reason(module, match))
        entry.notes.extend(filter(None, (edit.note() for edit in edits_of(module))))
        if module in entries:
            problems.extend(tie_problems([entries[module], entry]))
        else:
            entries[module] = entry
    return list(entries.values())


def _skip_reason(module: nn.Module, match: rules.Match[Rule]) -> str | None:
    if match.config is not None:
        return unsupported_reason(module)
    if match.label:
        return "its rule leaves it float"
    return "no rule covers it"
