"""Adapt what a model takes and returns. Hooks leave its class and its module names as they are."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from runner.plugin_api import map_tensors

_BESIDE_LOGITS = ("loss", "logits", "pred_boxes", "pred_masks")
_INNER_WORKINGS = ("hidden_state", "attentions", "cache", "past_key_values")
# `generate` asks for the cache, and a user may ask for the others.
_ASKS_FOR_MORE = ("use_cache", "output_hidden_states", "output_attentions")


def return_answers_only(model: nn.Module) -> None:
    """Drop the hidden states and caches that nobody asked for, or an export would return them."""
    model.register_forward_hook(_drop_inner_workings, with_kwargs=True)


def take_any_float(model: nn.Module) -> None:
    """Let a model in 16 bits take the float32 pixels and sounds that the data gives."""
    model.register_forward_pre_hook(_cast_inputs, with_kwargs=True)


def _drop_inner_workings(model: nn.Module, args: Any, kwargs: dict[str, Any], outputs: Any) -> Any:
    if not isinstance(outputs, Mapping) or any(kwargs.get(name) for name in _ASKS_FOR_MORE):
        return outputs
    if "logits" in outputs:
        kept = [name for name in outputs if name in _BESIDE_LOGITS]
    else:
        kept = [name for name in outputs if not any(part in name for part in _INNER_WORKINGS)]
    if not kept:
        return outputs
    output_class: Any = type(outputs)
    return output_class(**{name: outputs[name] for name in kept})


def _cast_inputs(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return tensor.to(model.config.dtype)
        return tensor

    # `generate` passes caches and the encoder's outputs, which must stay the objects they are.
    cast_kwargs = {
        name: cast(value) if isinstance(value, Tensor) else value for name, value in kwargs.items()
    }
    return map_tensors(cast, args), cast_kwargs
