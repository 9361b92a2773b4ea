"""ONNX files with a cache of keys and values, and with their weights beside them."""

import onnx
import pytest
import torch
from torch import nn

import runner
from runner.workload.model_task import model_task
from runner_plugins.exporters.onnx import OnnxExporter, files
from runner_plugins.models.hf.generation import named_inputs
from runner_plugins.models.hf.model import load
from tests.compression.zoo import everywhere, normal
from tests.plugins.models import language_models, tiny_models


def with_mask(ids):
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def opened(model, example, path):
    exporter = OnnxExporter()
    session = exporter.open(runner.export(model.eval(), example, path), 1)
    return session, exporter.decoder(session)


def assert_steps_match(open_decoder, context, tokens, expected):
    decode = open_decoder(context)
    decode([5] * 7, 0)
    steps = [decode(tokens[:2], 0)]
    steps += [decode([token], 2 + index) for index, token in enumerate(tokens[2:])]
    torch.testing.assert_close(torch.stack(steps), expected[1:], atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(decode(tokens[3:], 3), expected[-1], atol=2e-3, rtol=2e-3)


def padded_left(ids):
    mask = torch.ones_like(ids)
    mask[1:, :2] = 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize(("kind", "form"), [("llama", lambda ids: ids), ("gpt2", padded_left)])
@torch.no_grad()
def test_a_causal_file_answers_with_its_cache_and_without(kind, form, path):
    model = load(language_models.save(path.parent / kind, kind, num_hidden_layers=2))
    ids = language_models.tokens(3, 9)
    session, open_decoder = opened(model, form(ids[:2, :6]), path)
    expected = model(**named_inputs("input_ids", form(ids)))["logits"]
    torch.testing.assert_close(session(form(ids))[0], expected, atol=2e-3, rtol=2e-3)
    assert_steps_match(open_decoder, None, ids[0].tolist(), expected[0])
    graph = onnx.load(path).graph
    assert "past_key_values.1.value" in [value.name for value in graph.input]
    readers = [node.op_type for node in graph.node if "present.1.value" in node.input]
    assert "MatMul" in readers, "the cache is copied before it is read"
    assert [file.name for file in path.parent.glob("*.onnx*")] == [path.name]


@pytest.mark.parametrize(
    ("save", "inputs"),
    [
        (tiny_models.t5, with_mask(torch.tensor([[5, 6, 7, 8, 3], [9, 8, 6, 5, 3]]))),
        (tiny_models.whisper, {"input_features": normal(2, 8, 100)}),
    ],
)
@torch.no_grad()
def test_an_encoder_has_a_graph_of_its_own_and_no_weight_is_stored_twice(save, inputs, path):
    model = load(save(path.parent / "source"))
    tokens = torch.tensor([[2, 5, 6, 7, 8, 9]] * 2)
    decoder = {"decoder_input_ids": tokens, "decoder_attention_mask": torch.ones_like(tokens)}
    _, open_decoder = opened(model, inputs | decoder, path)
    generation = model_task(model).generation
    prompt = generation.prompts(inputs)[1]
    expected = model(**inputs, **decoder)["logits"][1]
    assert_steps_match(open_decoder, prompt.context, tokens[1].tolist(), expected)

    encoder_path, decoder_path = files.part_paths(path)
    encoder_weights, decoder_weights = (
        " ".join(tensor.name for tensor in onnx.load(part).graph.initializer)
        for part in (encoder_path, decoder_path)
    )
    assert ".encoder.layers" not in decoder_weights and ".encoder.block" not in decoder_weights
    assert "EncDecAttention.k" in encoder_weights or "encoder_attn.k_proj" in encoder_weights
    assert [file.name for file in path.parent.glob("*.data")] == [f"{path.name}.data"]

    in_torch = generation.write(lambda context: generation.in_torch(model, context), prompt, 6)
    assert generation.write(open_decoder, prompt, 6) == in_torch
    by_transformers = model.generate(**prompt.context, max_new_tokens=6, use_cache=True)[0]
    assert in_torch.text == generation.tokenizer().decode(by_transformers, skip_special_tokens=True)


def test_weights_past_the_limit_of_one_file_lie_beside_it(path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_BYTES_INSIDE", 1000)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.Flatten())
    images = normal(32, 1, 8, 8)
    runner.compress(model, everywhere(quantize={"bits": 8, "activation_bits": 8}), [images])
    session, _ = opened(model, images, path)
    assert path.stat().st_size < 5000 < path.with_name(f"{path.name}.data").stat().st_size
    torch.testing.assert_close(session(images)[0], model(images), atol=0.05, rtol=0)
