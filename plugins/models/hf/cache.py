"""Call a Hugging Face model with a cache of keys and values, to generate or to be traced."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.plugin_api import Inputs, in_type_of, map_tensors, require

from .attention import attention_without_copies
from .generation import named_inputs

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def as_batch(tokens: Sequence[int]) -> Tensor:
    return torch.tensor([list(tokens)], dtype=torch.int64)


def cache_argument(model: Any) -> str | None:
    """Name the argument that takes keys and values. transformers 5 has had two names for it."""
    layers = require("transformers", "hf").DynamicCache(config=model.config).layers
    if any(type(layer).__name__ not in _PLAIN_LAYERS for layer in layers):
        return None  # such as a state-space model
    arguments = inspect.signature(type(model).forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in arguments), None)


def _empty_cache(model: Any) -> Any:
    """Make a cache that keeps every position, also where attention has a sliding window."""
    transformers = require("transformers", "hf")
    own = transformers.DynamicCache()
    if model.config.is_encoder_decoder:
        return transformers.EncoderDecoderCache(own, transformers.DynamicCache())
    return own


def _of_decoder(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


class TorchDecoder:
    """A `Decode`. An encoder runs once, when this is made."""

    def __init__(self, model: Any, context: Any) -> None:
        self._model = model
        self._device = next(model.parameters()).device
        self._cache = _empty_cache(model)
        self._tokens_key = "input_ids"
        self._arguments: dict[str, Any] = {
            "use_cache": True,
            str(cache_argument(model)): self._cache,
        }
        if "logits_to_keep" in inspect.signature(type(model).forward).parameters:
            self._arguments["logits_to_keep"] = 1
        if context is not None:
            context = in_type_of(model, map_tensors(lambda x: x.to(self._device), context))
            self._tokens_key = "decoder_input_ids"
            self._arguments["encoder_outputs"] = model.get_encoder()(**context)

    def __call__(self, tokens: Sequence[int], position: int) -> Tensor:
        for layer in _of_decoder(self._cache).layers:
            layer.keys = layer.keys[:, :, :position]
            layer.values = layer.values[:, :, :position]
        ids = {self._tokens_key: as_batch(tokens).to(self._device)}
        outputs = self._model(**ids, **self._arguments)
        logits: Tensor = outputs["logits"][0, -1]
        return logits


def call_with_cache(model: Any, inputs: Inputs, past: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the logits, and the decoder's cache with the new tokens in it.

    A cache is each layer's keys and then its values, [batch, heads, tokens, size]. It may be empty.
    """
    cache = _empty_cache(model)
    own = _of_decoder(cache)
    for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
        own.update(keys, values, layer)
        # `update` has joined them to an empty tensor, which a trace would keep as a copy.
        own.layers[layer].keys = keys
        own.layers[layer].values = values
    named = named_inputs(model.main_input_name, inputs)
    with attention_without_copies():
        logits = model(**named, **{str(cache_argument(model)): cache}, use_cache=True)["logits"]
    return logits, [tensor for layer in own.layers for tensor in (layer.keys, layer.values)]
