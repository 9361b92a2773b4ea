"""Small models that between them use every kind of layer, and ways to look into their files."""

import sys
import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.nn import functional

from runner.compression.lifecycle import compress
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.tensor.calls import call, tensors


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16)
        self.inner = nn.Conv2d(16, 16, 3, padding=1)
        self.outer = nn.Conv2d(16, 16, 3, padding=1)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.grouped = nn.Conv2d(32, 32, 1, groups=2)
        self.fc, self.head = nn.Linear(128, 72), nn.Linear(72, 10)
        with torch.no_grad():
            self.norm.running_mean.normal_(std=0.2)
            self.norm.running_var.uniform_(0.2, 1)
            self.norm.bias.normal_(std=0.2)
            # Negative gains, and a dead channel whose bias must survive.
            self.norm.weight.normal_()
            self.norm.weight[0], self.norm.bias[0] = 0, 1
            for module in self.children():
                if module is not self.norm:
                    nn.init.kaiming_normal_(module.weight)

    def forward(self, x):
        x = functional.max_pool2d(self.norm(self.stem(x)).relu(), 2)
        x = (x + self.outer(self.inner(x).relu())).relu()
        x = self.grouped(torch.cat([x, functional.relu6(self.depthwise(x))], 1))
        return self.head(self.fc(functional.avg_pool2d(x, 2).flatten(1)).relu())

    @staticmethod
    def batch(rows):
        return torch.randn(rows, 3, 8, 8)


class Mixed(nn.Module):
    """Several inputs and outputs, integer inputs, attention, and the other convolutions."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.line = nn.Conv1d(32, 32, 3, padding=1, padding_mode="reflect")
        self.volume = nn.Conv3d(2, 8, 2)
        self.up = nn.ConvTranspose2d(8, 32, 2, stride=2)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.head = nn.Linear(32, 50, bias=False)
        self.head.weight = self.embedding.weight
        self.unused = nn.Linear(4, 4)

    def forward(self, tokens, volume):
        words = self.line(self.embedding(tokens).mT).mT
        image = self.up(self.volume(volume).sum(2))
        patches = image.flatten(2).mT
        mixed = self.attention(words, patches, patches, need_weights=False)[0]
        return {"logits": self.head(mixed + words), "image": image}

    @staticmethod
    def batch(rows, length=6):
        return torch.randint(50, (rows, length)), torch.randn(rows, 2, 3, 3, 3)


def build(kind, recipe=None, **config):
    """A seeded model, compressed by a global recipe or a whole config, and its calibration data."""
    torch.manual_seed(0)
    model, batches = kind().eval(), [kind.batch(32) for _ in range(3)]
    if recipe or config:
        config = OptimizationConfig.from_dict({"global_config": recipe, **config})
        model = compress(model, config, batches)
    return model, batches


def distance(session, model, inputs):
    """The largest relative difference between the outputs of a session and a model."""
    with torch.no_grad():
        expected = tensors(call(model, inputs))
    pairs = list(zip(session(inputs), expected, strict=True))
    assert all(a.shape == e.shape for a, e in pairs)
    return max(float((a - e).norm() / e.norm()) for a, e in pairs)


def import_openvino():
    sys.modules["openvino_telemetry"] = None
    return pytest.importorskip("openvino")


def in_openvino(file):
    """A session on a file or its bytes, with the defaults of a CPU without bfloat16 and VNNI."""
    core = import_openvino().Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "INFERENCE_NUM_THREADS": 1,
        "ENABLE_CPU_PINNING": False,
    }
    compiled = core.compile_model(core.read_model(file), "CPU", settings)

    def run(inputs):
        outputs = compiled([x.numpy() for x in tensors(inputs)])
        return [torch.from_numpy(output) for output in outputs.to_tuple()]

    return run


def optimized_operators(path):
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        ort.InferenceSession(path, options)
        return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
