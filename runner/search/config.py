"""Read the keys that turn an optimization config into a search."""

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
        """The checked candidates for the goal, without empty ones."""
        problems = []
        rules = []
        path = f"optimization.candidates.{self.minimize}"
        for index, data in enumerate(self.candidates.get(self.minimize, [])):
            try:
                rule = ModuleOptimizationConfig.from_dict(data, f"{path}.{index}")
            except UserError as error:
                problems.append(str(error))
                continue
            for name, method in rule.methods.items():
                if method.shared():
                    problems.append(
                        f"{path}.{index}.{name}: these settings act across modules, but the search "
                        "chooses for each module alone. Remove this candidate."
                    )
            if rule.methods:
                rules.append(rule)
        refuse(problems)
        if not rules:
            raise UserError(f"{path}: there is nothing to choose from. List some module configs.")
        return rules

    def announce(self) -> None:
        """Log what `task=plan` can say of the search before anything is trained."""
        log.info(
            "This plan shows your own rules only. Once the model is trained, the search chooses "
            "among %d candidates for each layer that no rule covers.",
            len(self.rules),
        )

    def allowed_drop(self, score: float) -> float | None:
        """Return what the float `score` may lose. None means as little as `max_bytes` permits."""
        if self.max_drop is not None:
            return self.max_drop
        if self.max_bytes is not None and self.minimize == "size":
            return None
        return _DEFAULT_SHARE * abs(score)


def read(node: Mapping[str, Any]) -> tuple[OptimizationConfig, SearchConfig | None]:
    """Split the `optimization` node into the user's own rules and the search, if it has one."""
    search_keys = attrs.fields_dict(SearchConfig)
    search_node = {
        key: value for key, value in node.items() if key in search_keys and value is not None
    }
    recipe_node = {key: value for key, value in node.items() if key not in search_keys}
    if "candidates" not in search_node:
        refuse(
            f"optimization.{key}: only a search takes it. Add optimization=auto."
            for key in search_node
        )
        return OptimizationConfig.from_dict(recipe_node), None

    # Unknown keys are refused here, so that the suggestion can name a key of the search too.
    problems = []
    known_keys = [*search_keys, *OptimizationConfig().as_dict()]
    for key in node:
        if key not in known_keys:
            problems.append(f"optimization.{key}: unknown key.{suggest(key, known_keys)}")
            del recipe_node[key]
    try:
        search = structure(search_node, SearchConfig, "optimization")
        search.rules  # noqa: B018 - Reading the candidates checks them.
    except UserError as error:
        problems.append(str(error))
    try:
        recipe = OptimizationConfig.from_dict(recipe_node)
    except UserError as error:
        problems.append(str(error))
    refuse(problems)
    if recipe.global_config:
        raise UserError(
            "optimization.global_config: it would cover every module and leave nothing to search. "
            "Fix some modules with module_name_configs or module_type_configs instead."
        )
    return recipe, search
