"""The `hf` exporter's folder, loaded by plain `from_pretrained`."""

import pytest
import torch

import runner
from runner.errors import UserError
from runner.exporting.check import WrongOutputsError
from runner_plugins.exporters.hf import packing
from runner_plugins.exporters.hf.exporter import MODEL_TYPES
from tests.compression.zoo import everywhere
from tests.plugins.models import language_models as tiny

pytest.importorskip("compressed_tensors")


@pytest.mark.parametrize(
    ("settings", "tied", "smaller"),
    [
        ({"bits": 4, "group_size": 32, "grid": "iq4_nl"}, True, 1.6),
        ({"bits": 5, "group_size": 32, "grid": "signed"}, False, 2.2),
        ({"bits": 4, "group_size": 32, "symmetric": False}, True, 2.1),
        ({"bits": 3, "symmetric": False}, False, 2.8),
        ({"bits": 8, "per_channel": False}, False, 1.7),
        (None, True, 0.98),
    ],
)
def test_from_pretrained_gives_the_very_logits(settings, tied, smaller, tmp_path):
    model = tiny.load(tiny.save(tmp_path / "llama", tie_word_embeddings=tied))
    if settings:
        runner.compress(model, everywhere(quantize=settings))
    folder = runner.export(model, tiny.tokens(), tmp_path / "hf", exporter="hf")
    loaded = tiny.hf.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        assert torch.equal(loaded(tiny.tokens()).logits, model(tiny.tokens()).logits)
    assert tiny.hf.AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHAT
    before = sum(file.stat().st_size for file in (tmp_path / "llama").glob("*.safetensors"))
    assert before / (folder / "model.safetensors").stat().st_size > smaller


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_each_listed_architecture_loads(kind, tmp_path):
    sizes = tiny.SIZES | {"num_hidden_layers": 1, "head_dim": 16, "pad_token_id": 0}
    config = tiny.hf.AutoConfig.for_model(kind, **sizes)
    loader = tiny.hf.AutoModelForCausalLM
    if "bert" in kind:
        loader = tiny.hf.AutoModelForSequenceClassification
    model = runner.compress(loader.from_config(config).eval(), everywhere(quantize={"bits": 4}))
    folder = runner.export(model, tiny.tokens(), tmp_path / "hf", exporter="hf")
    with torch.no_grad():
        actual = loader.from_pretrained(folder)(tiny.tokens()).logits
        torch.testing.assert_close(actual, model(tiny.tokens()).logits)


def test_another_architecture_is_refused(tmp_path):
    model = tiny.load(tiny.save(tmp_path / "gpt2", "gpt2"))
    runner.compress(model, everywhere(quantize={"bits": 8}))
    with pytest.raises(UserError, match='not for "gpt2"'):
        runner.export(model, tiny.tokens(), tmp_path / "hf", exporter="hf")
    assert not (tmp_path / "hf").exists()


def test_wrongly_packed_codes_fail_the_check(tmp_path, monkeypatch):
    pack = packing._as_words
    monkeypatch.setattr(packing, "_as_words", lambda codes, bits: pack(codes.flip(1), bits))
    model = runner.compress(tiny.load(tiny.save(tmp_path / "m")), everywhere(quantize={"bits": 4}))
    with pytest.raises(WrongOutputsError, match="q_proj"):
        runner.export(model, tiny.tokens(), tmp_path / "hf", exporter="hf")
