"""`model=hf` through the real command: from data without labels to an ONNX file and answers."""

import csv

import onnxruntime
import pytest

from runner.hydra_app.compose import compose
from tests import command
from tests.plugins.models import tiny_models as tiny

LINES = (tiny.lines, "s.txt", "data=lines")
PAIRS = (tiny.pairs, "d.csv", "data=table", "data.text=[query,passage]")
IMAGES = (tiny.images, "photos", "data=image_folder")
CLIPS = (tiny.clips, "clips", "data=audio_folder")
TOKENS = ["input_ids", "attention_mask"]
DECODER = ["decoder_input_ids", "decoder_attention_mask"]


def case(model, *values, optional=True):
    marks = [pytest.mark.optional] if optional else []
    return pytest.param(model, *values, id=model.__name__, marks=marks)


@pytest.mark.parametrize(
    ("model", "data", "inputs", "outputs", "column"),
    [
        case(tiny.embedder, LINES, TOKENS, ["embeddings"], None, optional=False),
        case(tiny.t5, LINES, TOKENS + DECODER, ["logits"], "text"),
        case(tiny.detr, IMAGES, ["pixel_values", "pixel_mask"], ["logits", "pred_boxes"], None),
        case(tiny.whisper, CLIPS, ["input_features", *DECODER], ["logits"], "text"),
        case(tiny.tagger, LINES, TOKENS, ["logits"], "tags"),
        case(tiny.reranker, PAIRS, [*TOKENS, "token_type_ids"], ["logits"], "output"),
        case(tiny.dinov2, IMAGES, ["input"], ["embeddings"], None),
        case(tiny.segformer, IMAGES, ["input"], ["logits"], "mask_0"),
        case(tiny.causal, LINES, TOKENS, ["logits"], "text"),
    ],
)
def test_one_command_gives_a_file_and_answers(tmp_path, model, data, inputs, outputs, column):
    make_data, path, *options = data
    make_data(tmp_path / path)
    model(tmp_path / "model")
    options += ["model=hf", "model.name=./model", f"data.path={path}", "runtime.mode=default"]
    ended = command.run(tmp_path, *options)
    assert not list(ended.directory.rglob("*.ckpt"))
    assert 0 < ended.result["optimized"]["agreement"] <= 1
    assert (ended.directory / "model.onnx").exists(), ended.output
    session = onnxruntime.InferenceSession(ended.directory / "model.onnx")
    assert sorted(value.name for value in session.get_inputs()) == sorted(inputs)
    assert [value.name for value in session.get_outputs()] == outputs

    command.run(tmp_path, f"run={ended.directory}", "task=predict", f"predict.input={path}")
    with (ended.directory / "predictions.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert rows[0]["input"] in ("line 1", "line 2", "0.png", "0.wav")
    assert len(rows[0]) > 1 and column in (None, *rows[0])


@pytest.mark.parametrize(
    ("overrides", "epochs"),
    [
        ([], 10),
        (["model=hf"], 0),
        (["model=hf", "trainer=cpu"], 0),
        (["model=hf", "trainer.max_epochs=2"], 2),
        (["model=hf_text_classifier"], 10),
    ],
)
def test_only_model_hf_is_untrained_by_default(overrides, epochs):
    assert compose(overrides).trainer.max_epochs == epochs


@pytest.mark.parametrize("model", [case(tiny.tagger, optional=False), case(tiny.t5)])
def test_running_text_is_refused_for_a_model_that_is_not_causal(tmp_path, model):
    tiny.lines(tmp_path / "s.txt")
    model(tmp_path / "model")
    options = ["model=hf", "model.name=./model", "data=text", "data.path=s.txt", "data.length=8"]
    assert "does not predict. Use data=lines" in command.run(tmp_path, *options, code=2).output
