"""Find the units that the search chooses rules for, and turn its choices into a recipe."""

from collections.abc import Mapping
from typing import Any

import attrs
from torch import nn

from runner.compression.methods import Need
from runner.compression.recipe.config import ModuleOptimizationConfig, OptimizationConfig, Rule
from runner.compression.recipe.ties import Site, parameter_uses
from runner.compression.tensor.layers import unsupported_reason


@attrs.frozen
class Unit:
    """Modules that take one rule: a module alone, or all that tied weights join.

    Attributes:
        weights: for each weight, the places that use it.
    """

    names: tuple[str, ...]
    weights: tuple[tuple[Site, ...], ...]

    @property
    def sites(self) -> list[Site]:
        return [site for sites in self.weights for site in sites]

    @property
    def count(self) -> int:
        """The number of values in the unit's weights. A tied weight counts once."""
        return sum(sites[0].layer.rows * sites[0].layer.columns for sites in self.weights)

    def adapt_rule(self, rule: ModuleOptimizationConfig, lacking: Need | None = None) -> Rule:
        """Adapt `rule` to these layers, with substitutes for the settings that can't serve them.

        `lacking` is a statistic that calibration can't give for them. Return None if a method has
        no substitute.
        """
        data = rule.as_dict()
        for name, method in rule.methods.items():
            for site in self.sites:
                if method.objection(site.layer) or lacking in method.needs():
                    substitute = method.substitute(site.layer)
                    if substitute is None:
                        return None
                    method = substitute
                    data[name] = _settings(method)
        return ModuleOptimizationConfig.from_dict(data)


def _settings(method: Any) -> dict[str, Any]:
    """Return the settings that differ from the defaults, and always `bits` or `sparsity`."""

    def is_shown(field: "attrs.Attribute[Any]", value: Any) -> bool:
        # A field that the class fixes, such as a binarizer's `bits`, is no config key.
        return field.init and (value != field.default or field.name in ("bits", "sparsity"))

    return attrs.asdict(method, filter=is_shown)


def find_units(model: nn.Module) -> list[Unit]:
    """Find every unit that can be compressed, whatever the rules say."""
    units: list[Unit] = []
    for uses in parameter_uses(model, model.named_modules(remove_duplicate=False)):
        if not uses.compressible:
            continue
        # A module takes one rule, so this weight joins every unit that has one of its modules.
        joined = [unit for unit in units if set(unit.names) & set(uses.modules)]
        units = [unit for unit in units if unit not in joined]
        names = [name for unit in joined for name in unit.names]
        names.extend(uses.modules)
        weights = [sites for unit in joined for sites in unit.weights]
        weights.append(uses.sites)
        units.append(Unit(tuple(dict.fromkeys(names)), tuple(weights)))
    return units


def uncovered_units(model: nn.Module, fixed: OptimizationConfig) -> list[Unit]:
    """Find the units that none of the user's rules covers."""
    return [unit for unit in find_units(model) if not _user_rules(model, fixed, unit)]


def _user_rules(model: nn.Module, fixed: OptimizationConfig, unit: Unit) -> dict[str, Rule]:
    """Return the rule of each of the unit's modules that the user's config covers."""
    matches = {name: fixed.match(name, model.get_submodule(name)) for name in unit.names}
    return {name: match.config for name, match in matches.items() if match.label}


class RecipeBuilder:
    """Joins choices to the user's rules. It keeps nothing of the model but names."""

    def __init__(self, model: nn.Module, fixed: OptimizationConfig) -> None:
        self._fixed = fixed.as_dict()
        self._added: dict[str, Rule] = {}
        self._tied: list[str] = []
        for unit in find_units(model):
            user_rules = _user_rules(model, fixed, unit)
            # A rule for one of several tied modules serves them all.
            rule = next(iter(user_rules.values()), None)
            uncovered = [name for name in unit.names if name not in user_rules]
            self._added.update(dict.fromkeys(uncovered, rule))
            if user_rules:
                self._tied.extend(uncovered)
        # A name covers the modules below it, so these need their old rule under their own name.
        for name in list(self._added):
            for below, module in model.get_submodule(name).named_modules(prefix=name):
                if not unsupported_reason(module):
                    self._added.setdefault(below, fixed.get_module_config(below, module))

    def before_search(self) -> OptimizationConfig:
        """Return the user's rules, extended to the modules that are tied to theirs."""
        recipe = OptimizationConfig.from_dict(self._fixed)
        for name in self._tied:
            recipe.set_module_name(name, self._added[name])
        return recipe

    def with_choices(self, chosen: Mapping[Unit, Rule]) -> OptimizationConfig:
        """Return the user's rules with the `chosen` ones. Other open units stay float."""
        recipe = OptimizationConfig.from_dict(self._fixed)
        named = {name: rule for unit, rule in chosen.items() for name in unit.names}
        for name, rule in (self._added | named).items():
            recipe.set_module_name(name, rule)
        return recipe


def rule_label(rule: Mapping[str, Any] | None) -> str:
    """Write a rule in one line: `prune sparsity=0.5 + quantize bits=4`."""
    methods = []
    for name, settings in (rule or {}).items():
        words = [f"{key}={str(value).lower()}" for key, value in settings.items()]
        methods.append(" ".join([name, *words]))
    return " + ".join(methods) or "float"
