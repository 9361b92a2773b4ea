"""Weighted k-means in one dimension, for many tables at once and without random numbers.

In sorted order a cluster is a run. Dynamic programming picks the best runs among a few candidate
cuts for each cluster, and Lloyd's algorithm then frees them from the candidates. With prefix sums
neither depends much on the number of values.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_MAX_STEPS = 50
_BINS = 2**14
# A cluster may span this many times its share of the candidate cuts.
_REACH = 4


def kmeans(values: Tensor, weights: Tensor, k: int) -> Tensor:
    """Ascending centroids [tables, k] for `values` and `weights` of shape [tables, n]."""
    # Many small steps in float64: the CPU is the place, and it sums in a fixed order.
    values, weights = values.cpu(), weights.cpu()
    if values.shape[1] > 64 * _BINS:
        values, weights = _binned(values, weights)
    values, weights = (part.double() for part in _sorted(values, weights))
    mass = functional.pad(weights.cumsum(dim=1), (1, 0))
    moment = functional.pad((weights * values).cumsum(dim=1), (1, 0))
    start = _best_runs(values, mass, moment, _candidate_cuts(values, mass, k), k)
    return _lloyd(values, mass, moment, start).float()


def _sorted(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    if (weights == 1).all():
        # Without indices, NumPy's vectorised sort is over ten times as fast.
        return torch.from_numpy(np.sort(values.detach().numpy(), axis=1)).contiguous(), weights
    # Values without weight go last, where no cluster can be spent on them.
    top = (
        values.masked_fill(weights == 0, -torch.inf).amax(dim=1, keepdim=True).nan_to_num(neginf=0)
    )
    values, order = torch.where(weights > 0, values, top).sort(dim=1, stable=True)
    return values, weights.gather(1, order)


def _binned(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted means of narrow bins: far finer than any palette, and no large sort."""
    low, high = values.aminmax(dim=1, keepdim=True)
    width = ((high - low) / (4 * _BINS - 1)).clamp(min=torch.finfo(torch.float32).tiny)
    mass, moment = torch.zeros(2, len(values), 4 * _BINS, dtype=torch.float64)
    for part, weight in zip(values.split(2**20, 1), weights.split(2**20, 1), strict=True):
        bins = ((part - low) / width).long().clamp_(max=4 * _BINS - 1)
        mass.scatter_add_(1, bins, weight.double())
        moment.scatter_add_(1, bins, weight.double() * part)
    return (moment / mass).nan_to_num().float(), mass


def _candidate_cuts(values: Tensor, mass: Tensor, k: int) -> Tensor:
    """Distinct ascending indices from 0, padded with n: the widest gaps, and an even cover."""
    n, count = values.shape[1], max(2 * k, 16, min(128, 8 * k) // len(values))
    gaps = values.diff(dim=1).topk(min(count, n - 1), dim=1).indices + 1
    points = torch.cat([values.gather(1, gaps), _companded(values, mass, 3 * count)], dim=1)
    cuts = functional.pad(torch.searchsorted(values, points).sort(dim=1).values, (1, 0))
    cuts[:, 1:].masked_fill_(cuts.diff(dim=1) == 0, n)
    return functional.pad(cuts.sort(dim=1).values, (0, 1), value=n)


def _companded(values: Tensor, mass: Tensor, count: int) -> Tensor:
    """Points as dense as the cube root of the data's density, as optimal centroids are."""
    n = values.shape[1]
    marks = torch.linspace(0, 1, count // 2, dtype=values.dtype)
    # Half of the marks are even in rank, and half in value, so that thin tails are resolved too.
    by_value = torch.searchsorted(values, values[:, :1] + marks * (values[:, -1:] - values[:, :1]))
    by_rank = (marks * (n - 1)).long().expand_as(by_value)
    index = torch.cat([by_rank, by_value.clamp(max=n - 1)], dim=1).sort(dim=1).values
    points = values.gather(1, index)
    share = (mass.gather(1, index).diff(dim=1) * points.diff(dim=1) ** 2) ** (1 / 3)
    reached = functional.pad(share.cumsum(dim=1), (1, 0))
    wanted = (torch.arange(count) + 0.5) / count * reached[:, -1:]
    at = (torch.searchsorted(reached, wanted) - 1).clamp(0, share.shape[1] - 1)
    part = ((wanted - reached.gather(1, at)) / share.gather(1, at)).nan_to_num()
    return points.gather(1, at).lerp(points.gather(1, at + 1), part)


def _best_runs(values: Tensor, mass: Tensor, moment: Tensor, cuts: Tensor, k: int) -> Tensor:
    """The means of the k runs between `cuts` that explain the largest sum of squares."""
    reach = min(_REACH * cuts.shape[1] // k, cuts.shape[1])

    def earlier(at_cuts: Tensor, fill: float) -> Tensor:
        """[tables, cuts, reach + 1]: the values at each cut and at those before it."""
        return functional.pad(at_cuts, (reach, 0), value=fill).unfold(1, reach + 1, 1)

    mass, moment = mass.gather(1, cuts), moment.gather(1, cuts)
    weight, total = mass[..., None] - earlier(mass, 0), moment[..., None] - earlier(moment, 0)
    gain = (total**2 / weight).nan_to_num(0, 0, 0)
    best = torch.full_like(mass, -torch.inf)
    best[:, 0] = 0
    choices = []
    for _ in range(k):
        best, choice = (earlier(best, -torch.inf) + gain).max(dim=2)
        choices.append(choice)
    ends = [(cuts < values.shape[1]).sum(dim=1, keepdim=True)]
    for choice in reversed(choices):
        ends.append(ends[-1] - reach + choice.gather(1, ends[-1]))
    chosen = torch.cat(ends[::-1], dim=1)
    weight = mass.gather(1, chosen).diff(dim=1)
    means = moment.gather(1, chosen).diff(dim=1) / weight
    return torch.where(weight > 0, means, values[:, -1:]).sort(dim=1).values


def _lloyd(values: Tensor, mass: Tensor, moment: Tensor, centroids: Tensor) -> Tensor:
    ends = torch.zeros(len(values), centroids.shape[1] + 1, dtype=torch.int64)
    ends[:, -1] = values.shape[1]
    for step in range(_MAX_STEPS):
        inner = torch.searchsorted(values, (centroids[:, 1:] + centroids[:, :-1]) / 2)
        if step and torch.equal(inner, ends[:, 1:-1]):
            break
        ends[:, 1:-1] = inner
        weight = mass.gather(1, ends).diff(dim=1)
        means = moment.gather(1, ends).diff(dim=1) / weight
        centroids = torch.where(weight > 0, means, centroids).sort(dim=1).values
    return centroids
