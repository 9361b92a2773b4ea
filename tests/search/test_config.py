import pytest

import runner
from runner.config.settings import resolved
from runner.errors import UserError
from runner.search.config import read


@pytest.fixture(scope="module")
def auto():
    return resolved(runner.compose(["optimization=auto"]))["optimization"]


def test_the_candidates_cover_all_widths_and_several_sparsities(auto):
    rules = [rule.as_dict() for rule in read(auto)[1].rules]
    for codec in ("quantize", "palettize"):
        assert {rule[codec]["bits"] for rule in rules if list(rule) == [codec]} >= set(range(2, 9))
    assert len({rule["prune"]["sparsity"] for rule in rules if len(rule) == 2}) >= 3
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
