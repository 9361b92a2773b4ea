"""Tiny causal models of each architecture that GGUF takes, with real kinds of tokenizer."""

import json
import random

import pytest
import torch

hf = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = [
    "the",
    "a",
    "city",
    "river",
    "is",
    "was",
    "of",
    "in",
    "near",
    "old",
    "new",
    "Paris",
    "Rome,",
    "big",
    "small",
    "12",
    "345",
    "café.",
    "it's",
]
SIZE = 352
CHAT = "{% for m in messages %}<s>{{ m['content'] }}</s>{% endfor %}"
SIZES = {
    **{"vocab_size": SIZE, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64},
    **{"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1},
}
LLAMA_3 = {
    **{"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0},
    **{"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16},
}


def text(words=3000, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def _trained(splitter, size, **options):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator([text()], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def byte_level(cls):
    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = ["<unk>", "<s>", "</s>"]
    parts = _trained(splitter, 300, special_tokens=special, initial_alphabet=splitter.alphabet())
    roles = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    return cls(**parts, **roles, pad_token="<unk>", chat_template=CHAT)


def sentencepiece():
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    parts = _trained(tokenizers.pre_tokenizers.Metaspace(), 330, special_tokens=special)
    return hf.LlamaTokenizer(**parts, add_bos_token=True)


def _parts(kind, options):
    if kind == "gpt2":
        sizes = {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 64, "vocab_size": SIZE}
        config = hf.GPT2Config(bos_token_id=1, eos_token_id=2, initializer_range=0.1, **sizes)
        return config, byte_level(hf.GPT2Tokenizer)
    config = hf.AutoConfig.for_model(kind, **(SIZES | options))
    if kind == "mistral":
        return config, sentencepiece()
    return config, byte_level(hf.Qwen2Tokenizer if "qwen" in kind else hf.GPT2Tokenizer)


def save(folder, kind="llama", **options):
    """Write the model in bfloat16 and in several shards, and return its folder."""
    config, tokenizer = _parts(kind, options)
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms and biases start alike, which would hide a wrong order.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(folder, max_shard_size="100KB")
    tokenizer.save_pretrained(folder)
    return str(folder)


def load(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def tokens(rows=4, length=24, seed=0):
    return torch.randint(3, 300, (rows, length), generator=torch.Generator().manual_seed(seed))


def greedy(model, ids, count):
    """The new tokens, by transformers' own loop."""
    mask = torch.ones_like(ids)
    generated = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return generated[0, ids.shape[1] :]
