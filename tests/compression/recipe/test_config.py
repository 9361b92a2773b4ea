import io

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn

from runner import ModuleOptimizationConfig, OptimizationConfig
from runner.errors import UserError

EXAMPLE = """
global_config:
  quantize: {bits: 4, group_size: 32, symmetric: false, algorithm: gptq}
module_type_configs:
  Conv2d:
    prune: {sparsity: 0.75, pattern: block, block: [2, 2]}
    palettize: {bits: 4}
module_name_configs:
  "blocks.*.fc": {quantize: {bits: 8, activation_bits: 8}}
  "mixer": {binarize: {inputs: sign}}
  "head": null
finetune: {epochs: 2}
"""


class Special(nn.Linear):
    pass


def bits(n):
    return {"quantize": {"bits": n}}


def bits_for(config, name, module=None):
    rule = config.get_module_config(name, module or nn.Linear(1, 1))
    return rule and rule.as_dict()["quantize"]["bits"]


def refusal(data):
    with pytest.raises(UserError) as caught:
        OptimizationConfig.from_dict(data)
    return str(caught.value)


def test_each_rule_beats_all_that_were_set_before_it():
    config, module = OptimizationConfig(), Special(1, 1)
    assert bits_for(config, "a.b.c", module) is None
    steps = [
        config.set_global,
        lambda rule: config.set_module_type(nn.Linear, rule),
        lambda rule: config.set_module_type("Special", rule),
        lambda rule: config.set_module_type(Special, rule),
        lambda rule: config.set_module_name("a", rule),
        lambda rule: config.set_module_name("a.*.c", rule),
        lambda rule: config.set_module_name("a.b.c", rule),
    ]
    for width, step in enumerate(steps, start=2):
        assert step(ModuleOptimizationConfig(**bits(width))) is config
        assert bits_for(config, "a.b.c", module) == width
    assert bits_for(config.set_module_name("a.b.c", None), "a.b.c", module) is None


def test_the_winning_rule_replaces_the_others():
    config = OptimizationConfig({"prune": {}, **bits(4)}, module_name_configs={"fc": bits(8)})
    assert config.get_module_config("fc", nn.Linear(1, 1)).as_dict() == bits(8)


@pytest.mark.parametrize(
    ("loser", "winner"),
    [("blocks", "blocks.0"), ("*", "blo*"), ("blocks.*", "blocks.0"), ("blocks.0", "blocks.*.fc")],
)
def test_the_more_specific_name_wins_in_any_order(loser, winner):
    for names in ({loser: bits(2), winner: bits(3)}, {winner: bits(3), loser: bits(2)}):
        assert bits_for(OptimizationConfig(module_name_configs=names), "blocks.0.fc") == 3


def test_an_ancestor_is_not_a_prefix():
    assert (
        bits_for(OptimizationConfig(module_name_configs={"layer1": bits(2)}), "layer10.a") is None
    )


def test_a_tie_is_an_error_only_if_it_disagrees():
    config = OptimizationConfig(module_name_configs={"blocks.*": bits(2), "*.fc": bits(2)})
    assert bits_for(config, "blocks.fc") == 2
    with pytest.raises(UserError, match=r'"\*.fc" and "blocks.\*" both match "blocks.fc"'):
        bits_for(config.set_module_name("*.fc", bits(3)), "blocks.fc")


def test_all_problems_come_in_one_message_with_their_paths():
    message = refusal(
        {
            "globl_config": None,
            "as_dict": 1,
            "global_config": {"quantize": {"bits": 4.9, "symmetric": "false", "group": 2}},
            "module_type_configs": {"Bilinear": bits(4), "Linear": {"prune": {"sparsity": 1}}},
            "module_name_configs": {
                "a": {"quantise": {"bits": 4}},
                "b": {"c": bits(9)},
                "d": {"quantize": {}, "palettize": {}},
                "e": {"as_dict": {}},
                "f": 3,
            },
            "finetune": {"epochs": -1},
        }
    )
    for expected in [
        'optimization.globl_config: unknown key. Did you mean "global_config"',
        "optimization.as_dict: unknown key",
        "optimization.global_config.quantize.bits: 4.9 is not a whole number",
        'optimization.global_config.quantize.symmetric: "false" is not true or false',
        'optimization.global_config.quantize.group: unknown key. Did you mean "group_size"',
        "optimization.module_type_configs.Bilinear: Bilinear can't be compressed",
        "optimization.module_type_configs.Linear.prune.sparsity: 1.0 is out of range",
        'optimization.module_name_configs.a.quantise: unknown method. Did you mean "quantize"',
        "optimization.module_name_configs.b.c.quantize.bits: 9 is out of range",
        "optimization.module_name_configs.d: quantize and palettize are codecs",
        "optimization.module_name_configs.e.as_dict: unknown method",
        "optimization.module_name_configs.f: 3 is not a mapping",
        "optimization.finetune.epochs: -1 is out of range",
    ]:
        assert expected in message


def test_a_sparsity_ranked_across_modules_must_be_the_same_everywhere():
    def ranked(sparsity):
        return {"prune": {"sparsity": sparsity, "scope": "global"}}

    OptimizationConfig(ranked(0.5), {"Conv2d": ranked(0.5)}, {"fc": {"prune": {"sparsity": 0.9}}})
    message = refusal({"global_config": ranked(0.5), "module_name_configs": {"fc": ranked(0.9)}})
    assert "module_name_configs.fc.prune.sparsity: 0.9 differs from 0.5" in message


def test_every_source_gives_the_same_config(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(EXAMPLE)
    config = OptimizationConfig.from_dict(yaml.safe_load(EXAMPLE))
    assert config.finetune.epochs == 2
    assert config.as_dict() == yaml.safe_load(EXAMPLE)
    assert OptimizationConfig.from_dict(OmegaConf.create(EXAMPLE)) == config
    for source in (path, str(path), io.StringIO(EXAMPLE)):
        assert OptimizationConfig.from_yaml(source) == config
    assert config != OptimizationConfig.from_yaml(path).set_global(None)
    module = ModuleOptimizationConfig.from_yaml(io.StringIO("quantize: {bits: 3}"))
    assert module == ModuleOptimizationConfig.from_dict(module.as_dict())


def test_class_keys_keep_their_rank_through_yaml():
    config = OptimizationConfig(module_type_configs={"Special": bits(2), Special: bits(3)})
    again = OptimizationConfig.from_yaml(io.StringIO(yaml.safe_dump(config.as_dict())))
    assert again == config
    assert bits_for(again, "fc", Special(1, 1)) == 3
    assert bits_for(OptimizationConfig(None, {"torch.nn.Linear": bits(5)}), "fc") == 5


def test_an_override_merges_into_the_rule_of_the_same_name():
    names = {
        "layer1": {0: {"conv1": bits(8)}},
        "layer1.0.conv1": {"quantize": {"bits": 4, "symmetric": False}},
        0: {"prune": {}},
        "0": {"quantize": {}},
        "layer2": None,
        "layer2.0": {"palettize": {}, "quantize": None},
        "prune": bits(2),
    }
    assert OptimizationConfig(module_name_configs=names).as_dict()["module_name_configs"] == {
        "layer1.0.conv1": {"quantize": {"bits": 8, "symmetric": False}},
        "0": {"prune": {}, "quantize": {}},
        "layer2": None,
        "layer2.0": {"palettize": {}},
        "prune": bits(2),
    }


def test_null_means_the_default():
    data = {"global_config": None, "module_name_configs": None, "finetune": {"epochs": None}}
    assert OptimizationConfig.from_dict(data) == OptimizationConfig()


words = st.sampled_from(
    [
        *("global_config", "module_type_configs", "module_name_configs", "finetune", "Linear"),
        *("quantize", "prune", "palettize", "binarize", "bits", "block", "milestones", "*", 0, 1.5),
    ]
)
trees = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | words,
    lambda inner: st.dictionaries(words, inner, max_size=3) | st.lists(inner, max_size=2),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.sampled_from(["global_config", "module_type_configs", "module_name_configs"]), trees)
def test_any_data_is_refused_clearly_or_round_trips(section, tree):
    try:
        config = OptimizationConfig.from_dict({section: tree})
    except UserError as error:
        assert str(error).startswith(f"optimization.{section}")
    else:
        assert OptimizationConfig.from_dict(config.as_dict()) == config
