"""Decide from the rules how wide each group of coupled channels stays."""

from collections.abc import Iterable, Iterator, Mapping

import attrs
from torch import nn

from runner.compression.attached.report import status_of
from runner.compression.attached.resizing import is_slimmed
from runner.compression.methods import Slimmer
from runner.compression.recipe.config import OptimizationConfig, Rule
from runner.compression.recipe.rules import Match
from runner.compression.slimming.coupling import failure_at, find_channels
from runner.compression.slimming.groups import Channels, Group
from runner.compression.slimming.refit import Slimming
from runner.compression.tensor.batches import first_batch
from runner.compression.tensor.calls import Inputs
from runner.compression.tensor.layers import unsupported_reason
from runner.errors import UserError, refuse

_UNTRACED = "the model can't be traced"


@attrs.frozen
class WidthPlan:
    """`notes` says, by module, why its outputs are not as wide as its own rule asks."""

    slimming: Slimming | None = None
    notes: dict[str, str] = attrs.field(factory=dict)


def slimmer_of(rule: Rule) -> tuple[str, Slimmer] | None:
    """Return the rule's slimmer with its name, if it has one."""
    methods = rule.methods if rule else {}
    slimmers = ((name, method) for name, method in methods.items() if isinstance(method, Slimmer))
    return next(slimmers, None)


def has_slimmer(config: OptimizationConfig) -> bool:
    return any(slimmer_of(rule) for _, rule in config.all_rules())


def plan_widths(
    model: nn.Module, config: OptimizationConfig, batches: Iterable[Inputs] | None
) -> WidthPlan:
    """Trace the model on the first of the calibration batches, if any rule slims it."""
    if not has_slimmer(config):
        return WidthPlan()
    layers = {name: own for name, own in model.named_modules() if not unsupported_reason(own)}
    matches = {name: config.match(name, module) for name, module in layers.items()}
    paths = {name: _path(match) for name, match in matches.items() if slimmer_of(match.config)}
    if not paths:
        return WidthPlan()
    first_path = next(iter(paths.values()))
    if is_slimmed(model):
        raise UserError(f"{first_path}: the model is already slimmed. Start from the float model.")
    batch = first_batch(batches)
    if batch is None:
        raise UserError(
            f"{first_path}: this needs calibration data, and there is none. "
            "Pass calibration=batches, or use data with a training split."
        )

    channels = find_channels(model, batch)
    if channels.untraced:
        note = f"not slimmed, because {_UNTRACED}: {channels.untraced}"
        return WidthPlan(notes=dict.fromkeys(paths, note))
    slimming = _choose(channels, matches)
    notes = dict(_notes(slimming, matches))
    if not slimming.widths:
        return WidthPlan(notes=notes)
    failure = failure_at(model, batch, channels, slimming.widths)
    if failure:
        raise UserError(
            f"{first_path}: the model does not run at these widths ({failure}). Keep more."
        )
    return WidthPlan(slimming, notes)


def _path(match: Match[Rule]) -> str:
    found = slimmer_of(match.config)
    assert found is not None
    return f"{match.path}.{found[0]}"


def _choose(channels: Channels, matches: Mapping[str, Match[Rule]]) -> Slimming:
    widths = {}
    slimmers = {}
    problems = []
    for group in channels.free:
        writer = _deciding_writer(group, matches)
        match = matches[writer]
        found = slimmer_of(match.config)
        if found is None:
            continue
        _, slimmer = found
        if match.exact and (slimmer.width or 0) > group.width:
            problems.append(
                f"{_path(match)}.width: {slimmer.width} is more than the {group.width} "
                f'{group.unit} of "{writer}". Give at most {group.width}.'
            )
        width = _asked_width(group, match)
        if width < group.width:
            widths[group.name] = width
            slimmers[group.name] = slimmer
    refuse(problems)
    return Slimming(channels, widths, slimmers)


def _asked_width(group: Group, match: Match[Rule]) -> int:
    found = slimmer_of(match.config)
    if found is None:
        return group.width
    return min(found[1].kept_width(group), group.width)


def _deciding_writer(group: Group, matches: Mapping[str, Match[Rule]]) -> str:
    """The most specific rule decides. Among equals one that slims does, and of those the widest."""

    def rank(writer: str) -> tuple[int, ...]:
        match = matches[writer]
        kind, _, _ = (match.label or "").partition(":")
        specificity = (kind == "name", kind == "type", match.exact)
        slims = slimmer_of(match.config) is not None
        # Another writer's rule may be meant for another group that it writes too.
        names_group = match.label == f"name:{group.name}"
        return *specificity, slims, names_group, _asked_width(group, match)

    return max(group.writers, key=rank)


def _notes(slimming: Slimming, matches: Mapping[str, Match[Rule]]) -> Iterator[tuple[str, str]]:
    for name, match in matches.items():
        if slimmer_of(match.config) is None:
            continue
        groups = [group for group in slimming.channels.groups if name in group.writers]
        frozen = [group for group in groups if group.frozen]
        if not groups:
            yield name, f"its outputs stay whole: {_why_no_group(name, slimming.channels)}"
        elif frozen:
            part = "its" if frozen == groups else "some of its"
            yield name, f"{part} outputs stay whole: {frozen[0].frozen}"
        for group in groups:
            width = slimming.widths.get(group.name, group.width)
            if not group.frozen and width != _asked_width(group, match):
                writer = _deciding_writer(group, matches)
                yield name, f'it keeps {width} {group.unit}, as it is coupled to "{writer}"'


def _why_no_group(name: str, channels: Channels) -> str:
    if name in channels.positions:
        return "it has only one"
    return "the trace shows no call of it as a plain convolution or linear layer"


def untraced_notes(model: nn.Module) -> list[str]:
    """Return a sentence if a rule could not slim this compressed model for want of a trace."""
    for module in model.modules():
        status = status_of(module)
        _, found, cause = (status.note or status.skipped or "").partition(_UNTRACED)
        if found:
            cause, _, _ = cause.partition("; ")
            return [f"No channels were removed, because {_UNTRACED}{cause}. Other methods apply."]
    return []
