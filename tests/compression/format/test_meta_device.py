"""A model on the meta device loads to the same as one that was built with real tensors."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import runner
from runner.compression.format import manifest
from runner.compression.tensor.packed import PackedWeight
from runner.errors import UserError
from runner_plugins.models.cnn import CNN
from tests.compression.zoo import Zoo, everywhere, mlp, normal, token_batches, zoo

INT4 = everywhere(quantize={"bits": 4, "group_size": 8, "symmetric": False})
X = normal(2, 5, 8)


def on_meta(build, *arguments, **options):
    with torch.device("meta"):
        return build(*arguments, **options)


def saved(model, folder, recipe=INT4, batches=None):
    runner.save(runner.compress(model.eval(), recipe, batches), folder / "m.safetensors")
    return folder / "m.safetensors"


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(8.0).cos(), persistent=False)

    def forward(self, x):
        return x * self.table


class Recomputed(Positions):
    def reset_parameters(self):
        self.table.copy_(torch.arange(8.0).cos())


class Forgotten(Positions):
    def reset_parameters(self):
        pass


class Random(Positions):
    def reset_parameters(self):
        self.table.normal_()


class Attribute(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = [torch.ones(8)]


class Net(nn.Module):
    """A folded layer, a recurrent one, a frozen one, and a tensor outside the state dict."""

    def __init__(self, positions=Recomputed, width=8):
        super().__init__()
        self.first = weight_norm(nn.Linear(8, 8))
        self.positions = positions()
        self.rnn = nn.GRU(8, 8)
        self.head = nn.Linear(8, width).requires_grad_(False)

    def forward(self, x):
        return self.head(self.rnn(self.positions(self.first(x)))[0])


@pytest.mark.parametrize("mode", ["default", "raw", "cpu"])
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        (INT4, torch.float32),
        (INT4, torch.bfloat16),
        (everywhere(quantize={"activation_bits": 8}), torch.float32),
        (everywhere(prune={"sparsity": 0.5}, palettize={"bits": 2}), torch.float32),
    ],
)
def test_every_kind_of_layer_answers_as_in_a_float_instance(tmp_path, mode, recipe, dtype):
    batches = token_batches()
    path = saved(zoo().to(dtype), tmp_path, recipe, batches)
    with runner.change_mode(mode):
        expected = runner.load(path, zoo(1).to(dtype))
        model = runner.load(path, on_meta(Zoo).to(dtype).eval())
    assert torch.equal(model(batches[0]), expected(batches[0]))
    assert runner.kernel_report(model) == runner.kernel_report(expected)
    assert model.head._parameters["weight"] is model.embed._parameters["weight"]
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    runner.save(model, tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("recipe", [INT4, {"module_name_configs": {"head": INT4["global_config"]}}])
@pytest.mark.parametrize("mode", ["default", "cpu", "inference_auto"])
def test_edits_and_unsaved_buffers_are_made_again(tmp_path, recipe, mode):
    original = Net()
    path = saved(original, tmp_path, recipe)
    with torch.device("meta"), runner.change_mode(mode):
        model = runner.load(path, Net().eval())
    torch.testing.assert_close(model(X), original(X))
    torch.testing.assert_close(copy.deepcopy(model)(X), original(X))
    trained = {name: value.requires_grad for name, value in model.named_parameters()}
    assert trained == {name: value.requires_grad for name, value in original.named_parameters()}


def test_a_weight_with_a_kernel_is_never_turned_into_floats(tmp_path, monkeypatch):
    original = mlp()
    path = saved(original, tmp_path)
    x = normal(3, 16)
    with monkeypatch.context() as patch, runner.change_mode("cpu"):
        patch.delattr(PackedWeight, "matrix")
        model = runner.load(path, on_meta(mlp))
        torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), original(x))
    runner.convert(model, "default")(x).sum().backward()
    assert model.fc._parameters["weight"].grad.shape == (24, 16)


def test_a_model_that_is_only_partly_on_the_meta_device_is_filled_too(tmp_path):
    original = Net(Positions)
    model = on_meta(Net, Positions)
    model.positions = Positions()
    model.head = nn.Linear(8, 8)
    assert torch.equal(runner.load(saved(original, tmp_path), model)(X), original(X))


@pytest.mark.parametrize("mode", ["default", "cpu"])
def test_a_slimmed_file_cuts_the_model_to_fit_and_a_wrong_width_leaves_it(tmp_path, mode):
    def cnn(hidden=32):
        return CNN((1, 8, 8), 3, channels=(16,), hidden=hidden).eval()

    original = cnn()
    x = normal(16, 1, 8, 8)
    path = saved(original, tmp_path, everywhere(slim={"keep": 0.5}, quantize={}), [x])
    with runner.change_mode(mode):
        model = runner.load(path, on_meta(cnn))
    assert model.fc.weight.shape == (16, 8 * 16)
    torch.testing.assert_close(model(x), original(x))

    other = on_meta(cnn, hidden=40)
    before = held(other)
    with pytest.raises(UserError, match="does not fit"):
        runner.load(path, other)
    assert held(other) == before and other.conv1.out_channels == 16


def test_a_parent_may_compute_the_buffer_of_its_child(tmp_path):
    class Parent(Net):
        def reset_parameters(self):
            self.positions.table = torch.arange(8.0).cos()

    original = Parent(Positions)
    model = runner.load(saved(original, tmp_path), on_meta(Parent, Positions))
    assert torch.equal(model(X), original(X))


def held(model):
    """Each module's class and tensors, by identity."""
    return [
        (name, type(module), list(map(id, (*module.parameters(), *module.buffers()))))
        for name, module in model.named_modules()
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": Positions}, 'can\'t fill "positions.table".*reset_parameters'),
        ({"positions": Forgotten}, 'can\'t fill "positions.table"'),
        ({"positions": Random}, 'can\'t fill "positions.table"'),
        ({"positions": Attribute}, 'can\'t fill "positions.table"'),
        ({"width": 9}, r'"head.bias" has shape \[8\] in the file and \[9\]'),
    ],
)
def test_what_can_not_be_filled_is_named_and_the_model_stays(tmp_path, options, message):
    model = on_meta(Net, **options)
    before = held(model)
    with pytest.raises(UserError, match=message):
        runner.load(saved(Net(), tmp_path), model)
    assert held(model) == before


@pytest.mark.parametrize("mode", ["default", "cpu"])
def test_a_malformed_last_weight_leaves_the_model_as_it_was(tmp_path, mode):
    path = saved(mlp(), tmp_path)
    good = path.read_bytes()
    content, tensors = manifest.read(path)
    manifest.write(path, content, tensors | {"head.weight": tensors["head.weight"][:9].clone()})
    model = on_meta(mlp)
    before = held(model)
    with pytest.raises(UserError, match=r'damaged: "head\.weight"'), runner.change_mode(mode):
        runner.load(path, model)
    assert held(model) == before
    path.write_bytes(good)
    assert runner.load(path, model)(normal(1, 16)).shape == (1, 4)
