"""Weighted k-means in one dimension, for many tables at once and without random numbers.

Once the values are sorted, a cluster is a run of neighbours, and a cut is the index where one
starts. Dynamic programming picks the best runs among a few candidate cuts for each cluster.
Lloyd's algorithm then moves the cuts freely.

Both work on prefix sums, [tables, n + 1], so neither depends much on the number of values:
`mass` sums the weights, and `moment` sums weight times value. A run's mean is the difference in
`moment` between its ends, divided by that in `mass`.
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
    """Return ascending centroids [tables, k] for `values` and `weights` of shape [tables, n]."""
    device = values.device
    # The prefix sums need float64, which MPS lacks, and CUDA adds them in no fixed order.
    if values.is_mps or torch.are_deterministic_algorithms_enabled():
        values = values.cpu()
        weights = weights.cpu()
    if values.shape[1] > 64 * _BINS:
        values, weights = _merge_into_bins(values, weights)
    values, weights = _sort(values, weights)
    values = values.double()
    weights = weights.double()

    mass = _prefix_sums(weights)
    moment = _prefix_sums(weights * values)
    cuts = _candidate_cuts(values, mass, k)
    centroids = _initial_centroids(values, mass, moment, cuts, k)
    return _lloyd(values, mass, moment, centroids).float().to(device)


def _prefix_sums(terms: Tensor) -> Tensor:
    """Sum [tables, n] cumulatively to [tables, n + 1], starting with 0."""
    return functional.pad(terms.cumsum(dim=1), (1, 0))


def _sort(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Sort each table's values, and put their weights in the same order."""
    if values.is_cpu and (weights == 1).all():
        # Without indices, NumPy's vectorised sort is over ten times as fast.
        ascending = np.sort(values.detach().numpy(), axis=1)
        return torch.from_numpy(ascending).contiguous(), weights
    # Values without weight go last, where no cluster can be spent on them.
    largest = values.masked_fill(weights == 0, -torch.inf).amax(dim=1, keepdim=True)
    largest = largest.nan_to_num(neginf=0)
    values = torch.where(weights > 0, values, largest)
    values, order = values.sort(dim=1, stable=True)
    return values, weights.gather(1, order)


def _merge_into_bins(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted mean and the total weight of narrow bins, each [tables, bins].

    The bins are far finer than any palette, and they spare a large sort.
    """
    bin_count = 4 * _BINS
    low, high = values.aminmax(dim=1, keepdim=True)
    width = (high - low) / (bin_count - 1)
    width = width.clamp(min=torch.finfo(torch.float32).tiny)
    bin_weights = values.new_zeros(len(values), bin_count, dtype=torch.float64)
    bin_totals = torch.zeros_like(bin_weights)
    for chunk, chunk_weights in zip(values.split(2**20, 1), weights.split(2**20, 1), strict=True):
        bins = ((chunk - low) / width).long().clamp_(max=bin_count - 1)
        bin_weights.scatter_add_(1, bins, chunk_weights.double())
        bin_totals.scatter_add_(1, bins, chunk_weights.double() * chunk)
    means = (bin_totals / bin_weights).nan_to_num()
    return means.float(), bin_weights


def _candidate_cuts(values: Tensor, mass: Tensor, k: int) -> Tensor:
    """Choose where a cluster may start: after the widest gaps, and spread over all values.

    Returns:
        [tables, cuts]: distinct ascending indices that start with 0, padded with n.
    """
    tables, n = values.shape
    count = max(2 * k, 16, min(128, 8 * k) // tables)
    after_gaps = values.diff(dim=1).topk(min(count, n - 1), dim=1).indices + 1
    gap_points = values.gather(1, after_gaps)
    spread_points = _points_by_density(values, mass, 3 * count)
    points = torch.cat([gap_points, spread_points], dim=1)

    cuts = torch.searchsorted(values, points).sort(dim=1).values
    cuts = functional.pad(cuts, (1, 0))
    # A repeated cut becomes padding, which the second sort moves to the end.
    is_repeat = cuts.diff(dim=1) == 0
    cuts[:, 1:].masked_fill_(is_repeat, n)
    cuts = cuts.sort(dim=1).values
    return functional.pad(cuts, (0, 1), value=n)


def _points_by_density(values: Tensor, mass: Tensor, count: int) -> Tensor:
    """Place [tables, count] points as densely as the cube root of the data's density.

    That is how optimal centroids are spread.
    """
    # 1. Split the values into intervals. Half of the edges are even in rank, and half in value,
    # so that thin tails are resolved too.
    n = values.shape[1]
    fractions = torch.linspace(0, 1, count // 2, dtype=values.dtype, device=values.device)
    lowest = values[:, :1]
    highest = values[:, -1:]
    by_value = torch.searchsorted(values, lowest + fractions * (highest - lowest))
    by_rank = (fractions * (n - 1)).long().expand_as(by_value)
    edge_indices = torch.cat([by_rank, by_value.clamp(max=n - 1)], dim=1).sort(dim=1).values
    edges = values.gather(1, edge_indices)

    # 2. An interval's share of the points is its width times the cube root of its density.
    interval_weights = mass.gather(1, edge_indices).diff(dim=1)
    shares = (interval_weights * edges.diff(dim=1) ** 2) ** (1 / 3)
    cumulative = _prefix_sums(shares)

    # 3. Take even steps through the shares, and interpolate within the interval that each hits.
    steps = torch.arange(count, device=values.device)
    targets = (steps + 0.5) / count * cumulative[:, -1:]
    interval = (torch.searchsorted(cumulative, targets) - 1).clamp(0, shares.shape[1] - 1)
    within = (targets - cumulative.gather(1, interval)) / shares.gather(1, interval)
    left = edges.gather(1, interval)
    right = edges.gather(1, interval + 1)
    return left.lerp(right, within.nan_to_num())


def _initial_centroids(
    values: Tensor, mass: Tensor, moment: Tensor, cuts: Tensor, k: int
) -> Tensor:
    """Find the k runs between `cuts` with the least squared error, and return their means."""
    reach = min(_REACH * cuts.shape[1] // k, cuts.shape[1])

    def look_back(at_cuts: Tensor, fill: float) -> Tensor:
        """Return [tables, cuts, reach + 1]: the entries before each cut, and then its own."""
        return functional.pad(at_cuts, (reach, 0), value=fill).unfold(1, reach + 1, 1)

    # 1. The gain of a run is the sum of squares that its mean explains.
    mass = mass.gather(1, cuts)
    moment = moment.gather(1, cuts)
    run_weights = mass[..., None] - look_back(mass, 0)
    run_totals = moment[..., None] - look_back(moment, 0)
    gain = (run_totals**2 / run_weights).nan_to_num(0, 0, 0)

    # 2. Add one run at a time. Keep the best gain up to each cut, and where its last run starts.
    best_gain = torch.full_like(mass, -torch.inf)
    best_gain[:, 0] = 0
    choices = []
    for _ in range(k):
        best_gain, choice = (look_back(best_gain, -torch.inf) + gain).max(dim=2)
        choices.append(choice)

    # 3. Follow the choices back from the cut at n.
    position = (cuts < values.shape[1]).sum(dim=1, keepdim=True)
    path = [position]
    for choice in reversed(choices):
        position = position - reach + choice.gather(1, position)
        path.append(position)
    chosen = torch.cat(path[::-1], dim=1)
    return _run_means(mass, moment, chosen, if_empty=values[:, -1:])


def _lloyd(values: Tensor, mass: Tensor, moment: Tensor, centroids: Tensor) -> Tensor:
    """Move each centroid to the mean of its nearest values, until no value changes cluster."""
    tables, n = values.shape
    cuts = values.new_zeros(tables, centroids.shape[1] + 1, dtype=torch.int64)
    cuts[:, -1] = n
    for step in range(_MAX_STEPS):
        midpoints = (centroids[:, 1:] + centroids[:, :-1]) / 2
        inner_cuts = torch.searchsorted(values, midpoints)
        if step > 0 and torch.equal(inner_cuts, cuts[:, 1:-1]):
            break
        cuts[:, 1:-1] = inner_cuts
        centroids = _run_means(mass, moment, cuts, if_empty=centroids)
    return centroids


def _run_means(mass: Tensor, moment: Tensor, cuts: Tensor, if_empty: Tensor) -> Tensor:
    """Return the ascending means [tables, k] of the runs between `cuts`, [tables, k + 1]."""
    run_weights = mass.gather(1, cuts).diff(dim=1)
    means = moment.gather(1, cuts).diff(dim=1) / run_weights
    return torch.where(run_weights > 0, means, if_empty).sort(dim=1).values
