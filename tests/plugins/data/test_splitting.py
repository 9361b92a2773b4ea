import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from runner_plugins.data.splitting import divide, hold_out


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.floats(0, 0.9))
def test_parts_are_disjoint_and_whole_and_training_keeps_every_class(groups, share):
    kept, held = hold_out(groups, share)
    assert sorted([*kept, *held]) == list(range(len(groups)))
    assert {groups[row] for row in kept} == set(groups)


def test_classes_are_held_out_in_proportion_whatever_the_seed():
    groups = np.repeat([0, 1, 2], [100, 300, 600])
    np.random.seed(1)
    _, held = hold_out(groups, 0.1)
    assert np.bincount(groups[held]).tolist() == [10, 30, 60]
    np.random.seed(2)
    assert np.array_equal(hold_out(groups, 0.1)[1], held)


def test_a_validation_split_alone_is_for_testing():
    train, val, test = divide(np.zeros(25), {"train": 20, "val": 5}, "data")
    assert test.tolist() == [20, 21, 22, 23, 24]
    assert len(val) == 2 and sorted([*train, *val]) == list(range(20))
