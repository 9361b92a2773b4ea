"""Find the points that no other point beats: the Pareto front."""

from collections.abc import Sequence


def pareto_front(points: Sequence[Sequence[float]], *, keep_ties: bool = False) -> list[int]:
    """Return the indices of the points on the front, in the sorted order of the points.

    Lower is better in every coordinate. Of equal points the first stays, or all with `keep_ties`.
    """
    rows = [tuple(point) for point in points]
    front: list[int] = []
    # In sorted order, a point can only be beaten by one that comes before it.
    for index in sorted(range(len(rows)), key=rows.__getitem__):
        point = rows[index]
        rivals = [rows[other] for other in front]
        if keep_ties:
            rivals = [rival for rival in rivals if rival != point]
        if not any(_is_no_worse(rival, point) for rival in rivals):
            front.append(index)
    return front


def _is_no_worse(rival: Sequence[float], point: Sequence[float]) -> bool:
    return all(theirs <= ours for theirs, ours in zip(rival, point, strict=True))
