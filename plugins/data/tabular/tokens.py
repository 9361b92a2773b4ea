"""Turn a column of texts into a Hugging Face model's inputs."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from runner.plugin_api import UserError

from ...models.hub import from_pretrained, load_tokenizer

log = logging.getLogger(__name__)
_LONGEST_DEFAULT = 512
_TEXTS_AT_ONCE = 1024


def is_missing_text(cell: str) -> bool:
    """Only an empty cell has no text: "null" may be all that a review says."""
    return not cell


def tokenize(texts: list[str], pretrained: str, length: int | None) -> dict[str, Tensor]:
    """Return token ids and an attention mask, [texts, length]. By default the longest just fits."""
    tokenizer = load_tokenizer(pretrained)
    config = from_pretrained("AutoConfig", pretrained, "data.pretrained").get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 2**20
    most = min(tokenizer.model_max_length, positions)
    fewest = tokenizer.num_special_tokens_to_add() + 1
    if length and not fewest <= length <= most:
        raise UserError(f"data.length={length}: {pretrained} takes from {fewest} to {most} tokens.")
    _ensure_padding_token(tokenizer, config, pretrained)

    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    chunks = [texts[start : start + _TEXTS_AT_ONCE] for start in starts]
    counts = [len(ids) for chunk in chunks for ids in tokenizer(chunk, verbose=False)["input_ids"]]
    if not length:
        rounded_up = 8 * math.ceil(max(counts) / 8)
        length = min(rounded_up, most, _LONGEST_DEFAULT)
    cut = sum(count > length for count in counts)
    if cut:
        log.warning("%d of %d texts are cut to data.length=%d tokens.", cut, len(texts), length)

    parts = [
        tokenizer(
            chunk,
            max_length=length,
            padding="max_length",
            truncation=True,
            return_attention_mask=True,
            return_tensors="pt",
        )
        for chunk in chunks
    ]
    return {
        key: torch.cat([part[key] for part in parts]) for key in ("input_ids", "attention_mask")
    }


def _ensure_padding_token(tokenizer: Any, config: Any, pretrained: str) -> None:
    if tokenizer.pad_token is not None:
        return
    if getattr(config, "pad_token_id", None) is None:
        raise UserError(
            f"data.pretrained={pretrained}: has no padding token, so texts can't share a "
            "batch. Save the model to a folder with pad_token_id set in its config."
        )
    tokenizer.pad_token_id = config.pad_token_id
