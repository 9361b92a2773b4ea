"""GGUF files, read back by the `gguf` package and run by llama.cpp."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import runner
from runner.compression.attached.weights import compressed_weights
from runner.errors import UserError
from runner_plugins.exporters.gguf import GgufExporter, blocks
from runner_plugins.exporters.gguf.runtime import LlamaSession, find_library
from tests.compression.zoo import everywhere
from tests.plugins.models import language_models as tiny

gguf = pytest.importorskip("gguf")
needs_llama = pytest.mark.skipif(not find_library(), reason="llama.cpp is not installed")
Q8 = everywhere(quantize={"bits": 8, "group_size": 32, "grid": "signed"})
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "llama3": ("llama", {"rope_parameters": tiny.LLAMA_3}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 48}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gpt2": ("gpt2", {}),
}


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    kind, options = MODELS[request.param]
    return tiny.save(tmp_path_factory.mktemp(kind), kind, **options)


def packed(methods, seed=0, columns=128):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(columns, 10))
    (weight,) = compressed_weights(runner.compress(model, {"global_config": methods}))
    return weight.packed


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"bits": 4, "group_size": 32, "grid": "iq4_nl"}, "IQ4_NL"),
        ({"bits": 4, "group_size": 32, "grid": "signed"}, "Q4_0"),
        ({"bits": 5, "group_size": 64, "grid": "signed"}, "Q5_0"),
        ({"bits": 8, "group_size": 32, "grid": "signed"}, "Q8_0"),
        ({"bits": 8}, "Q8_0"),
        ({"bits": 6, "per_channel": False}, "Q8_0"),
        ({"bits": 3, "group_size": 32, "symmetric": False}, "Q4_0"),
        ({"bits": 4, "group_size": 32, "symmetric": False}, "Q5_0"),
    ],
)
def test_blocks_decode_to_the_very_weight(settings, name, seed):
    pruning = {"sparsity": 0.3} if seed == 2 and name != "IQ4_NL" else None
    weight = packed({"quantize": settings, "prune": pruning}, seed)
    stored = blocks.store(weight)
    decoded = gguf.quants.dequantize(stored.data, gguf.GGMLQuantizationType[name])
    assert stored.type == name and stored.data.nbytes == blocks.stored_bytes(weight, 1280)
    assert np.array_equal(decoded, weight.matrix().numpy())


@pytest.mark.parametrize(
    ("methods", "columns", "reason"),
    [
        ({"quantize": {"bits": 8}}, 48, "48 weights"),
        ({"quantize": {"bits": 4, "group_size": 16}}, 64, "16 weights"),
        ({"quantize": {"bits": 8, "symmetric": False}}, 64, "not symmetric"),
        ({"palettize": {"bits": 4}}, 64, "palette"),
    ],
)
def test_a_weight_that_no_type_holds_says_why(methods, columns, reason):
    assert reason in blocks.unsupported_reason(packed(methods, columns=columns), columns)


def test_the_file_has_the_weights_the_tokens_and_the_chat_template(tmp_path):
    model = runner.compress(tiny.load(tiny.save(tmp_path / "llama")), Q8)
    reader = gguf.GGUFReader(runner.export(model, tiny.tokens(), tmp_path / "m.gguf"))
    (down,) = (tensor for tensor in reader.tensors if tensor.name == "blk.2.ffn_down.weight")
    decoded = gguf.quants.dequantize(down.data, down.tensor_type)
    assert np.array_equal(decoded, model.model.layers[2].mlp.down_proj.weight.detach().numpy())
    assert reader.fields["tokenizer.chat_template"].contents() == tiny.CHAT
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == tiny.SIZE


@needs_llama
@pytest.mark.parametrize("recipe", [None, Q8], ids=["float", "q8"])
def test_llama_cpp_gives_the_models_logits_in_one_call_and_from_its_cache(folder, recipe, tmp_path):
    model, ids = tiny.load(folder), tiny.tokens(2, 40)
    if recipe:
        runner.compress(model, recipe)
    path = runner.export(model, ids, tmp_path / "m.gguf")
    session = GgufExporter().open(path, 1)
    with torch.no_grad():
        expected = model(ids).logits
    session.decode([7] * 50, 0)
    session.decode(ids[0, :-1].tolist(), 0)
    cached = session.decode(ids[0, -1:].tolist(), 39)
    for actual, wanted in ((cached, expected[0, -1]), (session(ids)[0], expected)):
        assert (actual - wanted).norm() / wanted.norm() < 0.04


@needs_llama
def test_llama_cpp_gives_the_tokenizers_tokens(folder, tmp_path):
    path = runner.export(tiny.load(folder), tiny.tokens(), tmp_path / "m.gguf")
    text = tiny.text(60, seed=1) + " Zürich's 2024\n\n日本 end"
    command = [shutil.which("llama-tokenize"), "-m", path, "--stdin", "--ids", "--log-disable"]
    printed = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    assert json.loads(printed) == tiny.hf.AutoTokenizer.from_pretrained(folder).encode(text)


@needs_llama
def test_a_file_that_llama_cpp_refuses_gives_its_reason(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"not a model")
    with pytest.raises(UserError, match=r"llama\.cpp ended .* failed to load"):
        LlamaSession(find_library(), tmp_path / "m.gguf", 1)


def test_without_llama_cpp_the_file_is_written_and_said_not_to_be_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    exporter, model = GgufExporter(), tiny.load(tiny.save(tmp_path / "llama"))
    report = exporter.export(model, tiny.tokens(), [], tmp_path / "m.gguf")
    assert exporter.backend is None and "neither run" in report.notes[-1]


def test_a_tokenizer_that_changes_the_text_is_refused(tmp_path):
    folder = tiny.save(tmp_path / "llama")
    backend = tiny.hf.AutoTokenizer.from_pretrained(folder).backend_tokenizer
    backend.normalizer = tiny.tokenizers.normalizers.Lowercase()
    tiny.hf.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    assert "by Lowercase" in GgufExporter().unsupported_reason(tiny.load(folder), {})


@needs_llama
def test_a_sliding_window_limits_the_context_and_the_check(tmp_path):
    model = tiny.load(tiny.save(tmp_path / "m", "mistral", sliding_window=8))
    report = GgufExporter().export(model, tiny.tokens(), [], tmp_path / "m.gguf")
    assert "the context is 8 tokens" in report.notes[0] and report.error < 0.04


def test_a_slimmed_model_is_refused(tmp_path):
    model = tiny.load(tiny.save(tmp_path / "llama", use_cache=False))
    runner.compress(model, everywhere(slim={"keep": 0.5}), [tiny.tokens()])
    with pytest.raises(UserError, match="config does not describe"):
        runner.export(model, tiny.tokens(), tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()
