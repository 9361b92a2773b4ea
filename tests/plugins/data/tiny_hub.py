"""Tiny Hugging Face models in folders, so that tests need no download."""

import pytest

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "very", "a"]


def _transformers():
    return pytest.importorskip("transformers")


def _save_tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    _transformers().BertTokenizer(vocab=vocabulary).save_pretrained(folder)


def language_model(folder):
    hf = _transformers()
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 16}
    config = hf.GPT2Config(vocab_size=12, bos_token_id=2, eos_token_id=3, **sizes)
    hf.GPT2LMHeadModel(config).save_pretrained(folder)
    _save_tokenizer(folder)
    return str(folder)


def text_classifier(folder, labels=("POSITIVE", "NEGATIVE")):
    hf = _transformers()
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1, "max_position_embeddings": 16}
    config = hf.DistilBertConfig(vocab_size=len(WORDS), id2label=dict(enumerate(labels)), **sizes)
    hf.DistilBertForSequenceClassification(config).save_pretrained(folder)
    _save_tokenizer(folder)
    return str(folder)


def image_classifier(folder, labels=("tabby, tabby cat", "crane", "sea lion", "crane")):
    hf = _transformers()
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    config = hf.ResNetConfig(id2label=dict(enumerate(labels)), **sizes)
    hf.ResNetForImageClassification(config).save_pretrained(folder)
    hf.ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained(folder)
    return str(folder)
