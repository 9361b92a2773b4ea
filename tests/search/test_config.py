from itertools import pairwise

import pytest

import runner
from runner.config.settings import resolved
from runner.errors import UserError
from runner.search.config import read


@pytest.fixture(scope="module")
def auto():
    return resolved(runner.compose(["optimization=auto"]))["optimization"]


def test_the_candidates_cover_all_steps_without_wide_gaps(auto):
    codecs = [rule.methods["quantize"] for rule in read(auto)[1].rules]
    steps = [codec.step for codec in codecs if codec.step]
    assert steps[0] < 0.05 and steps[-1] > 8
    assert all(1 < coarse / fine <= 1.51 for fine, coarse in pairwise(steps))
    assert any(codec.group_size for codec in codecs)
    assert read({**auto, "minimize": "latency"})[1].rules


@pytest.mark.parametrize(
    ("keys", "allowed"),
    [
        ({}, 0.4),
        ({"max_drop": 0}, 0),
        ({"max_bytes": 10}, None),
        ({"max_bytes": 10, "minimize": "latency"}, 0.4),
    ],
)
def test_the_default_drop_is_a_share_of_the_score(auto, keys, allowed):
    assert read(auto | keys)[1].allowed_drop(-40.0) == allowed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"max_drop": -0.1}, "optimization.max_drop: -0.1 is out of range"),
        ({"max_drop": float("nan")}, "optimization.max_drop: nan is not a number"),
        ({"max_bytes": 0}, "optimization.max_bytes: 0 is out of range"),
        ({"max_bytes": "2MB"}, 'optimization.max_bytes: "2MB" is not a whole number'),
        ({"minimize": "latncy"}, 'Did you mean "latency"'),
        ({"max_dorp": 0.1}, 'optimization.max_dorp: unknown key. Did you mean "max_drop"'),
        ({"global_config": {"quantize": {}}}, "leave nothing to search"),
        ({"candidates": {"size": []}}, "nothing to choose from"),
        ({"candidates": {"size": [{"quantize": {"bits": 9}}]}}, r"size\.0\.quantize\.bits: 9"),
        ({"candidates": {"size": [{"prune": {"scope": "global"}}]}}, "act across modules"),
        ({"candidates": None, "max_drop": 0.1}, "Add optimization=auto"),
    ],
)
def test_bad_settings_are_refused(auto, keys, message):
    with pytest.raises(UserError, match=message):
        read(auto | keys)


@pytest.fixture(scope="module")
def fast():
    return resolved(runner.compose(["optimization=fast"]))["optimization"]


@pytest.mark.parametrize(
    ("keys", "allowed"),
    [({}, 0.4), ({"min_speedup": 3}, None), ({"min_speedup": 3, "max_drop": 1}, 1)],
)
def test_a_speed_alone_sets_no_drop(fast, keys, allowed):
    assert read(fast | keys)[1].allowed_drop(40.0) == allowed


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"min_speedup": 1}, "optimization.min_speedup: 1.0 is out of range"),
        ({"min_speedup": "3x"}, 'optimization.min_speedup: "3x" is not a number'),
        ({"min_sped_up": 3}, 'Did you mean "min_speedup"'),
        ({"max_bytes": 1000}, "use optimization=auto optimization.minimize=latency"),
        ({"candidates": {"speed": [{"slim": {"keep": 0.5}}]}}, "the search chooses the widths"),
        ({"candidates": {"speed": [{"slim": {}, "quantize": {}}]}}, "once, alone"),
        ({"candidates": {"speed": [{"slim": {}}, {"slim": {}}]}}, r"speed\.1\.slim"),
        ({"candidates": {"size": [{"slim": {}}]}}, "only optimization=fast chooses widths"),
        ({"candidates": {"size": [{"quantize": {}}]}, "min_speedup": 2}, "Use optimization=fast"),
        ({"module_name_configs": {"fc": {"slim": {}}}}, "fc: optimization=fast chooses the widths"),
        ({"candidates": None, "min_speedup": 2}, "Use optimization=fast"),
    ],
)
def test_bad_settings_for_speed_are_refused(fast, keys, message):
    with pytest.raises(UserError, match=message):
        read(fast | keys)
