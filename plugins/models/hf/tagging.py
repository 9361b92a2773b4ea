"""The answers of models that label each position: words with their tags, or a transcript."""

import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from runner.plugin_api import Inputs, call, tensors


def tagged_words(tokenizer: Callable[[], Any], model: Any, inputs: Inputs) -> dict[str, Any]:
    """Give each text's words and their tags, both separated by spaces.

    A word has the tag of its first token, which is the one that such models are trained on.
    """
    token_ids = inputs["input_ids"] if isinstance(inputs, Mapping) else tensors(inputs)[0]
    top_classes = call(model, inputs)["logits"].argmax(-1)
    if isinstance(inputs, Mapping) and "attention_mask" in inputs:
        lengths = inputs["attention_mask"].sum(1).tolist()
    else:
        lengths = [token_ids.shape[1]] * len(token_ids)

    columns: dict[str, list[str]] = {"words": [], "tags": []}
    for ids, classes, length in zip(token_ids.tolist(), top_classes.tolist(), lengths, strict=True):
        words = _words(tokenizer(), ids[:length])
        columns["words"].append(" ".join(words.values()))
        columns["tags"].append(" ".join(model.config.id2label[classes[start]] for start in words))
    return columns


def transcripts(tokenizer: Callable[[], Any], model: Any, inputs: Inputs) -> dict[str, Any]:
    """Give the text of a CTC model. Its tokenizer merges repeats and drops blanks."""
    top_classes = call(model, inputs)["logits"].argmax(-1)
    return {"text": tokenizer().batch_decode(top_classes)}


def _words(tokenizer: Any, ids: list[int]) -> dict[int, str]:
    """Join tokens to words, by the position of each word's first token."""
    markers = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    words: dict[int, str] = {}
    start = None
    for position, token in enumerate(ids):
        if token in markers:
            start = None
            continue
        if start is not None:
            longer = tokenizer.decode(ids[start : position + 1]).lstrip()
            if _is_one_word(longer):
                words[start] = longer
                continue
        start = position
        words[start] = tokenizer.decode([token]).strip()
    return {position: word for position, word in words.items() if word}


def _is_one_word(text: str) -> bool:
    """A mark of punctuation is a word of its own."""
    if len(text) == 1:
        return not text.isspace()
    return not any(char.isspace() or unicodedata.category(char)[0] == "P" for char in text)
