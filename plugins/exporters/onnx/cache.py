"""Give a language model's graph a cache of keys and values, as inputs that may be left out."""

from collections.abc import Sequence
from typing import Any, Self

import attrs
import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from runner.plugin_api import Inputs, Signature, input_names, replace_tensors, tensors

from ...models.hf.cache import call_with_cache
from .axes import BATCH
from .graph import Builder, sort_and_prune

PAST = "past_key_values."
PRESENT = "present."
DECODER = "decoder_"
# torch.export would take 0 or 1 for a constant.
_TRACED_TOKENS = 3


def cache_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{index // 2}.{('key', 'value')[index % 2]}" for index in range(count)]


@attrs.frozen(kw_only=True)
class CacheLayout:
    """Where a model's example has the decoder's tokens, and what its cache is like.

    Attributes:
        mask: the index of the tokens' mask, which covers the cached ones too.
        sizes: the heads of each cached tensor, and the size of one.
    """

    tokens: int
    mask: int | None
    sizes: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, model: Any, example: Inputs) -> Self:
        names = input_names(model, example)
        prefix = DECODER if model.config.is_encoder_decoder else ""
        with torch.no_grad():
            _, present = call_with_cache(model, example, [])
        places = {name: index for index, name in enumerate(names)}
        return cls(
            tokens=places.get(f"{prefix}input_ids", 0),
            mask=places.get(f"{prefix}attention_mask"),
            sizes=tuple((tensor.shape[1], tensor.shape[3]) for tensor in present),
        )

    def traced_inputs(self, inputs: list[Tensor]) -> list[Tensor]:
        """Add a short cache to the example's tensors, in the place of their last tokens."""
        inputs = list(inputs)
        kept = max(inputs[self.tokens].shape[1] - _TRACED_TOKENS, 2)
        tokens = inputs[self.tokens] = inputs[self.tokens][:, :kept].contiguous()
        if self.mask is not None:
            inputs[self.mask] = inputs[self.mask].new_ones(len(tokens), kept + _TRACED_TOKENS)
        past = [torch.zeros(len(tokens), heads, _TRACED_TOKENS, size) for heads, size in self.sizes]
        return [*inputs, *past]

    def traced_signature(self, signature: Signature) -> Signature:
        count = len(signature.batch)
        lengths = {(index, 1) for index in (self.tokens, self.mask) if index is not None}
        lengths |= {(count + index, 2) for index in range(len(self.sizes))}
        return attrs.evolve(
            signature,
            batch=signature.batch + (0,) * len(self.sizes),
            required=signature.required | lengths,
            optional=signature.optional - lengths,
        )

    def call(self, model: Any, example: Inputs, inputs: list[Tensor]) -> list[Tensor]:
        count = len(inputs) - len(self.sizes)
        own = replace_tensors(example, inputs[:count])
        logits, present = call_with_cache(model, own, inputs[count:])
        return [logits, *present]

    def make_optional(self, model: ir.Model, example: Inputs) -> None:
        """Name the cache's inputs, and give each an empty default that suits any batch size."""
        graph = model.graph
        count = len(tensors(example))
        pasts = list(graph.inputs[count : count + len(self.sizes)])
        build = _CacheBuilder(graph)
        batch = build.op("Shape", graph.inputs[0], start=0, end=1)
        _read_batch_size_from(batch, graph.inputs[1 : count + len(pasts)])

        names = cache_names(PAST, len(pasts))
        for past, name, (heads, size) in zip(pasts, names, self.sizes, strict=True):
            uses = [use for use in past.uses() if use.node.op_type != "Shape"]
            others = build.op("Shape", past, start=1)
            shape = build.op("Concat", batch, others, axis=0)
            sized = build.op("Reshape", past, shape, allowzero=1)
            for node, index in uses:
                node.replace_input_with(index, sized)
            past.name = name
            past.shape = ir.Shape([BATCH, heads, "past", size])
            past.const_value = ir.Tensor(np.zeros((1, heads, 0, size), np.float32), name=name)
            graph.register_initializer(past)
        sort_and_prune(model)


class _CacheBuilder(Builder):
    """Its names can't meet those of the rewrite that follows."""

    def new_name(self) -> str:
        return f"cache{super().new_name()}"


def _read_batch_size_from(batch: ir.Value, inputs: Sequence[ir.Value]) -> None:
    """Take it from the first input alone: a default has another, and an encoder no other input."""
    for value in inputs:
        for node, _ in list(value.uses()):
            span = (node.attributes.get_int("start", 0), node.attributes.get_int("end"))
            if node.op_type == "Shape" and span == (0, 1):
                node.outputs[0].replace_all_uses_with(batch)
