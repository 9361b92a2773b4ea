"""Compare a slimmed model with the whole one, whose readers ignore the same channels."""

import copy

import numpy as np
import torch

from runner.compression.attached.edits import apply_edits
from runner.compression.tensor.calls import call, main_output


def random_choice(channels, seed):
    """Draw a width and an order of removal for each free group."""
    random = np.random.default_rng(seed)
    widths = {group.name: int(random.integers(1, group.width)) for group in channels.free}
    orders = {group.name: random.permutation(group.width) for group in channels.free}
    return widths, orders


def sliced_and_masked(model, channels, widths, orders):
    stays = channels.staying(widths, orders)
    sliced = copy.deepcopy(model)
    apply_edits(sliced, channels.edits(widths))
    masked = copy.deepcopy(model)
    state = model.state_dict()
    readers = channels.readers(widths)
    for (module, name), sized in channels.tensors.items():
        key = f"{module}.{name}".removeprefix(".")
        for axis, units in sized.units.items():
            kept = torch.from_numpy(stays[units])
            state[key] = state[key].index_select(axis, kept.nonzero().flatten())
            layer = masked.get_submodule(module)
            input_axis = 0 if type(layer).__name__.startswith(("Conv1D", "ConvTranspose")) else 1
            if module in readers and name == "weight" and axis == input_axis:
                layer.weight.data.movedim(axis, 0)[~kept] = 0
    sliced.load_state_dict(state)
    return sliced, masked


@torch.no_grad()
def answer(model, inputs):
    return main_output(call(model.eval(), inputs))


def assert_sliced_equals_masked(model, channels, inputs, seed=0):
    sliced, masked = sliced_and_masked(model, channels, *random_choice(channels, seed))
    torch.testing.assert_close(answer(sliced, inputs), answer(masked, inputs), rtol=1e-4, atol=1e-5)
    assert not torch.allclose(answer(masked, inputs), answer(model, inputs))


def parameter_count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def randomized(model):
    """Give norms and biases values that tell their channels apart, and return the model."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.dim() == 1 and tensor.is_floating_point():
                if name.endswith(("bias", "mean")):
                    tensor.normal_(0, 0.2)
                else:
                    tensor.uniform_(0.5, 1.5)
    return model.eval()


def relative_error(model, reference, inputs):
    expected = answer(reference, inputs)
    return float((answer(model, inputs) - expected).norm() / (expected - expected.mean(0)).norm())
