"""Load Hugging Face models without a wrapper, so that rules use their own module names."""

from collections.abc import Sequence
from functools import cache, partial

from torch import nn

from runner.plugin_api import ModelTask, UserError, set_model_task

from .arguments import positive_int, positive_ints
from .hf.writing import generation_of
from .hub import at_revision, from_pretrained, load_tokenizer
from .pretrained import load_pretrained


def causal_lm(
    name: str, input_shape: Sequence[int] | None = None, revision: str | None = None
) -> nn.Module:
    """Load a language model from a hub name or a folder."""
    _check_sample_axes(input_shape, 1, "hf_causal_lm", "data=text")
    source = at_revision(name, revision)
    model = _load("AutoModelForCausalLM", source)
    # Its ONNX file has always had one output, so it gets no cache.
    tokenizer = cache(partial(load_tokenizer, source))
    generation = generation_of(model, tokenizer, exports_cache=False)
    set_model_task(model, ModelTask(kind="generation", generation=generation))
    return model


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
    config = from_pretrained("AutoConfig", name, "model.name")
    if num_outputs == 0:  # the data has no labels, so the model keeps its head
        num_outputs = None
    if num_outputs is not None:
        num_outputs = positive_int(num_outputs, "num_outputs")
    return load_pretrained(auto_class, name, config, num_outputs)
