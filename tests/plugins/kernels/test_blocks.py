"""Models that would rather read `.weight` than call a layer."""

import copy

import pytest
import torch
from torch import nn

import runner
from tests.compression.zoo import everywhere
from tests.plugins.kernels.memory import held_bytes

INT4 = everywhere(quantize={"bits": 4, "group_size": 32})


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_encoder_layers_call_their_kernels(padded, calls):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    reference = runner.compress(nn.TransformerEncoder(layer, 2).eval(), INT4)
    x = torch.randn(2, 5, 32)
    mask = torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    y = runner.convert(copy.deepcopy(reference), "cpu")(x, src_key_padding_mask=mask)
    assert calls == {"linear": 4}
    torch.testing.assert_close(y, reference(x, src_key_padding_mask=mask), atol=1e-5, rtol=1e-5)


@torch.no_grad()
def test_gpt2_calls_a_kernel_for_every_weight_and_stores_the_tied_one_once(calls):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": 4000}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    named = {name: {"quantize": {"bits": 8}} for name in ("transformer.wte", "lm_head")}
    plain = transformers.GPT2LMHeadModel(config).eval()
    reference = runner.compress(plain, INT4 | {"module_name_configs": named})
    model, tokens = runner.convert(copy.deepcopy(reference), "cpu"), torch.randint(4000, (1, 6))
    torch.testing.assert_close(model(tokens).logits, reference(tokens).logits)
    assert calls == {"linear": 2 * 4 + 1, "lookup": 2}
    assert held_bytes(model) < 1.5 * 4000 * 64
    options = {"max_new_tokens": 4, "pad_token_id": 0, "attention_mask": torch.ones_like(tokens)}
    expected = reference.generate(tokens, **options)
    for mode in ("cpu", "inference_auto"):
        assert torch.equal(runner.convert(model, mode).generate(tokens, **options), expected)
