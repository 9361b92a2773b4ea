"""Load Hugging Face models without a wrapper, so that rules use their own module names."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from runner.plugin_api import UserError

from .arguments import positive_int, positive_ints
from .hub import from_pretrained

log = logging.getLogger(__name__)

_MAX_LISTED_KEYS = 6


def causal_lm(name: str, input_shape: Sequence[int] | None = None) -> nn.Module:
    """Load a language model from a hub name or a folder."""
    _check_sample_axes(input_shape, 1, "hf_causal_lm", "data=text")
    return _load("AutoModelForCausalLM", name)


def image_classifier(
    name: str, input_shape: Sequence[int] | None = None, num_outputs: int | None = None
) -> nn.Module:
    """Load an image classifier. It gets a new head if `num_outputs` differs from its own."""
    _check_sample_axes(input_shape, 3, "hf_image_classifier", "data=image_folder")
    model = _load_classifier("AutoModelForImageClassification", name, num_outputs)
    channels = getattr(model.config, "num_channels", None)
    if input_shape and channels and input_shape[0] != channels:
        raise UserError(
            f"model.name={name} takes images of {channels} channels, but a sample of this data has "
            f"shape {list(input_shape)}. Use data=image_folder, which prepares them for the model."
        )
    return model


def text_classifier(
    name: str, input_shape: Sequence[int] | None = None, num_outputs: int | None = None
) -> nn.Module:
    """Load a text classifier. It gets a new head if `num_outputs` differs from its own."""
    _check_sample_axes(input_shape, 1, "hf_text_classifier", "data=csv with data.text=COLUMN")
    return _load_classifier("AutoModelForSequenceClassification", name, num_outputs)


def _check_sample_axes(input_shape: Sequence[int] | None, axes: int, model: str, data: str) -> None:
    if input_shape is not None and len(positive_ints(input_shape, "input_shape")) != axes:
        raise UserError(
            f"model={model} can't take samples of shape {list(input_shape)}. Use {data}."
        )


def _load_classifier(auto_class: str, name: str, num_outputs: int | None) -> nn.Module:
    if num_outputs is None:
        return _load(auto_class, name)
    config = from_pretrained("AutoConfig", name, "model.name")
    if config.num_labels == positive_int(num_outputs, "num_outputs"):
        return _load(auto_class, name)
    config.num_labels = num_outputs
    return _load(auto_class, name, config=config, ignore_mismatched_sizes=True)


def _load(auto_class: str, name: str, **options: Any) -> nn.Module:
    """Load a float32 model in training mode, without a key-value cache."""
    loaded, loading_info = from_pretrained(
        auto_class, name, "model.name", dtype=torch.float32, output_loading_info=True, **options
    )
    _warn_of_random_weights(name, loading_info)
    loaded.config.get_text_config().use_cache = False
    # A new module is in training mode, but transformers hands this one over with dropout off.
    model: nn.Module = loaded.train()
    return model


def _warn_of_random_weights(name: str, loading_info: dict[str, Any]) -> None:
    mismatched = [key for key, *_ in loading_info["mismatched_keys"]]
    keys = sorted({*loading_info["missing_keys"], *mismatched})
    if not keys:
        return
    listed = ", ".join(keys[:_MAX_LISTED_KEYS])
    if len(keys) > _MAX_LISTED_KEYS:
        listed += f" and {len(keys) - _MAX_LISTED_KEYS} more"
    log.warning(
        "model.name=%s has no weights that fit %s. They start at random, so the model needs "
        "training or weights=.",
        name,
        listed,
    )
