"""Slimming finds the channels of well-known models, and their files load into fresh instances."""

import copy

import pytest
import torch

import runner
from runner.compression.slimming.coupling import find_channels
from runner.compression.slimming.refit import resized_copy
from tests.compression.slimming.architectures import ARCHITECTURES
from tests.compression.slimming.masking import (
    answer,
    assert_sliced_equals_masked,
    parameter_count,
    randomized,
    relative_error,
)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_slimmed_model_equals_the_masked_one(name):
    build, batch, channel_groups, head_groups = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = randomized(build())
    channels = find_channels(model, batch(2))

    units = [group.unit for group in channels.free]
    assert (units.count("channels"), units.count("heads")) == (channel_groups, head_groups), [
        (group.name, group.frozen) for group in channels.groups
    ]
    assert_sliced_equals_masked(model, channels, batch(3))


@pytest.mark.parametrize("name", ["resnet", "unet", "vit", "distilbert", "gpt2", "llama"])
def test_the_refit_beats_cutting_and_the_file_gives_the_same_model(name, tmp_path):
    build, batch, _, _ = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = randomized(build())
    recipe = {"global_config": {"slim": {"keep": 0.5, "multiple": 2}}}
    slimmed = runner.compress(copy.deepcopy(model), recipe, [batch(64), batch(64)])
    assert list(slimmed.state_dict()) == list(model.state_dict())

    inputs = batch(32)
    channels = find_channels(model, batch(2))
    cut = resized_copy(model, channels, {group.name: group.width // 2 for group in channels.free})
    assert parameter_count(slimmed) == parameter_count(cut)
    assert relative_error(slimmed, model, inputs) < 0.9 * relative_error(cut, model, inputs)

    runner.save(slimmed, tmp_path / "model.safetensors")
    loaded = runner.load(tmp_path / "model.safetensors", build())
    assert torch.equal(answer(loaded, inputs), answer(slimmed, inputs))
