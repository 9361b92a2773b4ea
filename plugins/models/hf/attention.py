"""Attention for a traced decoder, which reads its cache of keys and values without copying it.

The usual one repeats the cache for each query head of a group, and torch's ONNX exporter adds a
transposed copy of the keys. For a single token, those copies take as long as all the weights do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from runner.plugin_api import require


@contextmanager
def attention_without_copies() -> Iterator[None]:
    """Stand in for the `sdpa` attention of transformers, wherever a plain mask is all it needs."""
    functions = require("transformers.modeling_utils", "hf").ALL_ATTENTION_FUNCTIONS
    usual = functions["sdpa"]

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Any:
        mask = attention_mask
        is_plain = isinstance(mask, Tensor) and mask.dtype == torch.bool and mask.shape[1] == 1
        if is_plain and all(options.get(name) is None for name in ("position_bias", "softcap")):
            scale = options.get("scaling") or query.shape[-1] ** -0.5
            return _grouped_attention(query * scale, key, value, mask), None
        return usual(module, query, key, value, mask, **options)

    functions["sdpa"] = attend
    try:
        yield
    finally:
        del functions["sdpa"]


def _grouped_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Take the query heads that share a key head for more rows of one head."""
    batch, heads, tokens, size = query.shape
    groups = key.shape[1]
    mask = mask.expand(-1, 1, tokens, -1).repeat(1, 1, heads // groups, 1)

    scores = query.reshape(batch, groups, -1, size) @ key.transpose(2, 3)
    scores = scores + torch.where(mask, 0.0, torch.finfo(scores.dtype).min)
    # As in torch, a padding token that may see nothing gets zeros.
    output = (scores.softmax(-1) @ value) * mask.any(-1, keepdim=True)
    return output.reshape(batch, heads, tokens, -1).transpose(1, 2).contiguous()
