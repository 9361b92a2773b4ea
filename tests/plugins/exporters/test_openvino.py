"""The OpenVINO exporter, against the torch model and OpenVINO's own compiled graph."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.compression.attached.weights import compressed_weights
from runner.compression.tensor.calls import call, tensors
from runner.errors import UserError
from runner_plugins.exporters.openvino import OpenVinoExporter, runtime
from tests.command import run
from tests.plugins.exporters.networks import (
    Mixed,
    Residual,
    build,
    distance,
    import_openvino,
    in_openvino,
)
from tests.plugins.exporters.test_lowering import INT8, RECIPES, Single, quantize

pytestmark = pytest.mark.skipif(find_spec("openvino") is None, reason="needs the openvino extra")
SEVEN_BITS = quantize(bits=7, activation_bits=8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.xml"


@pytest.fixture
def export(exporters, path):
    def run(kind, recipe=None):
        model, batches = build(kind, recipe)
        exporter = OpenVinoExporter()
        exporter._onnx = exporters[kind]  # for its trace
        return model, exporter.export(model, kind.batch(1), batches, path)

    return run


def typical_distance(path, model, kind):
    """The median over samples: in a few, a value on the edge of a code rounds the other way."""
    session = in_openvino(path)
    return np.median([distance(session, model, kind.batch(1)) for _ in range(7)])


def primitives(path, *layer_types):
    """The name of the routine that OpenVINO chose for each node of these types."""
    compiled = import_openvino().Core().compile_model(path, "CPU", runtime.PRECISION)
    facts = [node.get_rt_info() for node in compiled.get_runtime_model().get_ordered_ops()]
    chosen = [fact for fact in facts if fact["layerType"].astype(str) in layer_types]
    return [fact["primitiveType"].astype(str) for fact in chosen]


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Residual, name) for name in ("float", "int8", "int8 asymmetric", "dynamic", "prune palette")]
    + [(Mixed, name) for name in ("int8", "3 bits static", "odd groups")],
)
def test_the_file_rounds_nothing_that_the_model_does_not(export, path, kind, name):
    model, report = export(kind, RECIPES[name][0])
    assert typical_distance(path, model, kind) < 1e-4
    assert not any("did not fuse" in reason for reason in report.unfused.values())


@pytest.mark.parametrize("recipe", [SEVEN_BITS, SEVEN_BITS | {"prune": {"sparsity": 0.75}}])
def test_all_layers_run_on_integer_kernels(export, path, recipe):
    model, report = export(Residual, recipe)
    routines = primitives(path, "Convolution", "FullyConnected")
    assert [name.lower()[-2:] for name in routines] == ["i8"] * 7
    assert [name.split("(")[0] for name in report.kernels.values()] == [
        *["Convolution"] * 5,
        *["FullyConnected"] * 2,
    ]
    assert report.unfused == {}
    assert typical_distance(path, model, Residual) < 1e-4


class Tokens(nn.Module):
    """The tokens differ so much in size that `int8_tuned` gives each a scale."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(256, 512)
        self.norm = nn.LayerNorm(512)
        nn.init.normal_(self.project.bias, std=1e-3)

    def forward(self, x):
        return self.norm(self.project(x))

    @staticmethod
    def batch(rows):
        return torch.randn(rows, 4, 256) * torch.logspace(-2, 1, 4)[:, None]


def test_a_scale_for_each_token_runs_on_integers(export, path):
    model, report = export(Tokens, {"int8_tuned": {}})
    (weight,) = compressed_weights(model)
    assert weight.input.kind == "token"
    assert [name.lower()[-2:] for name in primitives(path, "FullyConnected")] == ["i8"]
    assert report.unfused == {}
    assert typical_distance(path, model, Tokens) < 1e-4


def test_the_file_holds_the_models_own_codes(export, path):
    model, _ = export(Residual, INT8)
    weight = model.outer.weight.detach()
    codes = (127 * weight / weight.abs().amax((1, 2, 3), keepdim=True)).round()
    assert codes.to(torch.int8).numpy().tobytes() in path.with_suffix(".bin").read_bytes()


def test_four_bit_linear_layers_stay_packed_and_convolutions_are_named(export, path):
    model, report = export(Residual, RECIPES["4 bits"][0])
    assert report.kernels["fc"] == report.kernels["head"] == "FullyConnected(f32*u4)"
    assert set(report.unfused) == {"stem", "inner", "outer", "depthwise", "grouped"}
    weights = sum(parameter.numel() for parameter in model.parameters())
    assert path.with_suffix(".bin").stat().st_size < 0.8 * weights


def test_a_layer_that_would_saturate_computes_in_float_and_is_named(export, path):
    model, report = export(Single, INT8)
    assert "saturate" in report.unfused["conv"]
    assert [name[-3:] for name in primitives(path, "Convolution")] == ["f32"]
    assert typical_distance(path, model, Single) < 1e-4


class Outliers(nn.Module):
    """A negative outlier puts the zero point, and with it most codes, near 255."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 16)
        nn.init.uniform_(self.project.weight, 0.5, 1)
        self.project.weight.data[:, 0] = 0.01

    def forward(self, x):
        return self.project(x)

    @staticmethod
    def batch(rows):
        return torch.randn(rows, 3, 32) - 30 * (torch.arange(32) == 0)


def test_a_high_zero_point_does_not_cost_a_layer_its_integer_kernel(export, path):
    model, report = export(Outliers, INT8)
    assert next(iter(compressed_weights(model))).input.zero_point > 200
    assert report.kernels == {"project": "FullyConnected(u8*i8)"}
    assert typical_distance(path, model, Outliers) < 1e-4


def test_a_wrong_file_never_takes_its_name(path, monkeypatch):
    monkeypatch.setattr(runtime.CompiledFile, "run", lambda self, arrays: [np.ones((2, 4), "f")])
    with pytest.raises(RuntimeError, match="differ from the model's"):
        runner.export(nn.Linear(4, 4), torch.randn(2, 4), path)
    assert list(path.parent.iterdir()) == []


def test_a_name_that_openvino_would_not_read_is_refused(tmp_path):
    with pytest.raises(UserError, match=r'Name it "out\.xml"'):
        runner.export(nn.Linear(4, 4), torch.randn(2, 4), tmp_path / "out", exporter="openvino")


class Imported(Exception):
    pass


@pytest.mark.parametrize("source", ["import_openvino()", "snippet"])
def test_telemetry_is_off_before_the_import(monkeypatch, source):
    class Watcher:
        def find_spec(self, name, path, target=None):
            if name == "openvino":
                raise Imported(sys.modules.get("openvino_telemetry", "on"))

    if source == "snippet":
        source = OpenVinoExporter().snippet("model.xml")
    monkeypatch.delitem(sys.modules, "openvino", raising=False)
    monkeypatch.delitem(sys.modules, "openvino_telemetry", raising=False)
    monkeypatch.setattr(sys, "meta_path", [Watcher(), *sys.meta_path])
    with pytest.raises(Imported, match="None"):
        exec(source, {"import_openvino": runtime.import_openvino})


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(UserError, match=r'pip install "\.\[openvino\]"'):
        OpenVinoExporter()


def test_the_snippet_takes_inputs_by_name(export, path):
    model, _ = export(Mixed)
    batch = Mixed.batch(1, length=9)
    names = {"inputs": {"volume": batch[1].numpy(), "tokens": batch[0].numpy()}}
    exec(OpenVinoExporter().snippet(str(path)), names)
    with torch.no_grad():
        expected = tensors(call(model, batch))
    torch.testing.assert_close([torch.from_numpy(x) for x in names["outputs"]], expected)


def test_a_plan_names_the_layers_that_lose_their_form(tmp_path):
    plan = ("task=plan", "exporters=[openvino]")
    assert "openvino/model.xml:" not in run(tmp_path, *plan).output
    output = " ".join(run(tmp_path, *plan, "optimization=int4").output.split())
    assert "Will compute in float in openvino/model.xml: conv1, conv2, conv3 (" in output
    assert "Not exact" not in output


def test_the_command_writes_scores_and_times_the_file(tmp_path):
    ended = run(tmp_path, "trainer.max_epochs=2", "runtime.mode=default", "exporter=openvino")
    entry = ended.result["exports"]["openvino"]
    files = list((ended.directory / "openvino").iterdir())
    assert entry["file"] == "openvino/model.xml"
    assert entry["bytes"] == sum(file.stat().st_size for file in files)
    assert entry["score"] == pytest.approx(ended.result["optimized"]["score"], abs=0.003)
    assert entry["speedup"] > 0
    assert str(tmp_path).encode() not in b"".join(file.read_bytes() for file in files)
