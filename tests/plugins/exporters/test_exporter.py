import copy
import logging
import os
import subprocess
import sys
import warnings

import attrs
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from runner.compression.attached.weights import compressed_weights
from runner.errors import UserError
from runner.exporting.check import output_error
from runner_plugins.exporters.onnx import OnnxExporter, exporter, lowering
from tests.plugins.exporters.networks import Mixed, Residual, build, distance

INT8 = {"quantize": {"bits": 8, "activation_bits": 8}}


def test_an_export_is_silent_repeatable_and_changes_nothing(export, path, capfd, caplog):
    export(Residual, INT8)
    first = path.read_bytes()
    model, batches = build(Residual, INT8)
    example, before = Residual.batch(1), copy.deepcopy(model.train().state_dict())
    random_state = torch.get_rng_state()
    with warnings.catch_warnings(action="error"), caplog.at_level(logging.WARNING):
        OnnxExporter().export(model, example, iter(batches), path)
    assert path.read_bytes() == first
    assert capfd.readouterr() == ("", "")
    assert all(record.levelno < logging.WARNING for record in caplog.records)
    assert model.training
    assert len(list(compressed_weights(model))) == 7
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_file_stands_alone_and_holds_no_paths(export, path):
    export(Residual, INT8)
    assert list(path.parent.iterdir()) == [path]
    assert not any(text in path.read_bytes() for text in (b".py", b"pkg.", b"networks"))
    assert {opset.domain for opset in onnx.load(path).opset_import} == {""}
    session = ort.InferenceSession(path)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("input", ["batch", 3, 8, 8])]
    assert [(x.name, x.shape) for x in session.get_outputs()] == [("output", ["batch", 10])]


def test_inputs_and_outputs_keep_their_names_and_tokens_any_length(export, path):
    model, _, session = export(Mixed)
    plain = ort.InferenceSession(path)
    assert [x.name for x in plain.get_inputs()] == ["tokens", "volume"]
    assert plain.get_inputs()[0].shape == ["batch", "sequence"]
    assert [x.name for x in plain.get_outputs()] == ["logits", "image"]
    tokens, volume = Mixed.batch(3, length=11)
    assert distance(session, model, {"volume": volume, "tokens": tokens}) < 1e-5
    assert distance(session, model, Mixed.batch(1, length=2)) < 1e-5


def test_a_trace_is_reused_only_for_the_same_structure(path, monkeypatch):
    traces, trace = [], exporter.trace
    monkeypatch.setattr(exporter, "trace", lambda *args: traces.append(1) or trace(*args))
    onnx_exporter, x = OnnxExporter(), torch.randn(4, 3)
    for slope, count in [(0.1, 1), (0.1, 1), (0.1001, 2)]:
        model = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(slope))
        assert onnx_exporter.export(model, x, [], path).error < 1e-6
        assert len(traces) == count


def test_a_wrong_file_is_refused_and_the_old_one_kept(export, path, monkeypatch):
    export(Residual)
    before, original = path.read_bytes(), lowering.StaticLayer.quantize_weights

    def wrong_scales(layer, *args, **kwargs):
        original(attrs.evolve(layer, scale=layer.scale * 1.03), *args, **kwargs)

    monkeypatch.setattr(lowering.StaticLayer, "quantize_weights", wrong_scales)
    with pytest.raises(RuntimeError, match="differ from the model's by"):
        export(Residual, INT8)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


def test_nan_and_other_shapes_never_agree_but_equal_infinities_do():
    x = torch.tensor([3.0, 4.0, -torch.inf])
    assert output_error([x + torch.tensor([0.5, 0, 0])], [x]) == pytest.approx(0.1)
    assert output_error([x, x * torch.nan], [x, x]) == output_error([x[:2]], [x]) == torch.inf


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


def test_a_model_that_cannot_be_traced_gets_one_short_message(path, capfd):
    with pytest.raises(UserError, match="data-dependent") as caught:
        OnnxExporter().export(Branching(3, 3), torch.ones(2, 3), [], path)
    assert len(str(caught.value)) < 600
    assert "\x1b" not in str(caught.value)
    assert capfd.readouterr() == ("", "")
    assert not path.exists()


def test_gpt2_keeps_its_tie_and_runs_packed(export, path):
    transformers = pytest.importorskip("transformers")

    def kind():
        sizes = {"vocab_size": 2000, "n_positions": 16, "n_embd": 64, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
        return transformers.GPT2LMHeadModel(config)

    def batch(rows, length=8):
        mask = torch.ones(rows, length, dtype=torch.int64)
        mask[0, -2:] = 0
        return {"input_ids": torch.randint(2000, (rows, length)), "attention_mask": mask}

    kind.batch = batch
    for settings, kernel in [
        ({"bits": 4, "group_size": 32}, "MatMulNBits"),
        ({"activation_bits": 8}, "QGemm"),
        ({"activation_bits": 8, "dynamic": True}, "DynamicQuantizeMatMul"),
    ]:
        model, report, session = export(kind, {"quantize": settings})
        assert distance(session, model, batch(3, length=13)) < 0.03
        assert report.unfused == {}
        assert set(report.kernels.values()) == {"Gather", kernel}
        weights = sum(p.numel() for p in model.parameters())
        assert path.stat().st_size < weights * settings.get("bits", 8) / 8 + 50_000


@pytest.mark.optional
def test_separate_processes_write_the_same_bytes(tmp_path):
    script = f"""
import pathlib, sys
from runner_plugins.exporters.onnx import OnnxExporter
from tests.plugins.exporters.networks import Mixed, build
model, batches = build(Mixed, {INT8}, module_name_configs=dict(unused=None))
OnnxExporter().export(model, batches[0], batches, pathlib.Path(sys.argv[1]))
"""
    for seed in "12":
        command, env = [sys.executable, "-c", script, tmp_path / seed], {"PYTHONHASHSEED": seed}
        done = subprocess.run(command, env=os.environ | env, check=True, capture_output=True)
        assert done.stdout + done.stderr == b""
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
