"""Let a codec offer several options for each weight, and choose among them for the whole model.

Divergence is the squared error of the model's outputs, as a share of their variance. A small
change `d` of a tensor with the gradient `g` adds `(g * d).sum() ** 2` to it, on average over the
gradients that a trial is shown. So one backward pass judges every option of every layer.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise

import attrs
from torch import Tensor

# A share of the model's bytes costs this many times as much as the same share of its time.
_SIZE_WEIGHT = 3.0


@attrs.frozen(kw_only=True, eq=False)
class Option:
    """One way to compress a weight and its input.

    Attributes:
        divergence: what it adds, summed over the calls that the trial saw.
        time: of those calls, in float multiply-adds. It is predicted, so that a choice repeats.
    """

    divergence: float
    time: float
    bytes: int


@attrs.frozen(kw_only=True)
class Allowance:
    """How far to go from the cheapest options.

    Attributes:
        divergence: nothing more is spent once the model is this close to the float one.
        cost: the share of the float model's time that may be spent to get there.
        max_divergence: above this, the cost is no limit.
    """

    divergence: float
    cost: float
    max_divergence: float


class Trial(ABC):
    """Measures the options for one weight, while the model is still float."""

    allowance: Allowance

    @abstractmethod
    def add_call(self, x: Tensor, gradient: Tensor, outputs: int) -> None:
        """Look at one input of the layer, with its gradient. The call made `outputs` values."""

    @abstractmethod
    def add_weight_gradient(self, gradient: Tensor) -> None:
        """Look at the weight's gradient, [rows, columns], from one backward pass."""

    @abstractmethod
    def options(self) -> Sequence[Option]:
        """List the options. The first is the most exact, and takes the float layer's time."""

    @abstractmethod
    def adopt(self, index: int) -> None:
        """Write one of `options` into the weight's state."""


def choose(
    options: Sequence[Sequence[Option]], allowance: Allowance, float_bytes: int
) -> list[int]:
    """Return the index of an option for each weight. Divergences must be on the final scale.

    All start with their cheapest option. Then the change that removes the most divergence for
    its cost is made, again and again.
    """
    float_time = sum(own[0].time for own in options) or 1.0

    def cost_of(option: Option) -> float:
        return option.time / float_time + _SIZE_WEIGHT * option.bytes / float_bytes

    ladders = [_ladder([(cost_of(option), option.divergence) for option in own]) for own in options]
    chosen = [ladder[0] for ladder in ladders]
    steps = []
    for weight, ladder in enumerate(ladders):
        for before, after in pairwise(ladder):
            cost = cost_of(options[weight][after]) - cost_of(options[weight][before])
            gain = options[weight][before].divergence - options[weight][after].divergence
            steps.append((gain / cost, weight, before, after, gain, cost))
    steps.sort(key=lambda step: step[0], reverse=True)

    divergence = sum(own[index].divergence for own, index in zip(options, chosen, strict=True))
    spent = 0.0
    for _, weight, before, after, gain, cost in steps:
        if divergence <= allowance.divergence:
            break
        is_affordable = spent + cost <= allowance.cost or divergence > allowance.max_divergence
        if is_affordable and chosen[weight] == before:
            chosen[weight] = after
            divergence -= gain
            spent += cost
    return chosen


def _ladder(points: Sequence[tuple[float, float]]) -> list[int]:
    """Index the lower convex hull of (cost, divergence): each step gains less for its cost."""
    ladder = [min(range(len(points)), key=points.__getitem__)]
    while True:
        cost, divergence = points[ladder[-1]]
        gains = {
            index: (divergence - other_divergence) / (other_cost - cost)
            for index, (other_cost, other_divergence) in enumerate(points)
            if other_cost > cost and other_divergence < divergence
        }
        if not gains:
            return ladder
        ladder.append(max(gains, key=gains.__getitem__))
