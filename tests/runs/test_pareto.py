import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.runs.pareto import pareto_front

POINTS = st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[st.integers(0, 3)] * n)))


def test_the_front_is_sorted_and_keeps_ties_on_request():
    points = [(3, 1), (1, 3), (2, 3), (1, 3), (2, 2), (3, 2)]
    assert pareto_front(points) == [1, 4, 0]
    assert pareto_front(points, keep_ties=True) == [1, 3, 4, 0]


@settings(derandomize=True, deadline=None)
@given(POINTS)
def test_the_front_is_what_comparing_all_pairs_leaves(points):
    rows = np.array(points)
    unbeaten = [
        index
        for index, row in enumerate(rows)
        if not ((rows <= row).all(axis=1) & (rows < row).any(axis=1)).any()
    ]
    unbeaten.sort(key=points.__getitem__)
    assert pareto_front(points, keep_ties=True) == unbeaten
    assert pareto_front(points) == [i for i in unbeaten if points.index(points[i]) == i]
