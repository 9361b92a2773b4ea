import pytest
import torch
from torch import nn

import runner
from runner.compression.format.file import describe
from runner.compression.recipe.plan import make_plan
from runner.errors import UserError
from tests.compression.zoo import mlp, token_batches, zoo

INT8 = {"quantize": {"activation_bits": 8}}
GPTQ = {"quantize": {"algorithm": "gptq"}}
PLAIN = {"quantize": {}}


def rows(model, *sections, has_calibration=True):
    config = runner.OptimizationConfig(*sections)
    plan = make_plan(model, config, has_calibration=has_calibration)
    return {row.name: row for row in plan.modules}


def test_every_module_with_parameters_has_a_method_or_a_reason():
    model = zoo()
    model.memory = nn.LSTM(3, 3)
    model.pair = nn.Bilinear(3, 3, 3)
    model.normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    model.limited = nn.Embedding(3, 3, max_norm=1)
    plan = rows(model, INT8, {"Conv3d": {"palettize": {"bits": 2}}}, {"mix": None})
    owners = {name.rpartition(".")[0] for name, _ in model.named_parameters()}
    assert owners - set(plan) == {"normed.parametrizations.weight"}
    assert all(bool(row.methods) != bool(row.skipped) for row in plan.values())
    assert "Bilinear is not a supported" in plan["pair"].skipped
    assert plan["memory"].bits == plan["normed"].bits == 8
    assert "max_norm" in plan["limited"].skipped
    assert (plan["mix"].rule, plan["mix"].bits) == ("name:mix", 32)
    assert (plan["conv3d"].rule, plan["conv3d"].bits) == ("type:Conv3d", 2)
    assert {name for name, row in plan.items() if row.note} == {
        *("embed", "bag", "cross", "cross.out_proj", "memory", "normed"),
        *("block.self_attn", "block.self_attn.out_proj"),
    }
    assert type(model.conv2d) is nn.Conv2d


def test_all_problems_come_in_one_message():
    names = {"haed": None, "blocks.*": PLAIN, "norm": PLAIN, "bag": GPTQ, "mix": INT8}
    names["gpt"] = {"prune": {"pattern": "kernel"}}
    with pytest.raises(UserError) as caught:
        rows(zoo(), None, {"Linaer": None, "Embedding": PLAIN}, names, has_calibration=False)
    for expected in [
        'module_name_configs: "haed" matches no module. Did you mean "head"?',
        '"blocks.*" matches no module.',
        '"norm" matches no module that can be compressed: BatchNorm2d',
        'module_type_configs.Linaer: no module is of this type. Did you mean "Linear"',
        'module_name_configs.bag.quantize: can\'t serve "bag": gptq needs',
        "module_name_configs.mix.quantize: these settings need calibration data",
        'module_name_configs.gpt.prune: can\'t serve "gpt": only convolutions have kernels',
        '"embed" and "head" share one weight, but their rules differ',
    ]:
        assert expected in str(caught.value)


def test_a_broad_rule_falls_back_aloud():
    plan = rows(zoo(), GPTQ)
    assert "algorithm: round" in plan["up2d"].note
    assert "algorithm: round" in plan["head"].note
    assert plan["mix"].note is None
    assert "at most 32768 inputs" in rows(nn.Linear(40_000, 1), GPTQ)[""].note


def test_a_type_that_the_model_lacks_is_fine():
    assert rows(mlp(), None, {"Conv2d": PLAIN, "Conv1D": PLAIN})["fc"].rule is None


def test_one_module_under_two_names_is_a_tie():
    model = mlp()
    model.again = model.fc
    assert list(rows(model, PLAIN)) == ["fc", "head"]
    with pytest.raises(UserError, match='"fc" and "again" share one weight'):
        rows(model, PLAIN, None, {"again": None})


def test_a_weight_tied_to_an_unsupported_module_stays_float():
    model = mlp()
    model.other = nn.Module()
    model.other.matrix = model.fc.weight
    assert "share this weight" in rows(model, PLAIN)["fc"].skipped


def test_lazy_and_compressed_models_are_refused():
    with pytest.raises(UserError, match="lazy"):
        rows(nn.LazyLinear(3), PLAIN)
    with pytest.raises(UserError, match='"fc" is already compressed'):
        rows(runner.compress(mlp(), {"global_config": PLAIN}), PLAIN)


@pytest.mark.parametrize(
    "rule",
    [
        None,
        PLAIN,
        {"quantize": {"bits": 4, "group_size": 32, "symmetric": False}},
        {"palettize": {"bits": 3, "channels_per_table": 8}},
        {"prune": {"sparsity": 0.9}, "palettize": {}},
        {"binarize": {}},
    ],
)
def test_the_prediction_is_near_the_size_on_disk(rule, tmp_path):
    model, config = mlp(widths=(200, 100, 10)), runner.OptimizationConfig(rule)
    plan = make_plan(model, config, has_calibration=False)
    runner.save(runner.compress(model, config), tmp_path / "m.safetensors")
    assert 0.9 < (tmp_path / "m.safetensors").stat().st_size / plan.bytes < 1.06


def test_the_file_says_what_the_plan_said(tmp_path):
    model, config = zoo(), runner.OptimizationConfig({"prune": {}, **INT8})
    plan = make_plan(model, config, has_calibration=True)
    runner.save(runner.compress(model, config, token_batches()), tmp_path / "m.safetensors")
    for planned, stored in zip(plan.modules, describe(tmp_path / "m.safetensors"), strict=True):
        for field in ("name", "type", "rule", "methods", "bits", "skipped", "note"):
            assert getattr(stored, field) == getattr(planned, field)
        assert stored.sparsity == pytest.approx(planned.sparsity, abs=0.02)
        assert (stored.bytes == 0) == (planned.bytes == 0) == (stored.name == "head")
    assert torch.equal(model.head.weight, model.embed.weight)
