"""Choose widths and rules together, although a layer's time depends on several of the choices.

A layer takes about its input width times its output width, so times do not add up over groups as
divergences do. Near one choice they nearly do. So the table is solved there, and again near the
answer, until that stays the same.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from runner.search.allocation import Choice, Option, OptionTable
from runner.search.speed.cost_model import FLOAT, CostModel, Floats, Form, TimedFile, Work
from runner.search.speed.widths import Width

_MOST_ROUNDS = 5
# A compressed layer must promise this share of its time: a smaller gain is within the model's
# error, and is lost in converting the layer's inputs.
_LEAST_GAIN = 0.1
# The search for a time ends when its limits on the divergence are within this factor.
_CLOSE_FACTOR = 1.03


@attrs.frozen(kw_only=True)
class UnitOptions:
    """A unit's options with their forms. `index` is its place in the amounts of work."""

    index: int
    options: Sequence[Option]
    forms: Sequence[Form]


class TimedTable:
    """An `Allocator` whose "layer_ms" is the time of the whole file, as `costs` predicts it.

    A choice has an index for each open unit, and then one for each group of channels.

    Args:
        amounts: counts all units' work at some widths.
        fixed_forms: of all units, where the search chooses nothing.
    """

    def __init__(
        self,
        units: Sequence[UnitOptions],
        groups: Mapping[str, Sequence[Width]],
        amounts: Callable[[Mapping[str, int]], Floats],
        fixed_forms: Sequence[Form],
        costs: CostModel,
    ) -> None:
        self._units = list(units)
        self.groups = groups
        self._amounts = amounts
        self._fixed_forms = fixed_forms
        self._costs = costs
        self._group_options = [
            [Option(rule=None, bytes=0, divergence=width.divergence) for width in widths]
            for widths in groups.values()
        ]
        self._untimed = OptionTable([*(unit.options for unit in units), *self._group_options])
        self._float = self._untimed.least("divergence")

    def widths(self, choice: Choice) -> dict[str, int]:
        """Return the width of each group that the choice narrows."""
        indices = choice[len(self._units) :]
        return {
            name: widths[index].width
            for (name, widths), index in zip(self.groups.items(), indices, strict=True)
            if index < len(widths) - 1
        }

    def learn(self, choice: Choice, ms: float, error: float, unserved: Iterable[int] = ()) -> None:
        """Correct the predictions by the time that this choice's file really took.

        `unserved` are the positions in the choice of the units that no kernel served in it.
        """
        for position in unserved:
            unit = self._units[position]
            forms = list(unit.forms)
            if forms[choice[position]] != FLOAT:
                forms[choice[position]] = forms[choice[position]].without_kernel()
            self._units[position] = attrs.evolve(unit, forms=forms)
        self._costs = self._costs.with_file(TimedFile(self._work(choice), ms, error))

    def total(self, choice: Choice, quantity: str) -> float:
        if quantity == "layer_ms":
            return self._costs.ms(self._work(choice))
        return self._untimed.total(choice, quantity)

    def least(self, *quantities: str) -> Choice:
        found = self._settle(lambda table: table.least(*quantities), quantities[0])
        assert found is not None
        return found

    def best(self, goal: str, **limits: float) -> Choice | None:
        return self._settle(lambda table: table.best(goal, **limits), goal)

    def closest_within(self, ms: float) -> Choice:
        """Return the least divergent choice that takes at most `ms`, or else the fastest."""
        if self.total(self._float, "layer_ms") <= ms:
            return self._float
        found = self.least("layer_ms", "divergence")
        if self.total(found, "layer_ms") > ms:
            return found
        high = self.total(found, "divergence")
        low = high * 1e-12
        while high > _CLOSE_FACTOR * low:
            limit = math.sqrt(low * high)
            choice = self.best("layer_ms", divergence=limit)
            if choice and self.total(choice, "layer_ms") <= ms:
                found = choice
                high = min(limit, self.total(choice, "divergence"))
            else:
                low = limit
        return found

    def near(self, choice: Choice) -> OptionTable:
        """Give each option the time that it adds if all else is as in `choice`."""
        work = self._work(choice)
        rows = self.unit_options(choice, handicap=_LEAST_GAIN)
        widths = self.widths(choice)
        for (name, own), options in zip(self.groups.items(), self._group_options, strict=True):
            times = []
            for width in own:
                amounts = self._amounts(widths | {name: width.width})
                times.append(self._costs.ms(Work(amounts, work.forms)))
            added = [ms - min(times) for ms in times]
            rows.append(
                [attrs.evolve(o, layer_ms=ms) for o, ms in zip(options, added, strict=True)]
            )
        return OptionTable(rows)

    def unit_options(self, choice: Choice, handicap: float = 0.0) -> list[list[Option]]:
        """Give each unit's options their predicted time, at the widths of `choice`."""
        amounts = self._amounts(self.widths(choice))
        rows = []
        for unit in self._units:
            options = []
            for option, form in zip(unit.options, unit.forms, strict=True):
                ms = self._costs.layer_ms(unit.index, amounts[unit.index], form)
                if form != FLOAT:
                    ms *= 1 + handicap
                options.append(attrs.evolve(option, layer_ms=ms))
            rows.append(options)
        return rows

    def _settle(self, solve: Callable[[OptionTable], Choice | None], goal: str) -> Choice | None:
        """Solve near each answer in turn. All answers keep the limits, so the best one counts."""
        answers: list[Choice] = []
        choice = solve(self.near(self._float))
        while choice is not None and choice not in answers and len(answers) < _MOST_ROUNDS:
            answers.append(choice)
            choice = solve(self.near(choice))
        return min(answers, key=lambda answer: self._rank(answer, goal), default=None)

    def _rank(self, choice: Choice, goal: str) -> float:
        """Return the choice's total, where each compressed layer has its handicap in time."""
        total = self.total(choice, goal)
        if goal != "layer_ms":
            return total
        work = self._work(choice)
        for layer, form in enumerate(work.forms):
            if form != FLOAT:
                total += _LEAST_GAIN * self._costs.layer_ms(layer, work.amounts[layer], form)
        return total

    def _work(self, choice: Choice) -> Work:
        forms = list(self._fixed_forms)
        for unit, index in zip(self._units, choice, strict=False):
            forms[unit.index] = unit.forms[index]
        return Work(self._amounts(self.widths(choice)), tuple(forms))
