"""Choose one option for each unit: a multiple-choice knapsack, solved by HiGHS."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import attrs
import numpy as np

from runner.runs.pareto import pareto_front

# For each unit, the index of one of its options.
Choice = tuple[int, ...]
# A limit in nodes, unlike one in seconds, gives the same answer on every machine.
_SOLVER_OPTIONS = {"mip_rel_gap": 1e-3, "node_limit": 2000}


@attrs.frozen(kw_only=True)
class Option:
    """A rule for a unit, and what it does if all other units stay float.

    Attributes:
        rule: None for staying float.
        probed: `divergence` comes from a run of the model, and is no estimate.
        layer_ms: the time of the unit's layers; only where latency is minimized.
    """

    rule: dict[str, Any] | None
    bytes: int
    divergence: float
    probed: bool = False
    layer_ms: float | None = None


class Allocator(Protocol):
    """What a search asks of its options. `OptionTable` explains the methods."""

    def total(self, choice: Choice, quantity: str) -> float: ...

    def least(self, *quantities: str) -> Choice: ...

    def best(self, goal: str, **limits: float) -> Choice | None: ...


@attrs.frozen
class _Variable:
    """An option as the solver sees it. `values` holds the goal, then each limited quantity."""

    unit: int
    index: int
    values: list[float]


@attrs.frozen
class OptionTable:
    """Each unit's options. A quantity is the name of one of `Option`'s numbers."""

    units: Sequence[Sequence[Option]]

    def total(self, choice: Choice, quantity: str) -> float:
        """Add up a quantity over the chosen options."""
        chosen = (options[index] for options, index in zip(self.units, choice, strict=True))
        return float(sum(getattr(option, quantity) for option in chosen))

    def least(self, *quantities: str) -> Choice:
        """Return the choice with the least of the first quantity. The others break ties."""
        choice = []
        for options in self.units:
            ranks = [[getattr(option, name) for name in quantities] for option in options]
            choice.append(ranks.index(min(ranks)))
        return tuple(choice)

    def best(self, goal: str, **limits: float) -> Choice | None:
        """Return the choice with the least `goal` whose totals keep `limits`, or None."""
        variables = self._variables(goal, limits)
        units_with_options = {variable.unit for variable in variables}
        if len(units_with_options) < len(self.units):
            return None
        return _solve(variables, len(self.units), list(limits.values()))

    def _variables(self, goal: str, limits: Mapping[str, float]) -> list[_Variable]:
        """List the options that no other of their unit beats, and that break no limit alone."""
        names = [goal, *limits]
        variables = []
        for unit, options in enumerate(self.units):
            points = [[float(getattr(option, name)) for name in names] for option in options]
            for index in pareto_front(points):
                limited = zip(points[index][1:], limits.values(), strict=True)
                if all(value <= limit for value, limit in limited):
                    variables.append(_Variable(unit, index, points[index]))
        return variables


def _solve(variables: list[_Variable], unit_count: int, limits: list[float]) -> Choice | None:
    """Pick one variable of each unit, for the least total cost within the limits."""
    from scipy import optimize, sparse

    units = [variable.unit for variable in variables]
    costs, *loads = np.array([variable.values for variable in variables]).T

    # The solver's tolerances are absolute, so all is scaled to the order of the answer.
    scale = sum(costs[np.equal(units, unit)].min() for unit in range(unit_count))
    if scale == 0:
        scale = min(costs[costs > 0], default=1.0)
    costs = np.minimum(costs / scale, 1e12)

    membership = sparse.csr_array((np.ones(len(units)), (units, np.arange(len(units)))))
    constraints = [optimize.LinearConstraint(membership, 1, 1)]
    for load, limit in zip(loads, limits, strict=True):
        if limit > 0:
            constraints.append(optimize.LinearConstraint(1e4 * load / limit, ub=1e4))

    with _without_native_output():
        result = optimize.milp(
            costs,
            integrality=1,
            bounds=optimize.Bounds(0, 1),
            constraints=constraints,
            options=dict(_SOLVER_OPTIONS),
        )
    if result.x is None:
        return None
    return tuple(variable.index for variable, x in zip(variables, result.x, strict=True) if x > 0.5)


@contextmanager
def _without_native_output() -> Iterator[None]:
    """HiGHS prints a line for its developers when it repairs a solution, whatever its options."""
    stdout = os.dup(1)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
