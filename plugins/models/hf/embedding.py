"""Make an encoder return one vector for each sample."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Shapes: B is the batch, L the tokens and D the width. A mask is 1 at tokens and 0 at padding.


def _sum(states_BLD: Tensor, weights_BL: Tensor) -> Tensor:
    return (states_BLD * weights_BL.unsqueeze(2)).sum(1)


def _count(weights_BL: Tensor) -> Tensor:
    return weights_BL.sum(1, keepdim=True).clamp(min=1)


def _mean(states_BLD: Tensor, mask_BL: Tensor) -> Tensor:
    return _sum(states_BLD, mask_BL) / _count(mask_BL)


def _mean_over_root(states_BLD: Tensor, mask_BL: Tensor) -> Tensor:
    return _sum(states_BLD, mask_BL) / _count(mask_BL).sqrt()


def _weighted_mean(states_BLD: Tensor, mask_BL: Tensor) -> Tensor:
    return _mean(states_BLD, mask_BL * mask_BL.cumsum(1))


def _max(states_BLD: Tensor, mask_BL: Tensor) -> Tensor:
    lowest = torch.finfo(states_BLD.dtype).min
    return states_BLD.masked_fill(mask_BL.unsqueeze(2) == 0, lowest).amax(1)


def _first(states_BLD: Tensor, mask_BL: Tensor) -> Tensor:
    return _sum(states_BLD, mask_BL * (mask_BL.cumsum(1) == 1))


def _last(states_BLD: Tensor, mask_BL: Tensor) -> Tensor:
    return _sum(states_BLD, mask_BL * (mask_BL.cumsum(1) == _count(mask_BL)))


# By the names that sentence-transformers gives them.
POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": _first,
    "max": _max,
    "mean": _mean,
    "mean_sqrt_len_tokens": _mean_over_root,
    "weightedmean": _weighted_mean,
    "lasttoken": _last,
}


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors, dim=1)


class EmbeddingHead(nn.Module):
    """Pools [batch, tokens, width] in each named way, joins the results, and runs `steps`."""

    def __init__(self, poolings: tuple[str, ...]) -> None:
        super().__init__()
        self.poolings = poolings
        self.steps = nn.Sequential()

    def forward(self, states: Tensor, mask: Tensor | None) -> Tensor:
        if mask is None:
            mask = torch.ones_like(states[:, :, 0])
        # In float32, because 16 bits can't count the tokens of a long text.
        pooled = [POOLINGS[name](states.float(), mask.float()) for name in self.poolings]
        vectors: Tensor = self.steps(torch.cat(pooled, dim=1).to(states.dtype))
        return vectors


def pool_tokens(model: nn.Module, head: EmbeddingHead) -> None:
    """Add `head` to a text encoder, which then returns `{"embeddings": [batch, width]}`."""
    model.add_module("embedding_head", head)
    model.register_forward_hook(_apply_head, with_kwargs=True)


def use_own_pooling(model: nn.Module) -> None:
    """Make a backbone return its pooled output or, if it has none, the mean of its last states."""
    model.register_forward_hook(_pick_pooled)


def _is_pooled(outputs: Any) -> bool:
    """An exported file that stands in for `forward` has done the pooling itself."""
    return isinstance(outputs, Mapping) and list(outputs) == ["embeddings"]


def _apply_head(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any
) -> dict[str, Tensor]:
    if _is_pooled(outputs):
        return dict(outputs)
    arguments = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    return {"embeddings": model.embedding_head(outputs[0], arguments.get("attention_mask"))}


def _pick_pooled(model: nn.Module, args: Any, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if _is_pooled(outputs):
        return dict(outputs)
    for name in ("image_embeds", "text_embeds", "audio_embeds", "pooler_output"):
        if name in outputs:
            return {"embeddings": outputs[name].flatten(1)}
    states = outputs["last_hidden_state"]
    if states.ndim == 4:  # a feature map, with its channels first
        return {"embeddings": states.mean((2, 3))}
    return {"embeddings": states.mean(1)}
