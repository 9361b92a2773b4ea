"""Which widths a recipe gives, and what is refused."""

import copy

import pytest
import torch
from torch import nn

import runner
from runner.compression.format.file import describe
from runner.compression.recipe.plan import make_plan
from runner.errors import UserError
from runner_plugins.models.mlp import MLP
from runner_plugins.models.resnet import ResNet18

HALF = {"global_config": {"slim": {"keep": 0.5}}}
BATCHES = [torch.randn(64, 12, generator=torch.Generator().manual_seed(0))]


def mlp(hidden=(64, 40)):
    return MLP((12,), 3, hidden)


def rows(model, recipe, batch):
    config = runner.OptimizationConfig.from_dict(recipe)
    plan = make_plan(model, config, has_calibration=True, batches=[batch])
    return {row.name: row for row in plan.modules}


def same_state(model, state):
    own = model.state_dict()
    return own.keys() == state.keys() and all(torch.equal(own[key], state[key]) for key in own)


@pytest.mark.parametrize(
    ("settings", "widths"),
    [
        ({}, (32, 24)),
        ({"keep": 0.3}, (16, 16)),
        ({"keep": 0.01}, (8, 8)),
        ({"keep": 0.3, "multiple": 1}, (19, 12)),
        ({"width": 50}, (50, 40)),
    ],
)
def test_widths_are_multiples_unless_they_are_exact(settings, widths):
    found = rows(mlp(), {"global_config": {"slim": settings}}, BATCHES[0])
    assert (found["fc1"].widths[1], found["fc2"].widths[1]) == widths


def test_the_most_specific_rule_decides_for_all_coupled_layers():
    model = ResNet18((1, 8, 8), 3, width=8)
    by_name = {"layer2.1.conv2": {"slim": {"width": 3}}, "layer3.0.conv2": None}
    found = rows(model, {**HALF, "module_name_configs": by_name}, torch.randn(2, 1, 8, 8))
    assert found["layer2.0.downsample.0"].widths == (16, 3)
    assert (
        found["layer2.0.conv2"].note == 'it keeps 3 channels, as it is coupled to "layer2.1.conv2"'
    )
    assert found["layer3.1.conv2"].widths == (32, 32)
    assert found["layer4.1.conv2"].widths == (64, 32)


@pytest.mark.parametrize(
    ("recipe", "batches", "message"),
    [
        (HALF, None, "global_config.slim: this needs calibration data"),
        ({"global_config": {"slim": {"keep": 0}}}, BATCHES, "slim.keep: 0.0 is out of range"),
        ({"global_config": {"slim": {"keep": 0.5, "width": 8}}}, BATCHES, "both set the width"),
        (
            {"module_name_configs": {"fc2": {"slim": {"width": 41}}}},
            BATCHES,
            'fc2.slim.width: 41 is more than the 40 channels of "fc2"',
        ),
        (HALF, [BATCHES[0], torch.full((4, 12), torch.nan)], "holds NaN or infinity"),
    ],
)
def test_a_refusal_leaves_the_float_model(recipe, batches, message):
    model = mlp()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match=message):
        runner.compress(model, recipe, batches)
    assert same_state(model, state)
    assert model.fc1.out_features == 64


def test_a_model_is_slimmed_once():
    model = runner.compress(mlp(), HALF, iter(BATCHES))
    with pytest.raises(UserError, match="already slimmed"):
        runner.compress(model, HALF, BATCHES)


@pytest.mark.parametrize(
    "others",
    [
        {"prune": {"algorithm": "sparsegpt"}, "quantize": {"bits": 4, "algorithm": "gptq"}},
        {"prune": {"pattern": "n_m"}, "palettize": {"bits": 3}},
        {"int8_tuned": {}},
        {"binarize": {"inputs": None}},
    ],
)
def test_slimming_stacks_with_other_methods_and_the_plan_knows_the_file(others, tmp_path):
    recipe = {"global_config": {**others, "slim": {}}}
    planned = rows(mlp(), recipe, BATCHES[0])
    model = runner.compress(mlp(), recipe, BATCHES).eval()
    path = tmp_path / "model.safetensors"
    runner.save(model, path)
    assert torch.equal(runner.load(path, mlp()).eval()(BATCHES[0]), model(BATCHES[0]))
    for row in describe(path):
        assert row.methods == planned[row.name].methods == ["slim", *others]
        assert row.widths == planned[row.name].widths


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("slim") / "model.safetensors"
    model = runner.compress(mlp(), HALF, BATCHES)
    runner.save(model, path)
    return path, model


def test_a_model_on_the_meta_device_is_slimmed_to_fit(saved):
    path, model = saved
    with torch.device("meta"):
        fresh = mlp()
    assert torch.equal(runner.load(path, fresh)(BATCHES[0]), model(BATCHES[0]))
    assert (fresh.fc2.in_features, fresh.fc2.out_features) == (32, 24)


@pytest.mark.parametrize("hidden", [(64, 48), (32, 24), (64,), (64, 40, 40)])
def test_a_file_whose_shapes_do_not_fit_leaves_the_model_as_it_was(saved, hidden):
    model = mlp(hidden)
    state = copy.deepcopy(model.state_dict())
    parameters = list(model.parameters())
    with pytest.raises(UserError, match="does not fit this model"):
        runner.load(saved[0], model)
    assert same_state(model, state)
    assert all(now is before for now, before in zip(model.parameters(), parameters, strict=True))
    assert model.fc1.out_features == hidden[0]


def test_a_norm_across_the_channels_is_slimmed_with_them():
    model = nn.Sequential(nn.Linear(12, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 3))
    runner.compress(model, HALF, BATCHES)
    assert model[1].normalized_shape == (16,)
    assert model(BATCHES[0]).shape == (64, 3)
