"""The keys that turn an optimization config into a search."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import attrs

from runner.compression.recipe.config import ModuleOptimizationConfig, OptimizationConfig
from runner.errors import UserError, refuse, suggest
from runner.parsing.schema import Positive, Range, structure

log = logging.getLogger(__name__)
Goal = Literal["size", "latency"]
# Without a budget, the score may lose this share of itself.
_DEFAULT_SHARE = 0.01


@attrs.frozen(kw_only=True)
class SearchConfig:
    """A budget, and for each goal the module configs that the search may choose from."""

    candidates: dict[Goal, list[dict[str, Any]]]
    max_drop: Annotated[float, Range(0)] | None = None
    max_bytes: Positive | None = None
    minimize: Goal = "size"

    @property
    def rules(self) -> list[ModuleOptimizationConfig]:
        problems, rules = [], []
        at = f"optimization.candidates.{self.minimize}"
        for index, data in enumerate(self.candidates.get(self.minimize, [])):
            try:
                rules.append(ModuleOptimizationConfig.from_dict(data, f"{at}.{index}"))
            except UserError as error:
                problems.append(str(error))
                continue
            problems += [
                f"{at}.{index}.{name}: these settings act across modules, but the search chooses "
                "for each module alone. Remove this candidate."
                for name, method in rules[-1].methods.items()
                if method.shared()
            ]
        refuse(problems)
        if not any(rule.methods for rule in rules):
            raise UserError(f"{at}: there is nothing to choose from. List some module configs.")
        return [rule for rule in rules if rule.methods]

    def announce(self) -> None:
        """What `task=plan` can say before anything is trained."""
        log.info(
            "This plan shows your own rules only. Once the model is trained, the search chooses "
            "among %d candidates for each layer that no rule covers.",
            len(self.rules),
        )

    def allowed_drop(self, score: float) -> float | None:
        """What the float model's `score` may lose. None: as little as `max_bytes` permits."""
        if self.max_drop is not None:
            return self.max_drop
        if self.max_bytes is not None and self.minimize == "size":
            return None
        return _DEFAULT_SHARE * abs(score)


def read(node: Mapping[str, Any]) -> tuple[OptimizationConfig, SearchConfig | None]:
    """The ordinary part of the `optimization` node, and the search if it asks for one."""
    keys = attrs.fields_dict(SearchConfig)
    own = {key: value for key, value in node.items() if key in keys and value is not None}
    rest = {key: value for key, value in node.items() if key not in keys}
    if "candidates" not in own:
        refuse(f"optimization.{key}: only a search takes it. Add optimization=auto." for key in own)
        return OptimizationConfig.from_dict(rest), None
    known = [*keys, *OptimizationConfig().as_dict()]
    problems = [
        f"optimization.{key}: unknown key.{suggest(key, known)}" for key in rest if key not in known
    ]
    try:
        search = structure(own, SearchConfig, "optimization")
        search.rules  # noqa: B018
    except UserError as error:
        problems.append(str(error))
    try:
        recipe = OptimizationConfig.from_dict({k: v for k, v in rest.items() if k in known})
    except UserError as error:
        problems.append(str(error))
    refuse(problems)
    if recipe.global_config:
        raise UserError(
            "optimization.global_config: it would cover every module and leave nothing to search. "
            "Fix some modules with module_name_configs or module_type_configs instead."
        )
    return recipe, search
