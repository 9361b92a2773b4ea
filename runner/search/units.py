"""What the search chooses for, and the recipe that its choices make."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import attrs
from torch import nn

from runner.compression.methods import Need
from runner.compression.recipe.config import ModuleOptimizationConfig, OptimizationConfig, Rule
from runner.compression.recipe.plan import Site
from runner.compression.tensor.layers import layers_of, unsupported_reason


@attrs.frozen
class Unit:
    """Modules that take one rule: a module alone, or all that tied weights join.

    Attributes:
        weights: for each weight, the places that use it.
    """

    names: tuple[str, ...]
    weights: tuple[tuple[Site, ...], ...]

    @property
    def count(self) -> int:
        return sum(sites[0].layer.rows * sites[0].layer.columns for sites in self.weights)

    def serving(self, rule: ModuleOptimizationConfig, lacking: Need | None = None) -> Rule:
        """`rule`, with substitutes for settings that can't serve these layers; None if none can.

        `lacking` is what calibration can't tell of them.
        """
        data = rule.as_dict()
        for name, method in rule.methods.items():
            for site in (site for sites in self.weights for site in sites):
                if method.objection(site.layer) or lacking in method.needs():
                    if (substitute := method.substitute(site.layer)) is None:
                        return None
                    data[name] = _settings(method := substitute)
        return ModuleOptimizationConfig.from_dict(data)


def _settings(method: Any) -> dict[str, Any]:
    """All that differs from the defaults, and the fields that every such method has."""
    return attrs.asdict(
        method, filter=lambda key, value: value != key.default or key.name in ("bits", "sparsity")
    )


def find_units(model: nn.Module) -> list[Unit]:
    """Every unit that can be compressed, whatever the rules say."""
    users: dict[int, list[tuple[str, str, nn.Module]]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        for key, parameter in module._parameters.items():
            if parameter is not None:
                users[id(parameter)].append((name, key, module))
    units: list[Unit] = []
    for tied in users.values():
        sites = tuple(
            Site(name, key, layer)
            for name, key, module in tied
            if (layer := layers_of(module, model.get_submodule(name.rpartition(".")[0])).get(key))
        )
        if len(sites) < len(tied) or len({site.layer.axis for site in sites}) > 1:
            continue
        names = [site.module for site in sites]
        joined = [unit for unit in units if set(unit.names) & set(names)]
        units = [unit for unit in units if unit not in joined]
        names = [*(name for unit in joined for name in unit.names), *names]
        weights = (*(weight for unit in joined for weight in unit.weights), sites)
        units.append(Unit(tuple(dict.fromkeys(names)), weights))
    return units


def open_units(model: nn.Module, fixed: OptimizationConfig) -> list[Unit]:
    """The units that none of the user's rules covers."""
    return [unit for unit in find_units(model) if not _own_rules(model, fixed, unit)]


def _own_rules(model: nn.Module, fixed: OptimizationConfig, unit: Unit) -> dict[str, Rule]:
    matches = {name: fixed.match(name, model.get_submodule(name)) for name in unit.names}
    return {name: match.config for name, match in matches.items() if match.label}


class Recipes:
    """Joins choices to the user's rules. It keeps nothing of the model but names."""

    def __init__(self, model: nn.Module, fixed: OptimizationConfig) -> None:
        self._fixed = fixed.as_dict()
        self._added: dict[str, Rule] = {}
        self._tied: list[str] = []
        for unit in find_units(model):
            own = _own_rules(model, fixed, unit)
            # A rule for one of several tied modules serves them all.
            rule = next(iter(own.values()), None)
            self._added |= {name: rule for name in unit.names if name not in own}
            self._tied += [name for name in unit.names if own and name not in own]
        # A name covers the modules below it, so these need their old rule under their own name.
        for name in list(self._added):
            for below, module in model.get_submodule(name).named_modules(prefix=name):
                if not unsupported_reason(module):
                    self._added.setdefault(below, fixed.get_module_config(below, module))

    def before_search(self) -> OptimizationConfig:
        """The user's rules, and those that ties draw from them."""
        recipe = OptimizationConfig.from_dict(self._fixed)
        for name in self._tied:
            recipe.set_module_name(name, self._added[name])
        return recipe

    def with_choices(self, chosen: Mapping[Unit, Rule]) -> OptimizationConfig:
        """Open units that are not among the `chosen` stay float."""
        recipe = OptimizationConfig.from_dict(self._fixed)
        named = {name: rule for unit, rule in chosen.items() for name in unit.names}
        for name, rule in (self._added | named).items():
            recipe.set_module_name(name, rule)
        return recipe


def label(rule: Mapping[str, Any] | None) -> str:
    """A rule in one line: `prune sparsity=0.5 + quantize bits=4`."""
    methods = (
        " ".join([name, *(f"{key}={str(value).lower()}" for key, value in settings.items())])
        for name, settings in (rule or {}).items()
    )
    return " + ".join(methods) or "float"
