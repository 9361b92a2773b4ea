"""The `hf` exporter's folder, loaded by plain `from_pretrained`."""

import pytest
import torch

import runner
from runner.errors import UserError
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


def test_gpt2s_layers_are_refused(tmp_path):
    model = tiny.load(tiny.save(tmp_path / "gpt2", "gpt2"))
    runner.compress(model, everywhere(quantize={"bits": 8}))
    with pytest.raises(UserError, match=r"c_attn.*no Linear"):
        runner.export(model, tiny.tokens(), tmp_path / "hf", exporter="hf")
    assert not (tmp_path / "hf").exists()
