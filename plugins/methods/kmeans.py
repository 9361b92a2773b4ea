"""Weighted k-means in one dimension, for many tables at once and without random numbers.

In sorted order a cluster is a run, so with prefix sums a step of Lloyd's algorithm costs
`k log n` rather than `k n`, and it can run until it has converged.
"""

import torch
from torch import Tensor
from torch.nn import functional

_MAX_STEPS = 300
_BINS = 2**14


def kmeans(values: Tensor, weights: Tensor, k: int) -> Tensor:
    """Ascending centroids [tables, k] for `values` and `weights` of shape [tables, n]."""
    if values.shape[1] > 64 * _BINS:
        values, weights = _binned(values, weights)
    # Values without weight go last, where no cluster can be spent on them.
    top = (
        values.masked_fill(weights == 0, -torch.inf).amax(dim=1, keepdim=True).nan_to_num(neginf=0)
    )
    values, order = torch.where(weights > 0, values, top).sort(dim=1, stable=True)
    values, weights = values.double(), weights.gather(1, order).double()
    mass = functional.pad(weights.cumsum(dim=1), (1, 0))
    moment = functional.pad((weights * values).cumsum(dim=1), (1, 0))
    starts = [_companded(values, mass, k, window) for window in (1, 4)]
    best, most = _lloyd(values, mass, moment, _farthest_apart(values, k))
    for start in starts:
        centroids, explained = _lloyd(values, mass, moment, start)
        best = torch.where(explained > most, centroids, best)
        most = torch.maximum(explained, most)
    return best.float()


def _binned(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted means of narrow bins: far finer than any palette, and no large sort."""
    low, high = values.aminmax(dim=1, keepdim=True)
    width = ((high - low) / (4 * _BINS - 1)).clamp(min=torch.finfo(torch.float32).tiny)
    mass, moment = torch.zeros(2, len(values), 4 * _BINS, dtype=torch.float64, device=low.device)
    for part, weight in zip(values.split(2**20, 1), weights.split(2**20, 1), strict=True):
        bins = ((part - low) / width).long().clamp_(max=4 * _BINS - 1)
        mass.scatter_add_(1, bins, weight.double())
        moment.scatter_add_(1, bins, weight.double() * part)
    return (moment / mass).nan_to_num().float(), mass


def _companded(values: Tensor, mass: Tensor, k: int, per_centroid: int) -> Tensor:
    """Centroids as dense as the cube root of the data's density, which is optimal for large k."""
    n = values.shape[1]
    marks = torch.linspace(0, 1, 2 * per_centroid * k + 1, dtype=values.dtype, device=values.device)
    # Half of the marks are even in rank, and half in value, so that thin tails are resolved too.
    by_value = torch.searchsorted(values, values[:, :1] + marks * (values[:, -1:] - values[:, :1]))
    by_rank = (marks * (n - 1)).long().expand_as(by_value)
    index = torch.cat([by_rank, by_value.clamp(max=n - 1)], dim=1).sort(dim=1).values
    points = values.gather(1, index)
    share = (mass.gather(1, index).diff(dim=1) * points.diff(dim=1) ** 2) ** (1 / 3)
    reached = functional.pad(share.cumsum(dim=1), (1, 0))
    wanted = (torch.arange(k, device=values.device) + 0.5) / k * reached[:, -1:]
    at = (torch.searchsorted(reached, wanted) - 1).clamp(0, share.shape[1] - 1)
    part = ((wanted - reached.gather(1, at)) / share.gather(1, at)).nan_to_num()
    return points.gather(1, at).lerp(points.gather(1, at + 1), part)


def _farthest_apart(values: Tensor, k: int) -> Tensor:
    """The middles of the runs between the widest gaps: exact if there are at most k values."""
    n = values.shape[1]
    cuts = values.diff(dim=1).topk(min(k, n) - 1, dim=1).indices.sort(dim=1).values
    first = functional.pad(cuts + 1, (1, 0))
    last = functional.pad(cuts, (0, 1), value=n - 1)
    middles = (values.gather(1, first) + values.gather(1, last)) / 2
    return torch.cat([middles, values[:, -1:].expand(-1, max(k - n, 0))], dim=1)


def _lloyd(values: Tensor, mass: Tensor, moment: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
    """The centroids that it converges to, and the sum of squares that they explain."""
    centroids = start
    ends = torch.zeros(len(values), start.shape[1] + 1, dtype=torch.int64, device=values.device)
    ends[:, -1] = values.shape[1]
    for step in range(_MAX_STEPS):
        inner = torch.searchsorted(values, (centroids[:, 1:] + centroids[:, :-1]) / 2)
        if step and torch.equal(inner, ends[:, 1:-1]):
            break
        ends[:, 1:-1] = inner
        weight = mass.gather(1, ends).diff(dim=1)
        means = moment.gather(1, ends).diff(dim=1) / weight
        centroids = torch.where(weight > 0, means, centroids).sort(dim=1).values
    return centroids, (weight * means**2).nan_to_num(0, 0, 0).sum(dim=1, keepdim=True)
