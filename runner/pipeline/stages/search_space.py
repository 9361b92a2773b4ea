"""Measure what a search may choose from, and turn its choices into recipes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import attrs
import torch
from torch import nn

from runner.compression.methods import Slimmer
from runner.compression.recipe.config import (
    FinetuneConfig,
    ModuleOptimizationConfig,
    OptimizationConfig,
    Rule,
)
from runner.compression.recipe.passes import apply_passes
from runner.compression.slimming.coupling import find_channels
from runner.compression.slimming.groups import Channels, Group
from runner.compression.slimming.statistics import ChannelStats, measure_channels
from runner.compression.tensor.calls import Inputs, map_tensors
from runner.pipeline.stages.backends import Backends
from runner.pipeline.stages.search_sizes import FormatSizes
from runner.pipeline.stages.survey import Survey
from runner.pipeline.stages.trial_races import TrialRaces
from runner.search import latency, sensitivity
from runner.search.allocation import Allocator, Choice, Option, OptionTable
from runner.search.cache import MeasurementCache
from runner.search.config import SearchConfig
from runner.search.probes import ProbeData, Rules
from runner.search.speed.cost_model import FLOAT, Form
from runner.search.speed.table import TimedTable, UnitOptions
from runner.search.speed.widths import WidthProber, possible_widths
from runner.search.speed.work import WorkCounter, form_of
from runner.search.units import RecipeBuilder, Unit, uncovered_units

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class SearchSpace:
    """The options of the open units and, in a `TimedTable`, the widths of the open groups.

    Attributes:
        slimming: the candidate that narrows groups, if there is one.
        channel_stats: ranks those groups, once.
    """

    units: Sequence[Unit]
    options: OptionTable
    table: Allocator
    recipes: RecipeBuilder
    groups: Sequence[Group] = ()
    slimming: Rule = None
    channel_stats: Callable[[], ChannelStats] | None = None
    notes: Sequence[str] = ()

    def widths(self, choice: Choice) -> dict[str, int]:
        """Return the width of each group that the choice narrows."""
        if isinstance(self.table, TimedTable):
            return self.table.widths(choice)
        return {}

    def timed_options(self, choice: Choice) -> OptionTable:
        """Return `options`; where files are raced, with the layers' times that `choice` implies."""
        if isinstance(self.table, TimedTable):
            return OptionTable(self.table.unit_options(choice))
        return self.options

    def recipe(self, choice: Choice, finetune: FinetuneConfig | None = None) -> OptimizationConfig:
        """Join a choice to the user's rules, with `finetune` in place of their fine-tuning."""
        chosen: dict[Unit, Rule] = {}
        for unit, options, index in zip(self.units, self.options.units, choice, strict=False):
            chosen[unit] = _rule_of(options[index])
        recipe = self.recipes.with_choices(chosen)
        for name, width in self.widths(choice).items():
            assert self.slimming is not None
            rule = {
                method: {**settings, "width": width}
                for method, settings in self.slimming.as_dict().items()
            }
            others = recipe.module_name_configs.get(name)
            recipe.set_module_name(name, rule | (others.as_dict() if others else {}))
        recipe.finetune = finetune or FinetuneConfig()
        return recipe


class SpaceMeasurer:
    """Measures on `model`, which is float. `load_float` makes it anew, so no result holds it."""

    def __init__(
        self,
        model: nn.Module,
        load_float: Callable[[], nn.Module],
        *,
        config: SearchConfig,
        own_rules: OptimizationConfig,
        backends: Backends,
        device: torch.device,
        cache: MeasurementCache,
    ) -> None:
        workload = backends.workload
        samples = workload.samples
        train = workload.data.loaders.train
        calibration = samples.calibration(device)
        assert train is not None and calibration is not None
        self._data = ProbeData(
            train=train,
            calibration=calibration,
            inputs=partial(samples.inputs, device=device),
            outputs=workload.task.objective.form,
            scratch=cache.folder,
        )
        prepared = partial(_prepared, example=samples.example(2), device=device)
        self._model = prepared(model)
        self._new_model = lambda: prepared(load_float())
        self._config = config
        self._own_rules = own_rules
        self._backends = backends
        self._device = device
        self._cache = cache
        self._units = uncovered_units(model, own_rules)
        self._recipes = RecipeBuilder(model, own_rules)

    def by_layer(self, sizes: FormatSizes | None = None) -> SearchSpace:
        """Give each option its bytes and divergence, and for latency its layers' time in torch."""
        options = self._sensitivities(self._units, self._config.rules)
        if sizes is not None:
            pairs = zip(self._units, options, strict=True)
            options = [sizes.of_options(self._model, unit, own) for unit, own in pairs]
        if self._config.minimize == "latency":
            options = latency.add_layer_times(
                self._model.cpu(),
                self._units,
                options,
                self._cache,
                example=self._backends.example(),
                mode=self._backends.mode,
                threads=self._backends.benchmark.threads,
            )
        table = OptionTable(options)
        return SearchSpace(units=self._units, options=table, table=table, recipes=self._recipes)

    def by_file(self, races: TrialRaces) -> SearchSpace:
        """Add the widths, and predict the time of the whole file from a few that are raced."""
        model = self._model
        notes = []
        if races.float_time.failure:
            notes.append(
                "The search timed the packed file in torch, as the float model can't be exported: "
                f"{races.float_time.failure}"
            )

        # 1. Find the groups of channels that may be narrowed.
        slimmer = self._config.slimmer
        channels = Channels()
        if slimmer:
            example = self._backends.workload.samples.example(2)
            channels = find_channels(model, self._on_device(example))
        groups = _open_groups(channels, self._units, slimmer)
        if slimmer and not groups:
            why = channels.untraced or "none is free; task=plan optimization=slim says why"
            notes.append(f"The search removes no channels: {why.rstrip('.')}.")

        # 2. Time a few files.
        timed = self._on_device(self._backends.example())
        counter = WorkCounter(model, self._recipes.with_choices({}), channels, timed)
        batch = next(iter(self._data.calibration))
        survey = Survey(model, channels, counter, self._recipes, races, batch)
        costs, faster = survey.run(self._units, self._config.rules, _half_widths(groups, slimmer))

        # 3. Measure what each width, and each candidate that saves time, does to the outputs.
        stats = cache(partial(_rank, self._new_model, channels, self._data, groups, slimmer))
        widths = []
        if slimmer:
            widths = WidthProber(model, slimmer, stats, self._data, self._cache).measure(groups)
        options = self._useful_options(faster)

        unit_options = []
        for unit, own in zip(self._units, options, strict=True):
            forms = [form_of(unit, _rule_of(option)) for option in own]
            unit_options.append(UnitOptions(index=counter.place(unit), options=own, forms=forms))
        group_widths = {group.name: own for group, own in zip(groups, widths, strict=True)}
        return SearchSpace(
            units=self._units,
            options=OptionTable(options),
            table=TimedTable(unit_options, group_widths, counter.amounts, counter.own_forms, costs),
            recipes=self._recipes,
            groups=groups,
            slimming=self._config.slimming,
            channel_stats=stats if groups else None,
            notes=[*notes, *survey.notes],
        )

    def _on_device(self, inputs: Inputs) -> Inputs:
        moved: Inputs = map_tensors(lambda x: x.to(self._device), inputs)
        return moved

    def _sensitivities(self, units: Sequence[Unit], rules: Rules) -> list[list[Option]]:
        return sensitivity.measure(self._model, units, rules, self._data, self._cache)

    def _useful_options(self, faster: Mapping[int, Sequence[Unit]]) -> list[list[Option]]:
        """Measure the candidates that make a unit faster. A limit on bytes may need any."""
        rules = self._config.rules
        if self._config.max_bytes is not None:
            return self._sensitivities(self._units, rules)

        forms: dict[Unit, set[Form]] = {unit: {FLOAT} for unit in self._units}
        for index, units in faster.items():
            for unit in units:
                forms[unit].add(form_of(unit, rules[index]))
        options = {
            unit: [Option(rule=None, bytes=4 * unit.count, divergence=0.0)] for unit in self._units
        }
        measured = [unit for unit in self._units if len(forms[unit]) > 1]
        found = self._sensitivities(measured, [rules[index] for index in faster])
        for unit, own in zip(measured, found, strict=True):
            options[unit] = [one for one in own if form_of(unit, _rule_of(one)) in forms[unit]]
        return list(options.values())


def _prepared(model: nn.Module, example: Inputs, device: torch.device) -> nn.Module:
    apply_passes(model.eval(), None, [example])
    return model.to(device)


def _rule_of(option: Option) -> Rule:
    if option.rule:
        return ModuleOptimizationConfig.from_dict(option.rule)
    return None


def _open_groups(channels: Channels, units: Sequence[Unit], slimmer: Slimmer | None) -> list[Group]:
    """Pick the groups that can be narrower, and that no layer with a rule of the user's writes."""
    open_names = {name for unit in units for name in unit.names}
    return [
        group
        for group in channels.free
        if slimmer and open_names.issuperset(group.writers) and possible_widths(group, slimmer)
    ]


def _half_widths(groups: Sequence[Group], slimmer: Slimmer | None) -> dict[str, int]:
    widths = {}
    for group in groups:
        assert slimmer is not None
        distances = {own: abs(own - group.width / 2) for own in possible_widths(group, slimmer)}
        widths[group.name] = min(distances, key=distances.__getitem__)
    return widths


def _rank(
    float_model: Callable[[], nn.Module],
    channels: Channels,
    data: ProbeData,
    groups: Sequence[Group],
    slimmer: Slimmer | None,
) -> ChannelStats:
    assert slimmer is not None
    log.info("Ranking the channels of %d group(s)", len(groups))
    slimmers = {group.name: slimmer for group in groups}
    return measure_channels(float_model(), channels, data.calibration, slimmers)
