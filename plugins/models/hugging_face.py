"""Hugging Face models, unwrapped, so that rules use their own module names."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from runner.plugin_api import UserError

from .arguments import size, sizes
from .hub import from_pretrained

log = logging.getLogger(__name__)


def causal_lm(name: str, input_shape: Sequence[int] | None = None) -> nn.Module:
    _expect(input_shape, 1, "hf_causal_lm", "data=text")
    return _load("AutoModelForCausalLM", name)


def image_classifier(
    name: str, input_shape: Sequence[int] | None = None, num_outputs: int | None = None
) -> nn.Module:
    _expect(input_shape, 3, "hf_image_classifier", "data=image_folder")
    model = _classifier("AutoModelForImageClassification", name, num_outputs)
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
    _expect(input_shape, 1, "hf_text_classifier", "data=csv with data.text=COLUMN")
    return _classifier("AutoModelForSequenceClassification", name, num_outputs)


def _expect(input_shape: Sequence[int] | None, axes: int, model: str, data: str) -> None:
    if input_shape is not None and len(sizes(input_shape, "input_shape")) != axes:
        raise UserError(
            f"model={model} can't take samples of shape {list(input_shape)}. Use {data}."
        )


def _classifier(auto_class: str, name: str, num_outputs: int | None) -> nn.Module:
    if num_outputs is None:
        return _load(auto_class, name)
    config = from_pretrained("AutoConfig", name, "model.name")
    if config.num_labels == size(num_outputs, "num_outputs"):
        return _load(auto_class, name)
    config.num_labels = num_outputs
    return _load(auto_class, name, config=config, ignore_mismatched_sizes=True)


def _load(auto_class: str, name: str, **options: Any) -> nn.Module:
    loaded, report = from_pretrained(
        auto_class, name, "model.name", dtype=torch.float32, output_loading_info=True, **options
    )
    if new := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        log.warning(
            "model.name=%s has no weights that fit %s. They start at random, so the model needs "
            "training or weights=.",
            name,
            ", ".join(new[:6]) + (f" and {len(new) - 6} more" if new[6:] else ""),
        )
    loaded.config.get_text_config().use_cache = False
    # Like any new module; transformers hands it over with dropout off.
    model: nn.Module = loaded.train()
    return model
