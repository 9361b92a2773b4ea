"""Choose the methods for each weight, from the rules of the modules that use it."""

import math
from collections.abc import Iterator

import attrs
from torch import nn

from runner.compression.methods import Codec, Method, Pruner, Slimmer
from runner.compression.recipe import rules
from runner.compression.recipe.config import Rule
from runner.compression.recipe.ties import ParameterUses, Site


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


@attrs.define
class ModulePlan:
    """A module with its winning rule, and what planning has found to say about it."""

    name: str
    module: nn.Module
    match: rules.Match[Rule]
    skipped: str | None = None
    notes: list[str] = attrs.field(factory=list)


def weight_methods(rule: Rule) -> dict[str, Method]:
    """Return the rule's pruner and codec, by name."""
    methods = rule.methods if rule else {}
    return {name: method for name, method in methods.items() if not isinstance(method, Slimmer)}


def tie_problems(users: list[ModulePlan]) -> Iterator[str]:
    first, *others = users
    for other in others:
        if weight_methods(other.match.config) != weight_methods(first.match.config):
            yield (
                f'"{first.name}" and "{other.name}" share one weight, but their rules differ '
                f"({first.match.path} and {other.match.path}). Give tied weights the same rule."
            )


def plan_weight(
    uses: ParameterUses, users: list[ModulePlan], problems: list[str]
) -> WeightPlan | None:
    """Choose the methods for one parameter, and note on its `users` what differs from the rule."""
    if not uses.sites:
        return None
    conflicts = list(tie_problems(users))
    problems.extend(conflicts)
    asked = weight_methods(users[0].match.config)
    if conflicts or not asked:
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
    users: list[ModulePlan],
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


def calibration_problems(match: rules.Match[Rule], target: WeightPlan) -> Iterator[str]:
    """Yield an error for each of the weight's methods that can't do without calibration data."""
    not_needed = set()
    if all(site.layer.hidden_input for site in target.sites):
        not_needed.add("inputs")
    methods = [method for method in (target.pruner, target.codec) if method]
    for name, method in zip(weight_methods(match.config), methods, strict=True):
        if method.needs() - not_needed:
            yield (
                f"{match.path}.{name}: these settings need calibration data, and there is none. "
                "Pass calibration=batches, or choose settings that work from the weights alone."
            )
