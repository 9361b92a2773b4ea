"""Build `model=hf`: load the model, adapt its outputs, and tell the runner what it is for."""

import inspect
import weakref
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, Literal, cast

import attrs
import torch
from torch import nn

from runner.plugin_api import Count, ModelTask, UserError, set_model_task, structure

from ..arguments import positive_ints
from ..hub import at_revision, load_tokenizer
from ..pretrained import load_pretrained
from . import embedding, generation, hooks, tagging
from .architecture import DATA_FOR, Architecture, find_architecture
from .sentence_files import has_sentence_files, read_head
from .timm_backbone import without_timm
from .writing import generation_of

_Dtype = Literal["float32", "bfloat16", "float16"]
_HAS_CLASSES = ("classification", "tokens", "segmentation", "detection")
_AXES_OF_SAMPLE = {"input_ids": 1, "input_values": 1, "input_features": 2, "pixel_values": 3}


def load(
    name: str,
    revision: str | None = None,
    dtype: str | None = None,
    input_shape: Sequence[int] | None = None,
    num_outputs: int | None = None,
    default_epochs: int = 0,
) -> nn.Module:
    """Load a model from a hub name or a folder. It stays an instance of its `transformers` class.

    Args:
        num_outputs: what the data's labels ask for, or 0 if it has none. A classifier gets a new
            head if its own can't serve them.
        default_epochs: for conf/trainer/default.yaml, which reads it from the model's config.
    """
    source = at_revision(name, revision)
    torch_dtype = getattr(torch, structure(dtype or "float32", _Dtype, "model.dtype"))  # type: ignore[arg-type]
    wanted_outputs = structure(num_outputs or 0, Count, "model.num_outputs")
    architecture = find_architecture(source)
    if input_shape is not None:
        _check_sample_shape(source, architecture, positive_ints(input_shape, "input_shape"))

    model = _load_weights(source, architecture, torch_dtype, wanted_outputs)
    if architecture.kind == "embedding":
        _add_pooling(model, source, architecture, torch_dtype)
    else:
        hooks.return_answers_only(model)
    if torch_dtype != torch.float32:
        hooks.take_any_float(model)
    set_model_task(model, _task(source, architecture, model, wanted_outputs))
    return cast(nn.Module, model)


def _check_sample_shape(name: str, architecture: Architecture, shape: tuple[int, ...]) -> None:
    modalities = architecture.modalities
    if len(modalities) != 1:
        return
    arguments = inspect.signature(architecture.model_class.forward).parameters
    axes = [count for argument, count in _AXES_OF_SAMPLE.items() if argument in arguments]
    takes: str = modalities[0]
    fits = len(shape) in axes
    if takes == "images":
        channels = getattr(architecture.config, "num_channels", None)
        fits = len(shape) > 3 or (fits and channels in (None, shape[0]))  # more axes are a video
        if channels:
            takes += f" of {channels} channel(s)"
    if not fits:
        raise UserError(
            f"model.name={name} takes {takes}, but a sample of this data has shape {list(shape)}. "
            f"Use {DATA_FOR[modalities[0]]}, and give your files as data.path."
        )


def _load_weights(
    name: str, architecture: Architecture, dtype: torch.dtype, wanted_outputs: int = 0
) -> Any:
    config = architecture.config
    options = without_timm(config)
    if hasattr(config, "relative_attention_num_buckets"):
        options["attn_implementation"] = "eager"  # torch can't export T5's other attentions
    has_pooler = "add_pooling_layer" in inspect.signature(architecture.model_class).parameters
    if _pools_tokens(architecture) and has_pooler:
        options["add_pooling_layer"] = False
    head_size = _new_head_size(architecture, wanted_outputs)
    is_causal = architecture.kind == "generation" and not config.is_encoder_decoder
    return load_pretrained(
        architecture.class_name, name, config, head_size, dtype, prefers_disk=is_causal, **options
    )


def _new_head_size(architecture: Architecture, wanted_outputs: int) -> int | None:
    """Return the size of the head that the data's labels need; None to keep the model's own."""
    if not wanted_outputs:
        return None
    if architecture.kind == "segmentation" and wanted_outputs > architecture.config.num_labels:
        return wanted_outputs
    if architecture.kind != "classification":
        return None
    if architecture.config.num_labels == 1 and wanted_outputs == 2:
        return None  # one logit tells two classes apart
    return wanted_outputs


def _pools_tokens(architecture: Architecture) -> bool:
    """A text encoder's own pooler is trained for another purpose, or not at all."""
    is_projected = architecture.class_name.endswith("WithProjection")
    reads_text = architecture.modalities == ["text"]
    return architecture.kind == "embedding" and reads_text and not is_projected


def _add_pooling(
    model: nn.Module, name: str, architecture: Architecture, dtype: torch.dtype
) -> None:
    if not _pools_tokens(architecture):
        embedding.use_own_pooling(model)
    elif has_sentence_files(name):
        embedding.pool_tokens(model, read_head(name).to(dtype))
    else:
        embedding.pool_tokens(model, embedding.EmbeddingHead(("mean",)))


def _task(name: str, architecture: Architecture, model: Any, wanted_outputs: int) -> ModelTask:
    config = model.config  # Unlike the architecture's, it has the size of a new head.
    tokenizer = cache(partial(load_tokenizer, name))
    if architecture.class_name.endswith("ForCTC"):
        answers = partial(tagging.transcripts, tokenizer)
        return ModelTask(kind="tokens", answers=answers, transcribes=True)
    if architecture.kind == "generation" and config.is_encoder_decoder:
        return ModelTask(
            kind="generation",
            complete_inputs=_decoder_inputs(name, model),
            answers=partial(generation.decoded_answers, tokenizer),
            generation=generation_of(model, tokenizer, exports_cache=True),
        )
    if architecture.kind == "generation":
        return ModelTask(
            kind="generation",
            answers=partial(generation.continued_answers, tokenizer),
            generation=generation_of(model, tokenizer, exports_cache=True),
        )
    if architecture.kind not in _HAS_CLASSES:
        return ModelTask(kind=architecture.kind)

    labels = tuple(str(config.id2label.get(index, index)) for index in range(config.num_labels))
    task = ModelTask(kind=architecture.kind, labels=labels)
    if task.kind == "tokens" and "text" in architecture.modalities:
        return attrs.evolve(task, answers=partial(tagging.tagged_words, tokenizer))
    if task.kind != "classification":
        return task
    problem = getattr(config, "problem_type", None)
    if config.num_labels == 1 and wanted_outputs == 2:
        return ModelTask(kind="classification")
    if config.num_labels == 1 or problem == "regression":
        return ModelTask(kind="regression")
    if problem == "multi_label_classification" and not wanted_outputs:
        return ModelTask(kind="outputs")  # its classes don't exclude each other
    return task


def _decoder_inputs(name: str, model: Any) -> generation.DecoderInputs:
    """A model that is built without weights has no float model at hand, and follows itself."""
    if model.device.type == "meta":
        itself: Any = weakref.proxy(model)
        return generation.DecoderInputs(lambda: itself)
    return _float_decoder_inputs(name, model.config.dtype)


@lru_cache(maxsize=1)
def _float_decoder_inputs(name: str, dtype: torch.dtype) -> generation.DecoderInputs:
    """Share one float model, and what it has generated, among all the models of a run."""
    return generation.DecoderInputs(lambda: _load_weights(name, find_architecture(name), dtype))
