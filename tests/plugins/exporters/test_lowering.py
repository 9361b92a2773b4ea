"""Every recipe on every kind of layer, against the torch model and onnxruntime's own graph."""

import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper
from torch import nn

from runner_plugins.exporters.onnx import rewrite
from tests.plugins.exporters.networks import (
    Mixed,
    Residual,
    distance,
    in_openvino,
    optimized_operators,
)

INT8 = {"quantize": {"bits": 8, "activation_bits": 8}}
PRUNE = {"prune": {"sparsity": 0.75}}
EXACT, ROUNDED = 1e-5, 0.04


def quantize(**settings):
    return {"quantize": settings}


RECIPES = {
    "float": (None, EXACT),
    "int8": (INT8, ROUNDED),
    "int8 asymmetric": (quantize(activation_bits=8, symmetric=False), ROUNDED),
    "int8 per tensor": (quantize(activation_bits=8, per_channel=False), ROUNDED),
    "3 bits static": (quantize(bits=3, activation_bits=8, symmetric=False), ROUNDED),
    "groups static": (quantize(bits=4, group_size=32, activation_bits=8), ROUNDED),
    "dynamic": (quantize(activation_bits=8, dynamic=True), 0.01),
    "dynamic asymmetric": (quantize(activation_bits=8, dynamic=True, symmetric=False), 0.01),
    "8 bits": (quantize(bits=8), 0.015),
    "4 bits": (quantize(bits=4, group_size=32), 0.015),
    "2 bits": (quantize(bits=2, group_size=48, symmetric=False), 0.015),
    "odd groups": (quantize(bits=5, group_size=10, symmetric=False), EXACT),
    "prune": (PRUNE, EXACT),
    "prune int8": (PRUNE | INT8, ROUNDED),
    "palette": ({"palettize": {"bits": 3}}, EXACT),
    "prune palette": (PRUNE | {"palettize": {"bits": 2}}, EXACT),
    "binary weights": (PRUNE | {"binarize": {"inputs": None}}, EXACT),
}


@pytest.mark.parametrize("kind", [Residual, Mixed])
@pytest.mark.parametrize("name", RECIPES)
def test_the_file_agrees_with_the_model_on_new_inputs(export, path, kind, name):
    recipe, limit = RECIPES[name]
    model, report, session = export(kind, recipe)
    assert distance(session, model, kind.batch(7)) < limit
    assert not any("did not fuse" in reason for reason in report.unfused.values())
    onnx.checker.check_model(path, full_check=True)
    assert distance(in_openvino(path), model, kind.batch(7)) < limit


@pytest.mark.parametrize("name", ["int8", "int8 asymmetric", "3 bits static", "prune int8"])
def test_a_residual_network_stays_integer_from_input_to_logits(export, path, name):
    _, report, _ = export(Residual, RECIPES[name][0])
    operators = optimized_operators(path)
    assert [operators.count(op) for op in ("QLinearConv", "QGemm", "QuantizeLinear")] == [5, 2, 1]
    assert not {"DequantizeLinear", "Relu", "BatchNormalization", "Add"} & set(operators)
    assert list(report.kernels.values()) == 5 * ["QLinearConv"] + 2 * ["QGemm"]
    assert report.unfused == {}


def test_the_file_holds_the_models_own_codes(export, path):
    model, _, _ = export(Residual, quantize(bits=4, activation_bits=8))
    (stored,) = (t for t in onnx.load(path).graph.initializer if t.name.startswith("inner.weight"))
    assert stored.data_type == TensorProto.INT4
    weight = model.inner.weight.detach()
    codes = (7 * weight / weight.abs().amax((1, 2, 3), keepdim=True)).round()
    assert torch.equal(torch.tensor(numpy_helper.to_array(stored).astype("float32")), codes)


def test_weight_only_convolutions_run_as_the_float_ones_do(export, path):
    export(Residual)
    plain = optimized_operators(path)
    _, report, _ = export(Residual, quantize(bits=4, group_size=32))
    operators = optimized_operators(path)
    assert sorted(operators[: operators.index("Reshape")]) == sorted(
        plain[: plain.index("Reshape")]
    )
    assert operators.count("MatMulNBits") == 2
    assert set(report.unfused) == {"stem", "inner", "outer", "depthwise", "grouped"}


@pytest.mark.parametrize("name", ["inner", "outer", "fc"])
def test_a_float_module_between_integer_ones_stays_float(export, path, name):
    model, report, session = export(Residual, INT8, module_name_configs={name: None})
    operators = optimized_operators(path)
    assert operators.count("QLinearConv") + operators.count("QGemm") == len(report.kernels) == 6
    assert distance(session, model, Residual.batch(7)) < ROUNDED


def test_the_report_names_what_computes_in_float(export):
    _, report, _ = export(Mixed, INT8)
    assert set(report.unfused) == {"up", "attention", "unused"}
    assert "ConvTranspose" in report.unfused["up"]
    assert report.kernels.items() >= {("line", "QLinearConv"), ("embedding", "Gather")}


class Encoder(nn.Module):
    """torch's own encoder starts with equal layers, and one layer here is called twice."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
        self.encoder, self.twice = nn.TransformerEncoder(layer, 2), nn.Linear(32, 32)

    def forward(self, x, padding):
        return self.twice(self.twice(self.encoder(x, src_key_padding_mask=padding)))

    @staticmethod
    def batch(rows):
        return torch.randn(rows, 5, 32), torch.arange(5).expand(rows, 5) > 2


@pytest.mark.optional
def test_equal_and_repeated_weights_are_never_decoded_on_each_call(export, path):
    _, report, _ = export(Encoder, quantize(bits=4, group_size=16))
    operators = optimized_operators(path)
    assert (operators.count("MatMulNBits"), operators.count("DequantizeLinear")) == (8, 0)
    assert list(report.unfused) == ["twice"]
    assert export(Encoder)[1].error < EXACT


class Single(nn.Module):
    """One wide convolution, whose sums are as large as they can get."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 16, 3, padding=1)
        nn.init.uniform_(self.conv.weight, 0.5, 1)

    def forward(self, x):
        return self.conv(x)

    @staticmethod
    def batch(rows):
        return torch.rand(rows, 8, 5, 5) * 2 - 1


def stored_type(path, module):
    (tensor,) = (t for t in onnx.load(path).graph.initializer if t.name.startswith(f"{module}.w"))
    return tensor.data_type


def test_weights_are_unsigned_only_where_signed_ones_would_saturate(export, path):
    model, report, session = export(Single, INT8)
    assert stored_type(path, "conv") == TensorProto.UINT8
    assert "conv" in report.notes[0]
    assert distance(session, model, Single.batch(9)) < 0.02
    export(Residual, INT8)
    assert stored_type(path, "outer") == stored_type(path, "depthwise") == TensorProto.INT8


class Grey(Single):
    channels = 1

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(self.channels, 8, 3, padding=1)
        nn.init.uniform_(self.conv.weight, 0.5, 1)

    @classmethod
    def batch(cls, rows):
        return torch.rand(rows, cls.channels, 5, 5) * 2 - 1


class Colour(Grey):
    channels = 3


@pytest.mark.parametrize(
    ("kind", "bits", "is_padded"), [(Grey, 8, True), (Colour, 7, True), (Colour, 8, False)]
)
def test_few_channels_are_padded_for_int8_weights_where_no_pair_saturates(
    export, path, kind, bits, is_padded, monkeypatch
):
    model, report, session = export(kind, quantize(bits=bits, activation_bits=8))
    assert ("Pad" in {node.op_type for node in onnx.load(path).graph.node}) == is_padded
    assert bool(report.notes) != is_padded and not report.unfused
    x = kind.batch(9)
    assert distance(session, model, x) < 0.05 and distance(in_openvino(path), model, x) < 0.05

    monkeypatch.setattr(rewrite, "gains_from_padding", lambda layer: False)
    _, _, unpadded = export(kind, quantize(bits=bits, activation_bits=8))
    assert torch.equal(session(x)[0], unpadded(x)[0])


@pytest.mark.parametrize("inputs", ["sign", "heaviside"])
def test_binary_inputs_and_their_padding_are_exact(export, path, inputs):
    model, report, session = export(Single, {"binarize": {"inputs": inputs}})
    x = Single.batch(4)
    x[:, :, 2] = 0
    assert distance(session, model, x) < EXACT
    assert "binary" in report.unfused["conv"]
    assert distance(in_openvino(path), model, x) < EXACT
