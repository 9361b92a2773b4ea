"""The state-dict hooks of compressed models, also in copies whose original is gone."""

import copy
import gc
import pickle

import pytest
import torch

import runner
from runner.compression import lifecycle
from runner.compression.attached.weights import attached_weights
from tests.compression.zoo import everywhere, for_training, mlp

INT4 = everywhere(quantize={"bits": 4})


def pickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_converted_copy_saves_whole_weights_and_refuses_new_ones(duplicate):
    model = runner.compress(mlp(), INT4)
    expected = copy.deepcopy(model.state_dict())
    model = duplicate(runner.convert(model, "cpu"))
    gc.collect()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(runner.UserError, match='"fc" has a kernel'):
        model.load_state_dict(expected)
    runner.convert(model, "default").load_state_dict(expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_in_training_takes_its_progress_from_a_checkpoint(duplicate):
    model = for_training(mlp(), INT4)
    resumed = duplicate(model)
    lifecycle.set_step(model, 1, 4)
    resumed.load_state_dict(model.state_dict())
    assert {weight.stack.progress for weight in attached_weights(resumed)} == {0.25}


def test_the_users_hook_sees_whole_weights_and_alone_outlasts_compression():
    model = mlp()
    shape = model.fc.weight.shape
    seen = []

    def watch(module, state, prefix, metadata):
        seen.append(state[prefix + "weight"].shape)

    model.fc.register_state_dict_post_hook(watch)
    runner.convert(runner.compress(model, INT4), "cpu").state_dict()
    assert seen == [shape]
    lifecycle.detach(model)
    assert list(model.fc._state_dict_hooks.values()) == [watch]
    assert not model.fc._load_state_dict_pre_hooks
