"""Time one file for each candidate, to learn the prices of work and which candidates save time."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial

from torch import nn

from runner.compression.lifecycle import compress
from runner.compression.recipe.config import (
    FinetuneConfig,
    ModuleOptimizationConfig,
    OptimizationConfig,
    Rule,
)
from runner.compression.slimming.groups import Channels
from runner.compression.slimming.refit import resized_copy
from runner.compression.tensor.calls import Inputs
from runner.pipeline.stages.trial_races import Raced, TrialRaces
from runner.search.speed.cost_model import FLOAT, CostModel, Floats, TimedFile
from runner.search.speed.work import WorkCounter, form_of
from runner.search.units import RecipeBuilder, Unit, rule_label

log = logging.getLogger(__name__)

# A candidate that would save less of the float model's time is not worth measuring.
_LEAST_SAVING = 0.05
# Unsteady races must show more of a gain, but at most this much more.
_MOST_DOUBT = 0.1


class Survey:
    """Only shapes and forms matter to a file's time, so these are calibrated on one batch.

    Attributes:
        notes: why candidates could not be timed.
    """

    def __init__(
        self,
        model: nn.Module,
        channels: Channels,
        counter: WorkCounter,
        recipes: RecipeBuilder,
        races: TrialRaces,
        batch: Inputs,
    ) -> None:
        self._model = model
        self._channels = channels
        self._counter = counter
        self._recipes = recipes
        self._races = races
        self._batch = batch
        self._float = TimedFile(counter.float_work(), races.float_time.ms)
        self._files = [self._float]
        self.notes: list[str] = []

    def run(
        self,
        units: Sequence[Unit],
        rules: Sequence[ModuleOptimizationConfig],
        widths: Mapping[str, int],
    ) -> tuple[CostModel, dict[int, list[Unit]]]:
        """Time each rule on all `units`, at these widths. Equal widths share an exporter's trace.

        Return the fitted costs, and by the index of each useful rule the units that it speeds up.
        """
        in_float = Raced(speedup=1.0)
        if widths:
            in_float = self._time([], None, widths)
        working = [unit for unit in units if self._whole_amounts(unit).any()]
        served = [self._served(working, rule, widths, in_float) for rule in rules]
        costs = CostModel(self._files)

        faster = {}
        for index, rule in enumerate(rules):
            savings = {unit: self._saving(costs, unit, rule) for unit in served[index]}
            if sum(savings.values()) >= _LEAST_SAVING * self._float.ms:
                faster[index] = [unit for unit, saving in savings.items() if saving]
        return costs, faster

    def _served(
        self,
        units: Sequence[Unit],
        rule: ModuleOptimizationConfig,
        widths: Mapping[str, int],
        in_float: Raced,
    ) -> list[Unit]:
        """Return the units that a kernel serves under `rule`, if together they beat float.

        If they don't, a few of them are unlikely to: each change of precision costs a conversion.
        """
        units = [unit for unit in units if unit.adapt_rule(rule, lacking="hessian")]
        while units:
            raced = self._time(units, rule, widths)
            if raced.speedup is None:
                break
            served = list(filter(raced.serves, units))
            doubt = min(2 * math.hypot(raced.error, in_float.error), _MOST_DOUBT)
            if raced.speedup >= (1 + _LEAST_SAVING + doubt) * (in_float.speedup or 1.0):
                return served
            if served == units:
                break
            units = served  # The others may have hidden a gain.
        return []

    def _whole_amounts(self, unit: Unit) -> Floats:
        amounts: Floats = self._float.work.amounts[self._counter.place(unit)]
        return amounts

    def _saving(self, costs: CostModel, unit: Unit, rule: Rule) -> float:
        """Predict what `rule` saves at the unit's whole width, where it saves most."""
        time = partial(costs.layer_ms, self._counter.place(unit), self._whole_amounts(unit))
        return max(time(FLOAT) - time(form_of(unit, rule)), 0.0)

    def _time(self, units: Sequence[Unit], rule: Rule, widths: Mapping[str, int]) -> Raced:
        """Time a file with `rule` on these units, and keep its time for the cost model."""
        chosen = {unit: rule and unit.adapt_rule(rule, lacking="hessian") for unit in units}
        recipe = self._recipes.with_choices(chosen)
        recipe.finetune = FinetuneConfig()

        key = ["shapes", widths, recipe.as_dict()]
        raced = self._races.race(key, partial(self._stand_in, widths, recipe), scored=False)
        label = "float"
        if rule:
            label = f"{rule_label(rule.as_dict())} on {len(units)} module(s)"
        if raced.speedup is None:
            self.notes.append(f"The search could not time {label}: {raced.failure}")
            return raced
        where = " at half the widths" if widths else ""
        log.info("With %s%s, the speed is %.2fx", label, where, raced.speedup)

        forms = {}
        for unit, own_rule in chosen.items():
            forms[unit] = form_of(unit, own_rule)
            if not raced.serves(unit):
                forms[unit] = forms[unit].without_kernel()
        work = self._counter.work(widths, forms)
        self._files.append(TimedFile(work, self._float.ms / raced.speedup, raced.error))
        return raced

    def _stand_in(self, widths: Mapping[str, int], recipe: OptimizationConfig) -> nn.Module:
        model = resized_copy(self._model, self._channels, widths)
        if list(recipe.all_rules()):
            compress(model, recipe, [self._batch])
        return model.cpu()
