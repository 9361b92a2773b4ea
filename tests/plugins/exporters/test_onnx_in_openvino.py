"""ONNX files give the same answers in OpenVINO. test_lowering.py checks each recipe there too."""

import onnx_ir
import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional

from runner_plugins.exporters.onnx import rewrite
from runner_plugins.exporters.openvino import OpenVinoExporter
from tests.plugins.exporters.networks import build, distance, in_openvino, optimized_operators
from tests.sources import ROOT

INT8 = {"quantize": {"bits": 8, "activation_bits": 8}}


class Traps(nn.Module):
    """Each output comes from a pattern that OpenVINO gets wrong unless the file steers it."""

    def __init__(self):
        super().__init__()
        self.patches = nn.Conv2d(3, 16, 2, stride=2)
        self.token = nn.Parameter(torch.randn(1, 1, 16))
        self.down = nn.Conv2d(3, 16, 3, padding=1)
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.register_buffer("gains", torch.randn(3, 1, 1))
        self.scaled = nn.Conv2d(3, 8, 1)
        self.lstm = nn.LSTM(12, 64, batch_first=True)

    def forward(self, x):
        patches = self.patches(x).flatten(2).mT
        return (
            torch.cat([self.token.expand(x.shape[0], -1, -1), patches], 1),
            self.up(self.down(x).relu()),
            self.scaled(x * self.gains),
            self.lstm(x.reshape(-1, 4, 12))[0],
        )

    @staticmethod
    def batch(rows):
        return torch.randn(rows, 3, 4, 4)


def test_patterns_of_vision_transformers_and_u_nets(export, path):
    model, report, _ = export(Traps, INT8)
    assert report.kernels["lstm"] == "DynamicQuantizeLSTM"
    assert distance(in_openvino(path), model, Traps.batch(7)) < 0.04


def test_onnxruntime_runs_no_guard(export, path, monkeypatch):
    export(Traps, INT8)
    assert {"Clip", "Max"} <= {node.op_type for node in onnx_ir.load(path).graph.all_nodes()}
    guarded = optimized_operators(path)
    monkeypatch.setattr(rewrite, "add_guards", lambda build: None)
    export(Traps, INT8)
    assert sorted(optimized_operators(path)) == sorted(guarded)


def block(incoming, outgoing):
    return nn.Sequential(
        nn.Conv2d(incoming, outgoing, 3, padding=1), nn.BatchNorm2d(outgoing), nn.ReLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 32)])
        self.join = nn.ModuleList([block(64, 32), block(32, 16)])
        self.up = nn.ConvTranspose2d(32, 16, 2, stride=2)
        self.head = nn.Conv2d(16, 4, 1)

    def forward(self, x):
        large = self.down[0](x)
        medium = self.down[1](functional.max_pool2d(large, 2))
        small = self.down[2](functional.max_pool2d(medium, 2))
        resized = functional.interpolate(small, scale_factor=2, mode="bilinear")
        medium = self.join[0](torch.cat([resized, medium], 1))
        return self.head(self.join[1](torch.cat([self.up(medium), large], 1)))

    @staticmethod
    def batch(rows):
        return torch.randn(rows, 3, 8, 8)


class Transformer(nn.Module):
    """A one-layer model from transformers, whose biases and layer scales are not constant."""

    def __init__(self, name, **config):
        super().__init__()
        transformers = pytest.importorskip("transformers")
        config = transformers.AutoConfig.for_model(name, initializer_range=0.1, **config)
        self.inner = transformers.AutoModel.from_config(config)
        for key, parameter in self.named_parameters():
            if "bias" in key or "lambda" in key:
                nn.init.normal_(parameter, std=0.3)

    def forward(self, x):
        return self.inner(x).last_hidden_state


class DistilBert(Transformer):
    def __init__(self):
        super().__init__("distilbert", vocab_size=99, dim=64, n_layers=1, n_heads=2, hidden_dim=96)

    @staticmethod
    def batch(rows):
        return torch.randint(99, (rows, 9))


class Dinov2(Transformer):
    def __init__(self):
        sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        super().__init__("dinov2", image_size=20, patch_size=4, mlp_ratio=2, **sizes)

    @staticmethod
    def batch(rows):
        return torch.randn(rows, 3, 12, 12)


def global_rules():
    """The rule of each preset that has one, without what only training needs."""
    rules = {}
    for file in sorted((ROOT / "conf/optimization").glob("*.yaml")):
        rule = yaml.safe_load(file.read_text()).get("global_config")
        if rule and "slim" not in rule:
            rules[file.stem] = rule
    for rule in rules.values():
        for settings in rule.values():
            for key in ("schedule", "begin", "milestones", "learn_scale"):
                settings.pop(key, None)
            if settings.get("algorithm") == "dkm":
                del settings["algorithm"]
    return rules | {f"{bits} bits": {"quantize": {"bits": bits}} for bits in (2, 3)}


@pytest.mark.optional
@pytest.mark.parametrize("kind", [UNet, DistilBert, Dinov2])
@pytest.mark.parametrize("preset", global_rules())
def test_every_preset_in_both_formats(exporters, path, kind, preset):
    model, batches = build(kind, global_rules()[preset])
    exporters[kind].export(model, kind.batch(2), batches, path)
    x = kind.batch(7)
    in_onnxruntime = distance(exporters[kind].open(path, 1), model, x)
    assert distance(in_openvino(path), model, x) < 1.5 * in_onnxruntime + 0.005

    native = OpenVinoExporter()
    native._onnx = exporters[kind]  # for its trace
    native.export(model, kind.batch(2), batches, path.with_suffix(".xml"))
    assert distance(in_openvino(path.with_suffix(".xml")), model, x) < 0.01
