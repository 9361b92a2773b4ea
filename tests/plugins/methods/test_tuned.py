"""`int8_tuned`, against the float model, plain int8, and onnxruntime."""

import copy
import pickle

import onnx
import pytest
import torch
from torch import nn

import runner
from runner.compression import tuning
from runner.compression.attached.weights import compressed_weights
from runner.compression.format.file import describe
from runner.compression.runtime.convert import kernel_report, reset_runtime
from runner_plugins.exporters.onnx import OnnxExporter
from tests.command import QUICK, run

EXACT = {"divergence": 0.0, "max_cost": 0.3}


class Encoder(nn.Module):
    """Has what breaks plain int8 in transformers: a few loud channels, and one loud token."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(50, 256)
        self.query, self.key = nn.Linear(256, 256), nn.Linear(256, 256)
        self.up, self.down = nn.Linear(256, 512), nn.Linear(512, 256, bias=False)
        self.shift = nn.Parameter(torch.randn(1, 1, 256) / 10)
        gains = torch.ones(256)
        gains[:3] = 40
        self.register_buffer("gains", gains)
        with torch.no_grad():
            self.query.weight /= gains
            self.key.weight /= gains

    def forward(self, input_ids, attention_mask):
        x = self.embed(input_ids) * self.gains
        x = self.query(x) + self.key(x).tanh()
        loudness = 1 + 60 * (input_ids == 1)[..., None] + 900 * (1 - attention_mask[..., None])
        hidden = nn.functional.gelu(self.up(x))
        return (self.down(hidden * loudness) + self.shift) / loudness


def texts(seed, rows=6, padding=0):
    ids = torch.randint(2, 50, (rows, 12), generator=torch.Generator().manual_seed(seed))
    ids[:, 0] = 1
    ids = nn.functional.pad(ids, (0, padding))
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def compressed(method="int8_tuned", padding=0, **settings):
    batches = [texts(seed, padding=padding) for seed in range(8)]
    return runner.compress(Encoder().eval(), {"global_config": {method: settings}}, batches)


@torch.no_grad()
def divergence(actual, expected):
    return float((actual - expected).square().sum() / expected.square().sum())


def divergence_from_float(model):
    batch = texts(99, rows=40)
    return divergence(model(**batch), Encoder()(**batch))


@pytest.fixture(scope="module")
def model():
    return compressed(**EXACT)


def inputs_of(model):
    return {weight.name: weight.input for weight in compressed_weights(model)}


def test_it_smooths_loud_channels_and_gives_loud_tokens_their_own_scale():
    model = compressed()
    weights = {weight.name: weight for weight in compressed_weights(model)}
    factors = weights["query"].packed.column_scale
    assert factors[:3].max() < factors[3:].min() / 3
    assert weights["down"].input.kind == "token"
    plain = compressed("quantize", activation_bits=8)
    assert divergence_from_float(model) < divergence_from_float(plain) / 30


def test_the_predicted_divergence_is_the_measured_one(monkeypatch):
    predicted = []

    def spy(options, *args, choose=tuning.choose):
        chosen = choose(options, *args)
        predicted.extend(own[index].divergence for own, index in zip(options, chosen, strict=True))
        return chosen

    monkeypatch.setattr(tuning, "choose", spy)
    measured = divergence_from_float(compressed())
    assert sum(predicted) == pytest.approx(measured, rel=0.25)


def test_a_larger_allowance_leaves_layers_wider_and_the_outputs_closer():
    cheap = compressed(divergence=0.0, max_cost=0.0)
    wide = compressed(divergence=0.0, max_cost=10.0)
    assert {weight.packed.bits for weight in compressed_weights(cheap)} == {8}
    assert {weight.packed.bits for weight in compressed_weights(wide)} == {16}
    assert divergence_from_float(wide) < 1e-6 < divergence_from_float(cheap) < 0.04


@torch.no_grad()
def test_an_answer_depends_neither_on_its_batch_nor_on_padding(model):
    alone = model(**{name: x[:1] for name, x in texts(7).items()})
    in_a_padded_batch = model(**texts(7, padding=5))[:1, :12]
    assert divergence(in_a_padded_batch, alone) < 1e-7


@pytest.mark.parametrize("settings", [{}, {"algorithm": "gptq"}])
def test_calibration_ignores_padding(settings):
    plain = compressed("quantize", activation_bits=8, **settings)
    padded = compressed("quantize", padding=4, activation_bits=8, **settings)
    assert inputs_of(padded)["down"].scale == pytest.approx(inputs_of(plain)["down"].scale)
    assert (padded.down.weight == plain.down.weight).float().mean() > 0.99


def test_tuning_ignores_padding(model):
    padded = compressed(padding=4, **EXACT)
    assert inputs_of(padded)["down"] == inputs_of(model)["down"]
    assert divergence_from_float(padded) == pytest.approx(divergence_from_float(model), rel=0.3)


@torch.no_grad()
def test_the_file_repeats_reloads_and_names_each_choice(model, tmp_path):
    runner.save(model, tmp_path / "a.safetensors")
    with torch.enable_grad():
        runner.save(compressed(**EXACT), tmp_path / "b.safetensors")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()
    for again in (
        runner.load(tmp_path / "a.safetensors", Encoder().eval()),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(again(**texts(9)), model(**texts(9)))
    choices = {row.name: row.choice for row in describe(tmp_path / "a.safetensors")}
    assert "smoothing" in choices["query"]
    assert "token" in choices["down"]


@torch.no_grad()
def test_the_int8_kernel_computes_the_same(model):
    fast = copy.deepcopy(model)
    kernels = kernel_report(runner.convert(fast, runner.RuntimeMode.CPU))
    quantized = [name for name, packed in inputs_of(model).items() if packed]
    assert {kernels[name].kernel for name in quantized} == {"int8"}
    for name in quantized:
        x = torch.randn(3, 5, getattr(model, name).in_features)
        assert divergence(getattr(fast, name)(x), getattr(model, name)(x)) < 1e-10
    reset_runtime(fast)
    assert torch.equal(fast(**texts(9)), model(**texts(9)))


@pytest.mark.parametrize("max_cost", [0.0, 0.3, 1.5])
def test_onnxruntime_computes_the_same_from_signed_codes(max_cost, tmp_path):
    model = compressed(divergence=0.0, max_cost=max_cost)
    exporter = OnnxExporter()
    report = exporter.export(model, texts(0, rows=2), [], path := tmp_path / "model.onnx")
    quantized = {name for name, packed in inputs_of(model).items() if packed}
    assert not quantized & set(report.unfused)
    assert not report.notes
    for tensor in onnx.load(path).graph.initializer:
        if (
            len(tensor.dims) == 2
            and min(tensor.dims) > 1
            and tensor.name.split(".")[0] in quantized
        ):
            assert tensor.data_type == onnx.TensorProto.INT8
    batch = texts(9)
    (actual,) = exporter.open(path, 1)(batch)
    # A sum in another order can move a value across a rounding step.
    assert divergence(actual, model(**batch)) < divergence_from_float(model) / 20 + 1e-10


def test_no_two_neighbouring_weights_can_saturate_16_bits(model):
    for weight in compressed_weights(model):
        if weight.input:
            levels = weight.packed.codes.int() - 128
            assert 255 * (levels[:, ::2] + levels[:, 1::2]).abs().max() < 2**15
            assert levels.abs().max() > 64


@pytest.mark.parametrize("finish", [torch.argmax, lambda y: torch.from_numpy(y.numpy())])
def test_a_model_without_gradients_gets_the_safest_form(finish, tmp_path):
    class Decider(nn.Sequential):
        def forward(self, x):
            return finish(super().forward(x))

    model = Decider(nn.Linear(8, 4))
    runner.compress(model, {"global_config": {"int8_tuned": {}}}, iter([torch.randn(9, 8)]))
    runner.save(model, tmp_path / "m.safetensors")
    assert inputs_of(model)["0"].kind == "token"
    assert "unmeasured" in describe(tmp_path / "m.safetensors")[0].choice


def test_a_batch_whose_first_axis_is_not_the_samples_stays_whole(monkeypatch):
    class Graph(nn.Linear):
        def forward(self, nodes):
            sizes.append((len(nodes), torch.is_grad_enabled()))
            return super().forward(nodes - nodes.mean(dim=0))

    sizes = []
    monkeypatch.setattr(tuning, "_PIECE_VALUES", 8)
    runner.compress(Graph(8, 4), {"global_config": {"int8_tuned": {}}}, [torch.randn(9, 8)])
    assert [size for size, has_gradients in sizes if has_gradients] == [9]


def test_the_command_fine_tunes_exports_and_reports_each_choice(tmp_path):
    overrides = ("optimization=int8_tuned", "optimization.finetune.epochs=1", "exporter=onnx")
    result = run(tmp_path, *QUICK[:3], *overrides).result
    assert all(module["choice"] for module in result["modules"])
    assert result["exports"]["onnx"]["score"] > result["baseline"]["score"] - 0.03
