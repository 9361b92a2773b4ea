"""Load Hugging Face models without a wrapper, so that rules use their own module names."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from runner.plugin_api import UserError, WeightsOrigin, set_weights_origin

from .arguments import positive_int, positive_ints
from .hub import at_revision, from_pretrained

log = logging.getLogger(__name__)

_MAX_LISTED_KEYS = 6


def causal_lm(
    name: str, input_shape: Sequence[int] | None = None, revision: str | None = None
) -> nn.Module:
    """Load a language model from a hub name or a folder."""
    _check_sample_axes(input_shape, 1, "hf_causal_lm", "data=text")
    return _load("AutoModelForCausalLM", at_revision(name, revision))


def image_classifier(
    name: str,
    input_shape: Sequence[int] | None = None,
    num_outputs: int | None = None,
    revision: str | None = None,
) -> nn.Module:
    """Load an image classifier. It gets a new head if `num_outputs` differs from its own."""
    _check_sample_axes(input_shape, 3, "hf_image_classifier", "data=image_folder")
    model = _load("AutoModelForImageClassification", at_revision(name, revision), num_outputs)
    channels = getattr(model.config, "num_channels", None)
    if input_shape and channels and input_shape[0] != channels:
        raise UserError(
            f"model.name={name} takes images of {channels} channels, but a sample of this data has "
            f"shape {list(input_shape)}. Use data=image_folder, which prepares them for the model."
        )
    return model


def text_classifier(
    name: str,
    input_shape: Sequence[int] | None = None,
    num_outputs: int | None = None,
    revision: str | None = None,
) -> nn.Module:
    """Load a text classifier. It gets a new head if `num_outputs` differs from its own."""
    _check_sample_axes(input_shape, 1, "hf_text_classifier", "data=csv with data.text=COLUMN")
    return _load("AutoModelForSequenceClassification", at_revision(name, revision), num_outputs)


def _check_sample_axes(input_shape: Sequence[int] | None, axes: int, model: str, data: str) -> None:
    if input_shape is not None and len(positive_ints(input_shape, "input_shape")) != axes:
        raise UserError(
            f"model={model} can't take samples of shape {list(input_shape)}. Use {data}."
        )


def _load(auto_class: str, name: str, num_outputs: int | None = None) -> nn.Module:
    """Load a float32 model in training mode, without a key-value cache."""
    saved_config = from_pretrained("AutoConfig", name, "model.name")
    options = {"dtype": torch.float32, "output_loading_info": True}
    if (
        num_outputs is not None
        and positive_int(num_outputs, "num_outputs") != saved_config.num_labels
    ):
        config = copy.deepcopy(saved_config)
        config.num_labels = num_outputs
        options |= {"config": config, "ignore_mismatched_sizes": True}
    loaded, loading_info = from_pretrained(auto_class, name, "model.name", **options)
    loaded.config.get_text_config().use_cache = False
    # A new module is in training mode, but transformers hands this one over with dropout off.
    model: nn.Module = loaded.train()

    replaced = [key for key, *_ in loading_info["mismatched_keys"]]
    untrained = sorted({*loading_info["missing_keys"], *replaced})
    if untrained:
        _warn_of_random_weights(name, untrained)
    origin = WeightsOrigin(
        source=name,
        dtypes=_saved_dtypes(model, saved_config.dtype),
        untrained=tuple(untrained),
        needs_training=_why_training_is_needed(saved_config, num_outputs, bool(replaced)),
    )
    set_weights_origin(model, origin)
    return model


def _saved_dtypes(model: nn.Module, declared: object) -> dict[str, torch.dtype]:
    """Find the tensors that were saved in 16 bits. A config may be wrong, so the values decide."""
    if declared not in (torch.float16, torch.bfloat16):
        return {}
    assert isinstance(declared, torch.dtype)
    return {
        key: declared
        for key, tensor in model.state_dict().items()
        if tensor.is_floating_point() and torch.equal(tensor.to(declared).float(), tensor)
    }


def _why_training_is_needed(
    config: Any, num_outputs: int | None, head_replaced: bool
) -> str | None:
    """Explain why the saved head can't serve this data, if it can't."""
    if any(name.endswith("ForTokenClassification") for name in config.architectures or ()):
        return "it labels each token, and would be read as a classifier of whole texts"
    if head_replaced:
        return (
            f"its head has {config.num_labels} output(s) and the data asks for {num_outputs}, so "
            f"it would get a random one. To keep its own, set model.num_outputs={config.num_labels}"
        )
    return None


def _warn_of_random_weights(name: str, keys: list[str]) -> None:
    listed = ", ".join(keys[:_MAX_LISTED_KEYS])
    if len(keys) > _MAX_LISTED_KEYS:
        listed += f" and {len(keys) - _MAX_LISTED_KEYS} more"
    log.warning(
        "model.name=%s has no weights that fit %s. They start at random, so the model needs "
        "training or weights=.",
        name,
        listed,
    )
