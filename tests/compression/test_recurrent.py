import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import runner
from runner.compression.attached.shadow import stacks_of
from runner.compression.attached.weights import compressed_weights
from runner.compression.format.file import describe
from runner.compression.lifecycle import attach, detach, finalize, set_step
from runner.compression.recipe.plan import make_plan
from runner.compression.runtime import convert as conversion
from runner.compression.tensor.recurrent import step_inputs
from tests.compression.zoo import everywhere, for_training, normal
from tests.project.unusual import Cell, Recurrent

IMAGES = normal(6, 1, 8, 8)
NETWORKS = {
    "LSTM": lambda: Recurrent("LSTM", 12, num_layers=2, bidirectional=True, proj_size=6),
    "GRU": lambda: Recurrent("GRU", 12, num_layers=2, bias=False),
    "RNN": lambda: Recurrent("RNN", 12, bidirectional=True),
    **{kind: lambda kind=kind: Cell(kind) for kind in ("LSTMCell", "GRUCell", "RNNCell")},
}
RECIPES = {
    "int8": everywhere(quantize={"bits": 8, "activation_bits": 8}),
    "gptq": everywhere(quantize={"bits": 4, "group_size": 4, "algorithm": "gptq"}),
    "palette": everywhere(prune={"sparsity": 0.5}, palettize={"bits": 2}),
    "binary": everywhere(binarize={}),
}
INT3 = everywhere(quantize={"bits": 3})


def float_twin(model, build):
    """A plain torch layer that holds the decoded codes."""
    twin = build().rnn
    twin.load_state_dict(dict(model.rnn.named_parameters(recurse=False)))
    for weight in compressed_weights(model.rnn):
        getattr(twin, weight.parameter).data = weight.packed.dequantize()
    return twin


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", NETWORKS)
def test_every_matrix_is_packed_and_computes_as_in_torch(kind, recipe, tmp_path):
    build = NETWORKS[kind]
    model = runner.compress(build().eval(), RECIPES[recipe], [IMAGES])
    matrices = {name for name, value in build().rnn.named_parameters() if value.dim() == 2}
    assert set(stacks_of(model.rnn)) == matrices
    x = IMAGES[:, 0, 0] if "Cell" in kind else IMAGES[:, 0]
    torch.testing.assert_close(model.rnn(x), float_twin(model, build)(x))

    runner.save(model, path := tmp_path / "m.safetensors")
    assert b'format\\":2' in path.read_bytes()
    assert describe(path)[0].bits <= 8
    assert torch.equal(runner.load(path, build().eval())(IMAGES), model(IMAGES))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "GRUCell"])
def test_each_training_step_computes_with_the_weights_of_that_step(kind):
    model = for_training(NETWORKS[kind](), INT3)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for step in range(3):
        set_step(model, step, 3)
        outputs = model(IMAGES)
        plain = copy.deepcopy(model)
        detach(plain)
        assert type(plain.rnn).__module__ == "torch.nn.modules.rnn" and not stacks_of(plain.rnn)
        torch.testing.assert_close(outputs, plain(IMAGES))
        optimizer.zero_grad()
        outputs.square().mean().backward()
        assert all(p.grad.any() for p in model.rnn.parameters(recurse=False))
        optimizer.step()
    trained = model.eval()(IMAGES)
    finalize(model)
    torch.testing.assert_close(model(IMAGES), trained)


def test_calibration_sees_what_each_weight_multiplies():
    deep = nn.LSTM(8, 5, num_layers=2, bidirectional=True)
    first = nn.LSTM(8, 5, bidirectional=True)
    first.load_state_dict(deep.state_dict(), strict=False)
    x, state = IMAGES[:, 0], (normal(4, 8, 5), normal(4, 8, 5, seed=1))
    between, _ = first(x, (state[0][:2], state[1][:2]))
    expected = {
        "weight_ih_l0_reverse": x,
        "weight_hh_l0": between[..., :5],
        "weight_ih_l1": between,
        "weight_hh_l1_reverse": deep(x, state)[0][..., 5:],
    }
    attach(deep, make_plan(deep, runner.OptimizationConfig(**INT3), has_calibration=True))
    for name, inputs in expected.items():
        torch.testing.assert_close(step_inputs(deep, name, (x,), {"hx": state}), inputs)


@pytest.mark.parametrize("build", [lambda: Recurrent("GRU", 32, num_layers=2), Cell])
def test_gptq_beats_rounding(build):
    images = normal(200, 1, 8, 3) @ normal(3, 8, seed=1)
    errors = {}
    for algorithm in ("round", "gptq"):
        torch.manual_seed(0)
        model = build()
        expected = model(images[100:])
        rule = {"quantize": {"bits": 3, "algorithm": algorithm}}
        runner.compress(model, {"module_name_configs": {"rnn": rule}}, [images[:100]])
        errors[algorithm] = (model(images[100:]) - expected).norm()
    assert errors["gptq"] < 0.7 * errors["round"]


def test_copies_modes_and_packed_sequences_give_the_same(monkeypatch):
    monkeypatch.setattr(conversion, "_find_gpu", lambda model: torch.device("cpu"))
    model = runner.compress(NETWORKS["LSTM"]().eval(), INT3)
    packed = pack_padded_sequence(IMAGES[:, 0], [8, 7, 5, 5, 2, 1], batch_first=True)
    expected = float_twin(model, NETWORKS["LSTM"])(packed)[0].data
    for mode in ("cpu", "inference_auto", "gpu", "default"):
        runner.convert(model, mode)
        torch.save(model, file := io.BytesIO())
        file.seek(0)
        for each in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
            each.rnn.flatten_parameters()
            torch.testing.assert_close(each.rnn(packed)[0].data, expected)
        if mode == "gpu":
            assert not model.rnn._parameters["weight_hh_l1"].numel()
        if mode == "cpu":
            assert "recurrent" in runner.kernel_report(model)["rnn"].reason
    assert model.double()(IMAGES.double()).dtype == torch.float64


def test_a_layer_that_stays_float_keeps_format_1(tmp_path):
    recipe = INT3 | {"module_type_configs": {nn.GRU: None}}
    model = runner.compress(NETWORKS["GRU"](), recipe)
    runner.save(model, path := tmp_path / "m.safetensors")
    assert b'format\\":1' in path.read_bytes()
    assert torch.equal(runner.load(path, NETWORKS["GRU"]())(IMAGES), model(IMAGES))
