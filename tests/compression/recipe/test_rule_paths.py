"""A rule means the same as dotted overrides and as a nested tree."""

from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from runner import OptimizationConfig, registry
from runner.hydra_app import rule_overrides

PART = st.sampled_from(["blocks", "0", "12", "*", "fc", "bits"])
NAME = st.builds(
    lambda first, others: ".".join([first, *others]),
    PART | st.just("prune"),
    st.lists(PART, max_size=3),
)
SETTING = st.one_of(
    st.tuples(st.just("quantize"), st.just("bits"), st.integers(2, 8)),
    st.tuples(st.just("quantize"), st.just("symmetric"), st.booleans()),
    st.tuples(st.just("prune"), st.just("sparsity"), st.sampled_from([0.25, 0.75])),
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(NAME, SETTING), max_size=5))
def test_dotted_overrides_and_a_nested_tree_give_the_same_rules(overrides):
    expected = {}
    dotted = {}
    tree = OmegaConf.create()
    for name, (method, key, value) in overrides:
        expected.setdefault(name, {}).setdefault(method, {})[key] = value
        path = f"{name}.{method}.{key}"
        dotted = rule_overrides.apply(dotted, path, value, registry.methods.names())
        OmegaConf.update(tree, path, value)
    assert dotted == expected
    for rules in (dotted, tree):
        config = OptimizationConfig(module_name_configs=rules)
        assert config.as_dict()["module_name_configs"] == expected
