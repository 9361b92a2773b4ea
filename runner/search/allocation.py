"""Choosing one option for each unit: a multiple-choice knapsack, solved by HiGHS."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

Choice = tuple[int, ...]
# A limit in nodes, unlike one in seconds, gives the same answer on every machine.
_SOLVER = {"mip_rel_gap": 1e-3, "node_limit": 2000}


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


def front(points: Sequence[Sequence[float]]) -> list[int]:
    """The indices of the points that no other beats or equals in every coordinate."""
    kept: list[int] = []
    for index in sorted(range(len(points)), key=lambda index: tuple(points[index])):
        pairs = (zip(points[other], points[index], strict=True) for other in kept)
        if not any(all(theirs <= ours for theirs, ours in pair) for pair in pairs):
            kept.append(index)
    return kept


@attrs.frozen
class OptionTable:
    """Each unit's options. A quantity is the name of one of `Option`'s numbers."""

    units: Sequence[Sequence[Option]]

    def total(self, choice: Choice, quantity: str) -> float:
        chosen = (options[index] for options, index in zip(self.units, choice, strict=True))
        return float(sum(getattr(option, quantity) for option in chosen))

    def least(self, *quantities: str) -> Choice:
        """The choice with the least of the first quantity; the others break ties."""
        keys = ([[getattr(o, name) for name in quantities] for o in unit] for unit in self.units)
        return tuple(key.index(min(key)) for key in keys)

    def best(self, goal: str, **limits: float) -> Choice | None:
        """The choice with the least `goal` whose totals keep `limits`; None if there is none."""
        from scipy import optimize, sparse

        names = [goal, *limits]
        owners, places, rows = [], [], []
        for unit, options in enumerate(self.units):
            points = [[float(getattr(option, name)) for name in names] for option in options]
            for index in front(points):
                if all(v <= limit for v, limit in zip(points[index][1:], limits.values())):  # noqa: B905
                    owners.append(unit)
                    places.append(index)
                    rows.append(points[index])
        if len(set(owners)) < len(self.units):
            return None
        costs, *loads = np.array(rows).T
        # The solver's tolerances are absolute, so all is scaled to the order of the answer.
        floor = sum(costs[np.equal(owners, unit)].min() for unit in range(len(self.units)))
        costs = costs / (floor or min(costs[costs > 0], default=1.0))
        one_each = sparse.csr_array((np.ones(len(owners)), (owners, np.arange(len(owners)))))
        constraints = [optimize.LinearConstraint(one_each, 1, 1)] + [
            optimize.LinearConstraint(1e4 * load / limit, ub=1e4)
            for load, limit in zip(loads, limits.values(), strict=True)
            if limit > 0
        ]
        result = optimize.milp(
            np.minimum(costs, 1e12),
            integrality=1,
            bounds=optimize.Bounds(0, 1),
            constraints=constraints,
            options=dict(_SOLVER),
        )
        if result.x is None:
            return None
        return tuple(place for place, x in zip(places, result.x, strict=True) if x > 0.5)
