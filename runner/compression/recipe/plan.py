"""What a config would do to a model, decided without changing anything."""

import math
from collections import defaultdict
from collections.abc import Iterator

import attrs
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.compression.attached.report import ModuleReport, ModuleStatus, own_tensors
from runner.compression.attached.shadow import latent, stacks_of
from runner.compression.methods import Codec, Method, Pruner
from runner.compression.recipe import rules
from runner.compression.recipe.config import OptimizationConfig, Rule
from runner.compression.tensor.layers import SUPPORTED_NAMES, Layer, layers_of, unsupported_reason
from runner.errors import UserError, refuse, suggest

# Roughly what the safetensors header and the manifest spend on each.
_BYTES_PER_TENSOR, _BYTES_PER_MODULE, _BYTES_PER_WEIGHT, _BYTES_PER_FILE = 75, 60, 110, 120


@attrs.frozen
class Site:
    module: str
    parameter: str
    layer: Layer


@attrs.frozen
class WeightPlan:
    """One weight to compress. It has several sites if it is tied."""

    sites: tuple[Site, ...]
    pruner: Pruner | None
    codec: Codec | None

    def predicted_bytes(self, float_bytes: int) -> int:
        """Bit-packed codes and an entropy-coded mask. Coding the codes may save more."""
        layer = self.sites[0].layer
        gone = self.pruner.sparsity if self.pruner else 0.0
        bits = (1 - gone) * (self.codec.bits if self.codec else 8 * float_bytes)
        bits -= sum(share * math.log2(share) for share in (gone, 1 - gone) if share > 0)
        side = self.codec.side_bytes(layer) if self.codec else 0
        return math.ceil(bits * layer.rows * layer.columns / 8) + side


@attrs.frozen
class Plan:
    """`modules` has a row for each module with parameters; `bytes` predicts the file's size."""

    modules: tuple[ModuleReport, ...]
    bytes: int
    targets: tuple[WeightPlan, ...]


@attrs.define
class _Entry:
    name: str
    module: nn.Module
    match: rules.Match[Rule]
    layers: dict[str, Layer]
    skipped: str | None = None
    notes: list[str] = attrs.field(factory=list)


def make_plan(model: nn.Module, config: OptimizationConfig, *, has_calibration: bool) -> Plan:
    """Raise one `UserError` with every problem, or return the plan."""
    refuse(_model_problems(model))
    problems = [*config.conflicts(), *_unmatched(model, config)]
    entries = _entries(model, config, problems)
    users: dict[int, list[tuple[_Entry, str]]] = defaultdict(list)
    for entry in entries:
        for name, parameter in entry.module._parameters.items():
            if parameter is not None:
                users[id(parameter)].append((entry, name))
    targets = [target for tied in users.values() if (target := _target(tied, problems))]
    if not has_calibration:
        matches = {entry.name: entry.match for entry in entries}
        for target in targets:
            problems.extend(_uncalibrated(matches[target.sites[0].module], target))
    refuse(problems)
    modules = tuple(_reports(entries, targets))
    return Plan(modules, _file_bytes(model, modules, targets), tuple(targets))


def _uncalibrated(match: rules.Match[Rule], target: WeightPlan) -> Iterator[str]:
    assert match.config is not None
    unused = {"inputs"} if all(site.layer.hidden_input for site in target.sites) else set()
    methods = filter(None, (target.pruner, target.codec))
    for name, method in zip(match.config.methods, methods, strict=True):
        if method.needs() - unused:
            yield (
                f"{match.path}.{name}: these settings need calibration data, and there is none. "
                "Pass calibration=batches, or choose settings that work from the weights alone."
            )


def _model_problems(model: nn.Module) -> Iterator[str]:
    for name, parameter in model.named_parameters():
        if is_lazy(parameter):
            yield f'"{name}" is lazy and has no shape yet. Run the model on one batch first.'
        elif type(parameter).__name__ == "DTensor":
            yield "The model is sharded (FSDP), which compression can't follow. Use DDP."


def _unmatched(model: nn.Module, config: OptimizationConfig) -> Iterator[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern, rule in config.module_name_configs.items():
        at = f'{config.path}.module_name_configs: "{pattern}"'
        found = [m for name, m in modules.items() if rules.reach(pattern, name) is not None]
        if not found:
            yield f"{at} matches no module.{suggest(pattern, filter(None, modules))}"
        elif rule and all(unsupported_reason(module) for module in found):
            yield (
                f"{at} matches no module that can be compressed: {unsupported_reason(found[0])}. "
                "Remove the rule, or set it to null."
            )
    classes = {cls for module in modules.values() for cls in type(module).__mro__[:-1]}
    for key, rule in config.module_type_configs.items():
        at = f"{config.path}.module_type_configs.{getattr(key, '__name__', key)}"
        named = tuple(cls for cls in classes if rules.names_class(key, cls))
        found = [module for module in modules.values() if isinstance(module, named)]
        if not found and not rules.is_known_type(key):
            known = sorted({*SUPPORTED_NAMES, *(cls.__name__ for cls in classes)})
            yield f"{at}: no module is of this type.{suggest(key, known)}"
        elif found and rule and all(unsupported_reason(module) for module in found):
            yield f"{at}: {unsupported_reason(found[0])}. Remove the rule, or set it to null."


def _entries(model: nn.Module, config: OptimizationConfig, problems: list[str]) -> list[_Entry]:
    entries: dict[nn.Module, _Entry] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if next(module.parameters(recurse=False), None) is None and unsupported_reason(module):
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
        if module in entries:
            problems.extend(_tie_problems([entries[module], _Entry(name, module, match, {})]))
            continue
        parent = model.get_submodule(name.rpartition(".")[0])
        entry = entries[module] = _Entry(name, module, match, layers_of(module, parent))
        if match.config is None:
            entry.skipped = "its rule leaves it float" if match.label else "no rule covers it"
        else:
            entry.skipped = unsupported_reason(module)
    return list(entries.values())


def _tie_problems(entries: list[_Entry]) -> Iterator[str]:
    first = entries[0]
    for other in entries[1:]:
        if other.match.config != first.match.config:
            yield (
                f'"{first.name}" and "{other.name}" share one weight, but their rules differ '
                f"({first.match.path} and {other.match.path}). Give tied weights the same rule."
            )


def _target(tied: list[tuple[_Entry, str]], problems: list[str]) -> WeightPlan | None:
    """The target for one parameter, given every (module, name) that holds it."""
    sites = tuple(Site(e.name, name, e.layers[name]) for e, name in tied if name in e.layers)
    entries = [entry for entry, _ in tied]
    if not sites:
        return None
    if differing := list(_tie_problems(entries)):
        problems += differing
        return None
    if (rule := entries[0].match.config) is None:
        return None
    if len(sites) < len(tied) or len({site.layer.axis for site in sites}) > 1:
        names = " and ".join(f'"{entry.name}"' for entry in entries)
        for entry in entries:
            entry.skipped = f"{names} share this weight but use it in different ways"
        return None
    methods = []
    for name, method in rule.methods.items():
        for entry, site in zip(entries, sites, strict=True):
            if objection := method.objection(site.layer):
                if entry.match.exact or (substitute := method.substitute(site.layer)) is None:
                    problems.append(
                        f'{entry.match.path}.{name}: can\'t serve "{entry.name}": {objection}. '
                        "Give that module another rule, or null."
                    )
                else:
                    changes = _changes(method, substitute)
                    for user in entries:
                        user.notes.append(f"{name} uses {changes}: {objection}")
                    method = substitute
        methods.append(method)
    pruner = next((method for method in methods if isinstance(method, Pruner)), None)
    codec = next((method for method in methods if isinstance(method, Codec)), None)
    for entry, site in zip(entries, sites, strict=True):
        if codec and site.layer.hidden_input and codec.input_transform():
            entry.notes.append(f"input stays as it is: {site.layer.hidden_input}")
    return WeightPlan(sites, pruner, codec)


def _changes(old: Method, new: Method) -> str:
    before, after = (attrs.asdict(method) for method in (old, new))  # type: ignore[arg-type]
    changed = {key: value for key, value in after.items() if value != before[key]}
    return ", ".join(f"{key}: {'null' if v is None else v}" for key, v in changed.items())


def _reports(entries: list[_Entry], targets: list[WeightPlan]) -> Iterator[ModuleReport]:
    by_site = {(s.module, s.parameter): target for target in targets for s in target.sites}
    counted: set[int] = set()
    for entry in entries:
        size, own = 0, None
        for name, tensor in own_tensors(entry.module).items():
            target = by_site.get((entry.name, name))
            own = target or own
            if id(tensor) not in counted:
                counted.add(id(tensor))
                size += target.predicted_bytes(tensor.element_size()) if target else tensor.nbytes
        verdict = ModuleStatus(
            rule=entry.match.label,
            methods=list(entry.match.config.methods) if own and entry.match.config else [],
            skipped=None if own else entry.skipped,
            note="; ".join(dict.fromkeys(entry.notes)) or None,
        )
        name = next(name for name, p in entry.module._parameters.items() if p is not None)
        floats = 8 * latent(entry.module, name).element_size()
        yield verdict.report(
            entry.name,
            type(entry.module).__name__,
            bits=own.codec.bits if own and own.codec else floats,
            sparsity=own.pruner.sparsity if own and own.pruner else 0.0,
            size=size,
        )


def _file_bytes(
    model: nn.Module, modules: tuple[ModuleReport, ...], targets: list[WeightPlan]
) -> int:
    listed = {report.name for report in modules}
    tensors: list[tuple[str, Tensor]] = [
        (name, tensor)
        for name, module in model.named_modules()
        for tensor in own_tensors(module).values()
    ]
    return (
        sum(report.bytes for report in modules)
        + sum(tensor.nbytes for name, tensor in tensors if name not in listed)
        + _BYTES_PER_TENSOR * len(tensors)
        + _BYTES_PER_MODULE * len(modules)
        + _BYTES_PER_WEIGHT * len(targets)
        + _BYTES_PER_FILE
    )
