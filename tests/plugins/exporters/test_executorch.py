"""ExecuTorch files, run in ExecuTorch. Each export takes seconds, so most are optional."""

import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import runner
from runner.compression.attached.weights import compressed_weights
from runner.compression.tensor.packed import per_column
from runner.config.settings import check, resolved
from runner.pipeline.context import Context
from runner.runs.directory import RunDirectory
from runner_plugins.exporters.executorch import ExecuTorchExporter
from runner_plugins.exporters.executorch.levels import Levels, has_levels
from tests.command import run
from tests.plugins.exporters.networks import Residual, build, distance

pytest.importorskip("executorch")


def quantize(**settings):
    return {"quantize": settings}


INT8 = quantize(bits=8, activation_bits=8)
INT4 = quantize(bits=4, group_size=32, symmetric=False)


class Branches(nn.Module):
    """Linear layers side by side, so that each output shows one layer's error alone."""

    def __init__(self, names=("static", "weights", "groups")):
        super().__init__()
        self.embedding = nn.Embedding(50, 72)
        self.layers = nn.ModuleDict({name: nn.Linear(72, 24) for name in names})

    def forward(self, tokens):
        x = self.embedding(tokens)
        return {name: layer(x) for name, layer in self.layers.items()}

    @staticmethod
    def batch(rows, length=6):
        return torch.randint(50, (rows, length))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, padding="same")
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.join, self.head = nn.Conv2d(16, 8, 3, padding=1), nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skip = self.down(x).relu_()
        x = self.up(self.middle(functional.max_pool2d(skip, 2)).relu_())
        return self.head(self.join(torch.cat([skip, x], 1)).relu_())

    batch = Residual.batch


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.line = nn.Conv1d(32, 32, 3, padding=1)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        words = self.line(self.embedding(tokens).mT).mT
        return self.head(words + self.attention(words, words, words, need_weights=False)[0])

    batch = Branches.batch


def exported(tmp_path, kind, recipe=None, **config):
    model, batches = build(kind, recipe, **config)
    exporter, path = ExecuTorchExporter(), tmp_path / "model.pte"
    report = exporter.export(model, batches[0][:2], batches, path)
    return model, report, exporter.open(path, 1)


def errors(session, model, batch):
    with torch.no_grad():
        expected = model(batch)
    pairs = zip(expected.items(), session(batch), strict=True)
    return {name: float((a - e).norm() / e.norm()) for (name, e), a in pairs}


def test_convolutions_stay_integer_and_the_snippet_runs_the_file(tmp_path):
    model, report, session = exported(tmp_path, Residual, INT8)
    assert not report.unfused and len(report.kernels) == 7
    x = Residual.batch(16)
    assert distance(session, model, x) < 0.03

    path = tmp_path / "model.pte"
    # The file holds the very codes: those of a convolution in channels-last order.
    codes = {weight.name: weight.packed.codes for weight in compressed_weights(model)}
    levels = (codes["inner"].int() - 128).to(torch.int8).view(16, 16, 3, 3).permute(0, 2, 3, 1)
    assert levels.contiguous().numpy().tobytes() in path.read_bytes()

    variables = {"inputs": {"input": x[:1].numpy()}}
    exec(ExecuTorchExporter().snippet(str(path)), variables)
    assert torch.equal(torch.from_numpy(variables["outputs"][0]), session(x)[0][:1])


@pytest.mark.optional
def test_linear_layers_compute_what_the_packed_model_does_at_any_length(tmp_path):
    rules = {"layers.static": INT8, "layers.weights": quantize(bits=8, symmetric=False)}
    model, report, session = exported(tmp_path, Branches, INT4, module_name_configs=rules)
    assert report.kernels == {
        "embedding": "int8_embedding",
        "layers.static": "qd8_qc8w_linear",
        "layers.weights": "f32_qc8w_linear",
        "layers.groups": "qd8_qb4w_linear",
    }
    assert 'Axis 1 of "input" takes sizes from 1 to 512.' in report.notes
    for length in (1, 6, 40):
        found = errors(session, model, Branches.batch(3, length))
        # Any other 8-bit rounding of the input than the model's would be off by 0.5%.
        assert found["static"] < 1e-3 and found["weights"] < 1e-5 and found["groups"] < 0.01
    with pytest.raises(RuntimeError, match="resize"):
        session(Branches.batch(1, 513))


@pytest.mark.parametrize(
    "recipe",
    [
        *(INT8, INT4, {"binarize": {}}),
        *(quantize(bits=bits, symmetric=False) for bits in (2, 4, 5, 8)),
        quantize(bits=8, per_channel=False),
        {"prune": {"sparsity": 0.5}, **INT4},
    ],
    ids=str,
)
def test_levels_decode_to_the_packed_weight(recipe):
    config = {"global_config": recipe}
    model = runner.compress(nn.Sequential(nn.Linear(72, 8)), config, [torch.randn(4, 72)])
    (packed,) = (weight.packed for weight in compressed_weights(model))
    assert has_levels(packed)
    levels = Levels.of(packed)
    values = levels.values.float()
    assert -(2 ** (levels.bits - 1)) <= values.min() <= values.max() < 2 ** (levels.bits - 1)
    if levels.shift is not None:
        values += per_column(levels.shift, levels.group_size, 72)
    assert torch.equal(values * per_column(levels.scale, levels.group_size, 72), packed.matrix())


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("int8", {}),
        ("int8_tuned", {"fc": "own 8-bit range", "head": "own 8-bit range"}),
        ("int4_round", {"conv2": "stored as float32", "fc": "bfloat16"}),
        ("palette4", {"conv2": "no palettes", "fc": "no palettes"}),
    ],
)
def test_a_plan_knows_what_will_not_be_exact(tmp_path, preset, expected):
    words = [f"optimization={preset}", "exporters=[onnx,executorch]", "model.channels=[8,8]"]
    context = Context(check(resolved(runner.compose(words))), RunDirectory(tmp_path))
    found = context.inexact_layers.get("model.pte", {})
    assert bool(found) == bool(expected)
    assert all(reason in found[name] for name, reason in expected.items())


def test_without_the_extra_the_error_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch", None)
    with pytest.raises(runner.UserError, match=r'pip install "\.\[executorch\]"'):
        runner.export(nn.Linear(2, 2), torch.ones(1, 2), tmp_path / "m.pte")


@pytest.mark.optional
@pytest.mark.parametrize(
    ("kind", "recipe", "in_float", "limit"),
    [
        (UNet, INT8, {"head"}, 0.02),
        (UNet, {"binarize": {"pad_value": -1}}, {"down", "middle", "up", "join", "head"}, 1e-4),
        (Attending, INT8, set(), 0.02),
        (Branches, {"int8_tuned": {}}, set(), 0.02),
        (Branches, quantize(bits=4, activation_bits=8), set(), 1e-3),
        (Branches, {"palettize": {"bits": 4}}, {"embedding", *Branches().layers}, 1e-5),
    ],
    ids=["unet", "binary", "attention", "tuned", "four", "palette"],
)
def test_other_layers_and_recipes(tmp_path, kind, recipe, in_float, limit):
    model, report, session = exported(tmp_path, kind, recipe)
    assert {name.removeprefix("layers.") for name in report.unfused} == in_float
    assert distance(session, model, kind.batch(8)) < limit


@pytest.mark.optional
def test_what_executorch_cannot_run_leaves_no_file_and_names_the_cause(tmp_path, capfd):
    with pytest.raises(runner.UserError, match="3-D or 4-D"):
        runner.export(nn.Conv3d(1, 2, 2), torch.ones(1, 1, 3, 3, 3), tmp_path / "m.pte")
    assert not list(tmp_path.iterdir()) and not capfd.readouterr().err


@pytest.mark.optional
def test_the_command_scores_and_races_the_file(tmp_path):
    result = run(tmp_path, "exporter=executorch").result
    entry = result["exports"]["executorch"]
    assert entry["file"] == "model.pte" and entry["bytes"] < result["baseline"]["bytes"] / 3.3
    assert entry["score"] == pytest.approx(result["packed"]["score"], abs=0.003)
    assert "float executorch" in result["benchmark"]["latency_ms"]
