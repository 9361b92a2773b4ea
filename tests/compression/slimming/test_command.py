"""Slimming through the real command."""

import math
import signal

import onnx
import torch

import runner
from runner_plugins.models.cnn import CNN
from tests.command import TOY, run

BRANCHING = """
import toy
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = toy.network()

    def forward(self, x):
        return self.net(x if x.abs().max() < 100 else x / 100)
"""


def test_slimming_alone_shrinks_every_file(tmp_path):
    ended = run(tmp_path, "model=cnn", "optimization=slim", "trainer.max_epochs=2")
    result = ended.result
    assert result["optimized"]["score"] > result["baseline"]["score"] - 0.05
    assert result["optimized"]["bytes"] < result["baseline"]["bytes"] / 3
    rows = {row["name"]: row for row in result["modules"]}
    assert (rows["conv2"]["methods"], rows["conv2"]["widths"]) == (["slim"], [32, 16])
    assert "they are the model's outputs" in rows["head"]["note"]

    whole = CNN((1, 8, 8), 10)
    count = sum(parameter.numel() for parameter in whole.parameters())
    graph = onnx.load(ended.directory / "model.onnx").graph
    assert sum(math.prod(tensor.dims) for tensor in graph.initializer) < count / 3
    loaded = runner.load(ended.directory / "model.safetensors", whole)
    assert loaded.conv2.weight.shape == (16, 8, 3, 3)
    assert loaded.train()(torch.randn(2, 1, 8, 8)).shape == (2, 10)


def test_the_plan_shows_widths_and_why_a_group_stays_whole(project):
    arguments = (*TOY, "optimization=slim", "task=plan")
    shown = run(project, *arguments, environment={"COLUMNS": "200"}).output
    assert "16 > 8" in shown
    assert "they are the model's outputs" in shown


def test_fine_tuning_a_slimmed_and_quantized_model_resumes_exactly(project):
    arguments = (
        *(*TOY, "trainer.max_epochs=1", "optimization=slim", "optimization.finetune.epochs=2"),
        *("optimization.global_config.quantize.bits=4", "checkpoint.every_n_steps=2"),
        "optimization.finetune.lr=0.03",
    )
    whole = run(project, *arguments, "output_root=whole")
    killed = {"TROUBLE": "batch 16 SIGKILL"}  # The float model's epoch has 11 batches.
    run(project, *arguments, code=-signal.SIGKILL, environment=killed)
    resumed = run(project, *arguments)
    assert resumed.result["stages"] == {"train": "reused", "optimize": "resumed"}
    assert resumed.packed == whole.packed
    assert resumed.result["modules"][0]["methods"] == ["slim", "quantize"]
    assert resumed.result["optimized"]["score"] > resumed.result["baseline"]["score"]


def test_a_model_that_cannot_be_traced_gets_the_other_methods(project):
    (project / "branching.py").write_text(BRANCHING)
    recipe = ("optimization=slim", "optimization.global_config.quantize.bits=8")
    ended = run(project, *TOY, "model._target_=branching.Net", *recipe)
    note = "No channels were removed, because the model can't be traced"
    assert any(note in text for text in ended.result["notes"])
    first = ended.result["modules"][0]
    assert first["methods"] == ["quantize"]
    assert "depends on the values that it computes" in first["note"]
