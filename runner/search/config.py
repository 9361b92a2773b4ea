"""Read the keys that turn an optimization config into a search."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import attrs

from runner.compression.methods import Slimmer
from runner.compression.recipe.config import ModuleOptimizationConfig, OptimizationConfig, Rule
from runner.compression.recipe.widths import slimmer_of
from runner.errors import UserError, refuse, suggest
from runner.exporting.contract import Exporter
from runner.parsing.schema import Positive, Range, structure

log = logging.getLogger(__name__)
Goal = Literal["size", "latency"]
# Without a budget, the score may lose this share of itself.
_DEFAULT_SHARE = 0.01
_DEFAULT_CONFIDENCE = 0.9
_ONLY_FAST = "optimization.min_speedup: only the search for speed takes it. Use optimization=fast."


@attrs.frozen(kw_only=True)
class SearchConfig:
    """A budget, and for each goal the module configs that the search may choose from."""

    candidates: dict[Literal["size", "latency", "speed"], list[dict[str, Any]]]
    max_drop: Annotated[float, Range(0)] | None = None
    max_bytes: Positive | None = None
    min_speedup: Annotated[float, Range(above=1)] | None = None
    minimize: Goal = "size"
    confidence: Annotated[float, Range(0.5, below=1)] | None = None

    @property
    def wanted_confidence(self) -> float:
        """How sure the search has to be that the drop holds on new data. 0.5 leaves no margin."""
        if self.is_fast:
            return 0.5
        return self.confidence or _DEFAULT_CONFIDENCE

    @property
    def is_fast(self) -> bool:
        """Whether this is `optimization=fast`, which chooses widths too."""
        return "speed" in self.candidates

    @property
    def preset(self) -> str:
        return "optimization=fast" if self.is_fast else "optimization=auto"

    @property
    def rules(self) -> list[ModuleOptimizationConfig]:
        """The candidates for a module's weights."""
        return [rule for rule in self.checked_candidates() if not slimmer_of(rule)]

    @property
    def slimming(self) -> Rule:
        """The candidate that removes channels. The search gives it each group's width."""
        return next(filter(slimmer_of, self.checked_candidates()), None)

    @property
    def slimmer(self) -> Slimmer | None:
        """That candidate's method."""
        named = slimmer_of(self.slimming)
        return named[1] if named else None

    def sizing_exporter(self, exporters: Mapping[str, Exporter]) -> Exporter | None:
        """Return the first exporter, if it has candidates and the search is for size."""
        first = next(iter(exporters.values()), None)
        if first is None or not first.candidates or self.is_fast or self.minimize != "size":
            return None
        return first

    def for_format(self, exporter: Exporter | None) -> Self:
        """Take the exporter's candidates in place of ours."""
        if exporter is None:
            return self
        return attrs.evolve(self, candidates={"size": list(exporter.candidates)})

    def checked_candidates(self) -> list[ModuleOptimizationConfig]:
        """Read the candidates for the goal, without empty ones."""
        problems = []
        rules: list[ModuleOptimizationConfig] = []
        goal: Literal["size", "latency", "speed"] = "speed" if self.is_fast else self.minimize
        path = f"optimization.candidates.{goal}"
        for index, data in enumerate(self.candidates.get(goal, [])):
            try:
                rule = ModuleOptimizationConfig.from_dict(data, f"{path}.{index}")
            except UserError as error:
                problems.append(str(error))
                continue
            for name, method in rule.methods.items():
                if isinstance(method, Slimmer):
                    reason = self._unsearchable_reason(rule, name, rules)
                    if reason:
                        problems.append(f"{path}.{index}.{name}: {reason}")
                elif method.shared():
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

    def _unsearchable_reason(
        self, rule: ModuleOptimizationConfig, name: str, earlier: list[ModuleOptimizationConfig]
    ) -> str | None:
        """Say what is wrong with a candidate whose method `name` removes channels."""
        if not self.is_fast:
            return "only optimization=fast chooses widths. Use that, or remove this candidate."
        if len(rule.methods) > 1 or any(map(slimmer_of, earlier)):
            return (
                f"widths combine with all other candidates, so list {{{name}: {{}}}} once, alone."
            )
        if {"keep", "width"} & set(rule.as_dict()[name]):
            return "the search chooses the widths. Remove keep and width."
        return None

    def conflicts(self) -> list[str]:
        """List an error for each key that belongs to the other search."""
        problems = []
        if self.min_speedup is not None and not self.is_fast:
            problems.append(_ONLY_FAST)
        if self.is_fast and self.confidence is not None:
            problems.append(
                "optimization.confidence: only optimization=auto leaves a margin. With "
                "optimization=fast, lower optimization.max_drop instead."
            )
        elif self.confidence is not None and self.allowed_drop(1.0) is None:
            problems.append(
                "optimization.confidence: it applies to a drop, and max_bytes is the only budget. "
                "Add optimization.max_drop, or leave it out."
            )
        if self.is_fast and self.max_bytes is not None:
            problems.append(
                "optimization.max_bytes: optimization=fast takes max_drop and min_speedup only. "
                "For speed within a size, use optimization=auto optimization.minimize=latency."
            )
        return problems

    def announce(self) -> None:
        """Log what `task=plan` can say of the search before anything is trained."""
        if self.slimming:
            log.info(
                "This plan shows your own rules only. Once the model is trained, the search "
                "chooses widths, and among %d other candidates, for the layers that no rule "
                "covers. To see which channels can go, plan optimization=slim.",
                len(self.rules),
            )
            return
        log.info(
            "This plan shows your own rules only. Once the model is trained, the search chooses "
            "among %d candidates for each layer that no rule covers.",
            len(self.rules),
        )

    def allowed_drop(self, score: float) -> float | None:
        """Return what the float `score` may lose. None means as little as the budget permits."""
        if self.max_drop is not None:
            return self.max_drop
        if self.max_bytes is not None and self.minimize == "size":
            return None
        if self.min_speedup is not None:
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
        if "min_speedup" in search_node:
            raise UserError(_ONLY_FAST)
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
        problems += search.conflicts()
        if "confidence" not in node and not search.is_fast:
            # The first release's configs lack the key, and left no margin.
            search = attrs.evolve(search, confidence=0.5)
        search.checked_candidates()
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
    if search.slimming:
        refuse(
            f"{path}: optimization=fast chooses the widths, so a rule of yours can't set one. A "
            "module with any other rule keeps its outputs."
            for path, rule in recipe.all_rules()
            if slimmer_of(rule)
        )
    return recipe, search
