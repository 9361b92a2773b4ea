"""Inputs with other batch axes, none, or sizes that vary, through the command."""

from pathlib import Path

import onnxruntime as ort
import pytest
import torch

import runner
from runner.compression.tensor.calls import tensors
from tests.command import make_project, run
from tests.project import shapes
from tests.project.shapes import noise


@pytest.fixture
def go(tmp_path):
    home = make_project(tmp_path)

    def command(model, *arguments, data="_target_: shapes.Batches", code=0):
        (home / "my_conf/model/it.yaml").write_text(f"{{_target_: shapes.{model}}}")
        (home / "my_conf/data/it.yaml").write_text(f"{{{data}}}")
        usual = ("model=it", "data=it", "trainer.max_epochs=1", "runtime.mode=default")
        return run(home, "--config-dir", "my_conf", *usual, *arguments, code=code)

    return command


def assert_file_answers(ended, model, *inputs):
    """Hold the ONNX file against the packed one on new inputs, and return its inputs' shapes."""
    entry = ended.result["exports"]["onnx"]
    assert entry.get("score") is not None and not entry["rejected"], entry
    session = ort.InferenceSession(ended.directory / "model.onnx")
    declared = session.get_inputs()
    actual = session.run(None, {i.name: x.numpy() for i, x in zip(declared, inputs, strict=True)})
    expected = tensors(runner.load(ended.directory / "model.safetensors", model).eval()(*inputs))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (torch.from_numpy(ours) - theirs).norm() < 0.05 * theirs.norm()
    return [i.shape for i in declared]


def test_a_graph_is_timed_and_exported_whole(go):
    ended = go("Graph", "data=from_model")
    declared = assert_file_answers(ended, shapes.Graph(), *shapes.Graph.graph(20)[:2])
    assert declared == [["sequence", 4], [2, "sequence_2"]]
    assert ended.result["benchmark"]["input_shapes"] == [[9, 4], [2, 27]]
    assert "on the whole first test batch" in " ".join(ended.result["notes"])


def test_a_state_has_its_batch_on_axis_1(go):
    ended = go("Streaming")
    declared = assert_file_answers(ended, shapes.Streaming(), noise(5, 6, 4), noise(2, 5, 8))
    assert declared == [["batch", 6, 4], [2, "batch", 8]]
    assert ended.result["benchmark"]["input_shapes"] == [[1, 6, 4], [2, 1, 8]]


def test_time_may_come_first(go):
    ended = go("TimeFirst")
    assert assert_file_answers(ended, shapes.TimeFirst(), noise(6, 5, 4)) == [[6, "batch", 4]]
    assert ended.result["benchmark"]["input_shapes"] == [[6, 1, 4]]


def test_a_length_that_varies_in_training_is_free(go):
    data = "_target_: shapes.Batches, train: [[8, 2, 9], [8, 2, 13]], test: [[8, 2, 9]]"
    ended = go("pooled, dimensions: 1", data=data)
    declared = assert_file_answers(ended, shapes.pooled(1), noise(3, 2, 31))
    assert declared == [["batch", 2, "sequence"]]


def test_a_height_that_varies_in_the_test_split_is_free(go):
    data = "_target_: shapes.Batches, train: [[8, 2, 6, 6]], test: [[4, 2, 6, 6], [4, 2, 5, 6]]"
    ended = go("pooled, dimensions: 2", data=data)
    declared = assert_file_answers(ended, shapes.pooled(2), noise(3, 2, 11, 6))
    assert declared == [["batch", 2, "height", 6]]


def test_more_free_axes_keep_the_training_and_bad_ones_are_refused_before_it(go):
    model, data = "pooled, dimensions: 2", "_target_: shapes.Batches, train: [[8, 2, 6, 6]]"
    refused = go(model, "export.free_axes={input:[1]}", data=data, code=2)
    assert "export.free_axes.input: the model does not run" in refused.output
    assert not list(refused.cwd.rglob("*.ckpt"))

    first = go(model, "exporter=none", data=data).packed
    ended = go(model, "export.free_axes=all", data=data)
    declared = assert_file_answers(ended, shapes.pooled(2), noise(3, 2, 12, 7))
    assert declared == [["batch", 2, "height", "width"]]
    assert ended.result["stages"]["train"] != "ran"
    assert ended.packed == first


def test_the_timed_text_has_the_median_length_and_no_padding(go):
    data = "_target_: shapes.Texts, train: [[2, 3, 12], [5, 9, 7], [8]]"
    ended = go("Tokens", "benchmark.batch_size=2", data=data)
    assert ended.result["benchmark"]["input_shapes"] == [[2, 7], [2, 7]]
    ids = torch.arange(15)[None]
    declared = assert_file_answers(ended, shapes.Tokens(), ids, torch.ones_like(ids))
    assert declared == [["batch", "sequence"]] * 2


def test_a_branch_on_values_is_named_with_its_line(go):
    lines = Path(shapes.__file__).read_text().splitlines()
    number = 1 + lines.index("        if guess.abs().min() > 50:")
    error = go("EarlyExit").result["exports"]["onnx"]["error"]
    assert error.startswith(f"shapes.py, line {number} (`if guess.abs()")
    assert "torch.where" in error


def test_a_file_that_fails_on_a_test_batch_does_not_count_and_the_run_ends_well(go):
    result = go("Levels", data="_target_: shapes.GrowingLists, train: [2], test: [2, 3]").result
    entry = result["exports"]["onnx"]
    assert entry["score"] is None
    assert "fails on a test batch" in entry["rejected"]
    assert "shapes.py, line" in entry["rejected"]
    assert result["ship"] != "model.onnx"
