"""Recurrent layers, raw weights and 16-bit models in ONNX."""

import onnx
import pytest
import torch
from torch import nn

import runner
from runner_plugins.exporters.onnx import OnnxExporter
from tests.compression.zoo import everywhere, normal
from tests.project.unusual import Cell, Experts, Raw, Recurrent, Typed

IMAGES = normal(16, 1, 8, 8)
INT8 = everywhere(quantize={"bits": 8, "activation_bits": 8})
EXPORTER = OnnxExporter()


def exported(model, recipe, path, images=IMAGES):
    """Return the report, and the file's relative error on a batch that the export did not see."""
    runner.compress(model.eval(), recipe, [images])
    report = EXPORTER.export(model, images[:2], [images[2:8]], path)
    (actual,) = EXPORTER.open(path, 1)(images[8:])
    with torch.no_grad():
        expected = model(images[8:].to(next(model.parameters()).dtype)).float()
    return report, float((actual - expected).norm() / expected.norm())


def lstm():
    torch.manual_seed(0)
    return Recurrent("LSTM", 64, num_layers=2, bidirectional=True)


def domains(path):
    return {entry.domain for entry in onnx.load(path).opset_import}


@pytest.mark.parametrize(
    "methods",
    [
        {"quantize": {"bits": 8}},
        {"quantize": {"bits": 4}},
        {"quantize": {"bits": 8}, "prune": {"sparsity": 0.6}},
    ],
)
def test_an_lstm_runs_on_the_integer_kernel(methods, path):
    recipe = {"module_name_configs": {"rnn": methods}}
    report, error = exported(model := lstm(), recipe, path)
    assert report.kernels == {"rnn": "DynamicQuantizeLSTM"} and not report.unfused
    assert any("com.microsoft" in note for note in report.notes)
    assert 0 < error < 0.01
    assert path.stat().st_size < 4 * sum(p.numel() for p in model.parameters()) / 3


@pytest.mark.parametrize(
    ("methods", "reason"),
    [
        ({"quantize": {"bits": 4, "group_size": 32}}, "not per group"),
        ({"quantize": {"bits": 8, "symmetric": False}}, "symmetric"),
        ({"palettize": {"bits": 4}}, "palettes"),
    ],
)
def test_other_weights_keep_the_standard_operator(methods, reason, path):
    report, error = exported(lstm(), {"module_name_configs": {"rnn": methods}}, path)
    assert reason in report.unfused["rnn"] and "com.microsoft" not in domains(path)
    assert error < 1e-5


def test_an_lstms_answer_does_not_depend_on_its_batch(path):
    report, _ = exported(lstm(), {"module_name_configs": {"rnn": {"quantize": {"bits": 8}}}}, path)
    assert report.kernels == {"rnn": "DynamicQuantizeLSTM"}
    session = EXPORTER.open(path, 1)
    beside_a_large_one = torch.cat([30 * IMAGES[1:2], IMAGES[:1], IMAGES[2:]])
    torch.testing.assert_close(session(beside_a_large_one)[0][1], session(IMAGES[:1])[0][0])


def test_a_layer_whose_inputs_do_not_fit_8_bits_stays_float(path):
    model, images = lstm(), IMAGES.clone()
    images[..., 0] *= 1000
    model.rnn.weight_ih_l0.data[:, 0] = model.rnn.weight_ih_l0_reverse.data[:, 0] = 0
    recipe = {"module_name_configs": {"rnn": {"quantize": {"bits": 8}}}}
    report, error = exported(model, recipe, path, images)
    assert report.kernels["rnn"] == "LSTM+DynamicQuantizeLSTM"
    assert "would change its outputs" in report.unfused["rnn"] and error < 0.01


class WithState(Recurrent):
    def forward(self, images):
        rows = images[:, 0].transpose(0, 1)
        state = (rows[:4, :, :5].contiguous(), rows[4:].contiguous())
        steps, (hidden, cell) = self.rnn(images[:, 0], state)
        return torch.cat([steps.flatten(1), *hidden, *cell], dim=1)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: WithState("LSTM", 8, num_layers=2, bidirectional=True, proj_size=5), "projection"),
        (lambda: Recurrent("LSTM", 16, bias=False), "slower than float"),
        (lambda: Recurrent("GRU", 16, bidirectional=True), "slower than float"),
        (lambda: Recurrent("RNN", 16), "share a weight"),
        (lambda: Cell("LSTMCell"), "share a weight"),
    ],
)
def test_a_layer_without_an_integer_kernel_says_so(build, reason, path):
    recipe = {"module_name_configs": {"rnn": INT8["global_config"]}}
    report, error = exported(build(), recipe, path)
    assert reason in report.unfused["rnn"]
    assert error < 0.01


class GruWithState(Recurrent):
    def forward(self, images):
        state = images.flatten(1).repeat(1, 6).tanh().expand(2, -1, -1).contiguous()
        steps, last = self.rnn(images[:, 0], state)
        return torch.cat([steps[:, 2], *last], dim=1)


class LstmWithState(Recurrent):
    def forward(self, images):
        state = images.flatten(1).tanh().expand(2, -1, -1).contiguous()
        steps, (hidden, cell) = self.rnn(images[:, 0], (state, state.flip(2)))
        return torch.cat([steps[:, 2], *hidden, *cell], dim=1)


def test_an_integer_lstm_takes_and_gives_each_samples_own_states(path):
    model = LstmWithState("LSTM", 64, bidirectional=True)
    report, error = exported(model, {"module_name_configs": {"rnn": INT8["global_config"]}}, path)
    assert report.kernels == {"rnn": "DynamicQuantizeLSTM"} and error < 0.01


@pytest.mark.parametrize(
    "build",
    [
        lambda: GruWithState("GRU", 384, bidirectional=True),
        lambda: Recurrent("GRU", 384, bias=False),
        lambda: Cell("LSTMCell", 256),
    ],
)
def test_large_grus_and_cells_multiply_integers_whatever_the_batch(build, path):
    recipe = {"module_name_configs": {"rnn": {"quantize": {"bits": 8}}}}
    report, error = exported(build(), recipe, path)
    assert "MatMulInteger" in report.kernels["rnn"] and 0 < error < 0.02
    assert "com.microsoft" not in domains(path)
    session = EXPORTER.open(path, 1)
    torch.testing.assert_close(session(IMAGES[:1])[0], session(IMAGES)[0][:1], atol=1e-3, rtol=0)


def test_a_file_that_rounding_would_ruin_keeps_its_recurrent_layer_float(path):
    class Difference(Recurrent):
        def forward(self, images):
            steps, _ = self.rnn(images[:, 0])
            moved, _ = self.rnn(images[:, 0] + 0.01)
            return steps - moved

    recipe = {"module_name_configs": {"rnn": {"quantize": {"bits": 8}}}}
    report, error = exported(Difference("LSTM", 64), recipe, path)
    assert "failed its check" in report.unfused["rnn"] and error < 0.01


def test_a_cell_that_is_called_once_gets_integer_kernels(path):
    class Step(nn.GRUCell):
        def forward(self, images):
            return super().forward(images.flatten(1), images[:, 0, :4].flatten(1))

    report, error = exported(nn.Sequential(Step(64, 32)), INT8, path)
    assert report.kernels == {"0": "MatMulNBits"} and error < 0.02


@pytest.mark.parametrize("build", [Raw, Experts])
def test_raw_weights_stay_packed_in_the_file(build, path):
    _, error = exported(model := build(), INT8, path)
    assert error < 0.03
    assert path.stat().st_size < 4 * sum(p.numel() for p in model.parameters()) / 2.5


def test_a_float16_model_gets_a_float32_file(path):
    report, error = exported(Typed("float16"), INT8, path)
    assert report.kernels == {"conv": "QLinearConv", "head": "QGemm"} and error < 0.03
