"""Work out what a config would do to a model, without changing anything."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import attrs
from torch import nn

from runner.compression.attached.edits import Edits, apply_edits, edits_of, undone_afterwards
from runner.compression.attached.report import ModuleReport, ModuleStatus, own_tensors
from runner.compression.attached.resizing import Resize, is_slimmed, resize_of
from runner.compression.attached.shadow import STACK, latent, stacks_of
from runner.compression.methods import Codec, Method, Pruner, Slimmer
from runner.compression.recipe import checks, rules
from runner.compression.recipe.config import OptimizationConfig, Rule
from runner.compression.recipe.passes import apply_passes
from runner.compression.recipe.ties import ParameterUses, Site, parameter_uses
from runner.compression.recipe.widths import WidthPlan, plan_widths, slimmer_of
from runner.compression.slimming.refit import Slimming
from runner.compression.tensor.calls import Inputs
from runner.compression.tensor.layers import layers_of, unsupported_reason
from runner.errors import UserError, refuse

# Roughly what the safetensors header and the manifest spend on each.
_BYTES_PER_TENSOR = 75
_BYTES_PER_MODULE = 60
_BYTES_PER_WEIGHT = 110
_BYTES_PER_FILE = 120
_BYTES_PER_SHRINKAGE = 55


@attrs.frozen
class WeightPlan:
    """One weight to compress. It has several sites if it is tied."""

    sites: tuple[Site, ...]
    pruner: Pruner | None
    codec: Codec | None

    def predicted_bytes(self, float_bytes: int) -> int:
        """Count bit-packed codes and an entropy-coded mask. Coding the codes may save more."""
        layer = self.sites[0].layer
        sparsity = self.pruner.sparsity if self.pruner else 0.0
        code_bits: float = 8 * float_bytes
        side_bytes = 0
        if self.codec:
            code_bits = self.codec.bits
            side_bytes = self.codec.side_bytes(layer)
        shares = (sparsity, 1 - sparsity)
        mask_bits = -sum(share * math.log2(share) for share in shares if share > 0)
        bits_per_weight = (1 - sparsity) * code_bits + mask_bits
        return math.ceil(bits_per_weight * layer.rows * layer.columns / 8) + side_bytes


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


@attrs.define
class _ModulePlan:
    """A module with its winning rule, and what planning has found to say about it."""

    name: str
    module: nn.Module
    match: rules.Match[Rule]
    skipped: str | None = None
    notes: list[str] = attrs.field(factory=list)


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
        target = _plan_weight(uses, users, problems)
        if target:
            targets.append(target)
    if not has_calibration:
        for target in targets:
            match = by_name[target.sites[0].module].match
            problems.extend(_calibration_problems(match, target))
    refuse(problems)

    reports = tuple(_module_reports(entries, targets))
    return Plan(reports, _file_bytes(model, reports, targets), tuple(targets))


def _match_modules(
    model: nn.Module, config: OptimizationConfig, problems: list[str]
) -> list[_ModulePlan]:
    """Find the rule of each module that has parameters. A module with two names is listed once."""
    entries: dict[nn.Module, _ModulePlan] = {}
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
        entry = _ModulePlan(name, module, match, _skip_reason(module, match))
        entry.notes.extend(filter(None, (edit.note() for edit in edits_of(module))))
        if module in entries:
            problems.extend(_tie_problems([entries[module], entry]))
        else:
            entries[module] = entry
    return list(entries.values())


def _skip_reason(module: nn.Module, match: rules.Match[Rule]) -> str | None:
    if match.config is not None:
        return unsupported_reason(module)
    if match.label:
        return "its rule leaves it float"
    return "no rule covers it"


def _weight_methods(rule: Rule) -> dict[str, Method]:
    """Return the rule's pruner and codec, by name."""
    methods = rule.methods if rule else {}
    return {name: method for name, method in methods.items() if not isinstance(method, Slimmer)}


def _tie_problems(users: list[_ModulePlan]) -> Iterator[str]:
    first, *others = users
    for other in others:
        if _weight_methods(other.match.config) != _weight_methods(first.match.config):
            yield (
                f'"{first.name}" and "{other.name}" share one weight, but their rules differ '
                f"({first.match.path} and {other.match.path}). Give tied weights the same rule."
            )


def _plan_weight(
    uses: ParameterUses, users: list[_ModulePlan], problems: list[str]
) -> WeightPlan | None:
    """Choose the methods for one parameter, and note on its `users` what differs from the rule."""
    if not uses.sites:
        return None
    tie_problems = list(_tie_problems(users))
    problems.extend(tie_problems)
    asked = _weight_methods(users[0].match.config)
    if tie_problems or not asked:
        return None
    if not uses.compressible:
        names = " and ".join(f'"{user.name}"' for user in users)
        for user in users:
            user.skipped = f"{names} share this weight but use it in different ways"
        return None

    methods = [
        _adapt_method(name, method, uses.sites, users, problems) for name, method in asked.items()
    ]
    pruner = next((method for method in methods if isinstance(method, Pruner)), None)
    codec = next((method for method in methods if isinstance(method, Codec)), None)
    for user, site in zip(users, uses.sites, strict=True):
        if codec and site.layer.hidden_input and codec.input_transform():
            user.notes.append(f"input stays as it is: {site.layer.hidden_input}")
    return WeightPlan(uses.sites, pruner, codec)


def _adapt_method(
    name: str,
    method: Method,
    sites: tuple[Site, ...],
    users: list[_ModulePlan],
    problems: list[str],
) -> Method:
    """Return `method`, or its substitute if it can't serve one of the sites.

    A rule that names the very module or class is refused instead of changed.
    """
    for user, site in zip(users, sites, strict=True):
        objection = method.objection(site.layer)
        if not objection:
            continue
        substitute = None
        if not user.match.exact:
            substitute = method.substitute(site.layer)
        if substitute is None:
            problems.append(
                f'{user.match.path}.{name}: can\'t serve "{user.name}": {objection}. '
                "Give that module another rule, or null."
            )
            continue
        changes = _describe_changes(method, substitute)
        for tied_user in users:
            tied_user.notes.append(f"{name} uses {changes}: {objection}")
        method = substitute
    return method


def _describe_changes(old: Method, new: Method) -> str:
    before = attrs.asdict(old)  # type: ignore[arg-type]
    after = attrs.asdict(new)  # type: ignore[arg-type]
    changes = []
    for key, value in after.items():
        if value != before[key]:
            shown = "null" if value is None else value
            changes.append(f"{key}: {shown}")
    return ", ".join(changes)


def _calibration_problems(match: rules.Match[Rule], target: WeightPlan) -> Iterator[str]:
    """Yield an error for each of the weight's methods that can't do without calibration data."""
    not_needed = set()
    if all(site.layer.hidden_input for site in target.sites):
        not_needed.add("inputs")
    methods = [method for method in (target.pruner, target.codec) if method]
    for name, method in zip(_weight_methods(match.config), methods, strict=True):
        if method.needs() - not_needed:
            yield (
                f"{match.path}.{name}: these settings need calibration data, and there is none. "
                "Pass calibration=batches, or choose settings that work from the weights alone."
            )


def _module_reports(
    entries: list[_ModulePlan], targets: list[WeightPlan]
) -> Iterator[ModuleReport]:
    """Yield a row for each module. A tied tensor's bytes count in its first module."""
    by_site = {(site.module, site.parameter): target for target in targets for site in target.sites}
    counted: set[int] = set()
    for entry in entries:
        size = 0
        module_target = None
        for name, tensor in own_tensors(entry.module).items():
            target = by_site.get((entry.name, name))
            if target:
                module_target = target
            if id(tensor) in counted:
                continue
            counted.add(id(tensor))
            if target:
                size += target.predicted_bytes(tensor.element_size())
            else:
                size += tensor.nbytes
        yield _module_report(entry, module_target, size)


def _module_report(entry: _ModulePlan, target: WeightPlan | None, size: int) -> ModuleReport:
    parameters = entry.module._parameters
    first_name = next(name for name in parameters if parameters[name] is not None)
    bits = 8 * latent(entry.module, first_name).element_size()
    sparsity = 0.0
    methods = []
    skipped = entry.skipped
    note = "; ".join(dict.fromkeys(entry.notes)) or None
    widths = _widths(entry.module)
    slimmer = slimmer_of(entry.match.config)
    if widths:
        methods = [slimmer[0] if slimmer else Resize.name]
        skipped = None
    elif slimmer and not target and not skipped:
        skipped = note or "its rule keeps all its outputs"
        note = None
    if target:
        methods += _weight_methods(entry.match.config)
        skipped = None
        if target.codec:
            bits = target.codec.bits
        if target.pruner:
            sparsity = target.pruner.sparsity
    status = ModuleStatus(
        rule=entry.match.label, methods=methods, skipped=skipped, note=note, widths=widths
    )
    type_name = type(entry.module).__name__
    return status.report(entry.name, type_name, bits=bits, sparsity=sparsity, size=size)


def _widths(module: nn.Module) -> tuple[int, int] | None:
    """Return a layer's output channels before and after, if it lost inputs or outputs."""
    resize = resize_of(module)
    layer = layers_of(module).get("weight")
    if resize is None or layer is None or "weight" not in resize.tensors:
        return None
    change = resize.tensors["weight"]
    return change.before[layer.axis], change.after[layer.axis]


def _file_bytes(
    model: nn.Module, reports: tuple[ModuleReport, ...], targets: list[WeightPlan]
) -> int:
    """Add up the listed modules, the buffers of all others, and the file's own records."""
    listed = {report.name for report in reports}
    total = sum(report.bytes for report in reports)
    for name, module in model.named_modules():
        resize = resize_of(module)
        if resize:
            total += _BYTES_PER_SHRINKAGE * (1 + len(resize.tensors) + len(resize.attributes))
        for tensor in own_tensors(module).values():
            total += _BYTES_PER_TENSOR
            if name not in listed:
                total += tensor.nbytes
    total += _BYTES_PER_MODULE * len(reports)
    total += _BYTES_PER_WEIGHT * len(targets)
    return total + _BYTES_PER_FILE
