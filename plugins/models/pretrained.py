"""Load a Hugging Face model's weights, and record which of them its files did not hold."""

import copy
import json
import logging
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from runner.plugin_api import (
    UserError,
    WeightsOrigin,
    first_few,
    load_on_demand,
    require,
    set_weights_origin,
)

from .hub import find_file, from_pretrained, silence_transformers
from .shards import find_shards

log = logging.getLogger(__name__)

# Among a run's kept files: where they came from, and its class names.
SOURCE_FILE = "source.json"
_LOADING_OPTIONS = ("config", "ignore_mismatched_sizes", "key_mapping")
_MAX_LISTED_KEYS = 6


def load_pretrained(
    class_name: str,
    name: str,
    saved_config: Any,
    num_outputs: int | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    prefers_disk: bool = False,
    **options: Any,
) -> nn.Module:
    """Load a model in training mode, without a key-value cache.

    It gets a new head if `num_outputs` differs from its own. `options` go to `from_pretrained`.
    Inside `torch.device("meta")` it is only built, and no weights are read. A run may also have
    it leave them in their files: see `load_on_demand`.
    """
    if num_outputs is not None and num_outputs != saved_config.num_labels:
        config = copy.deepcopy(options.get("config", saved_config))
        config.num_labels = num_outputs
        options |= {"config": config, "ignore_mismatched_sizes": True}
    build = partial(
        _build_without_weights, class_name, name, dtype, {"config": saved_config, **options}
    )
    if torch.get_default_device().type == "meta":
        return build()
    on_disk = load_on_demand(
        build, partial(find_shards, name), source=name, prefers_disk=prefers_disk
    )
    if on_disk is not None:
        return on_disk
    loaded, loading_info = from_pretrained(
        class_name, name, "model.name", dtype=dtype, output_loading_info=True, **options
    )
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
        needs_training=_why_training_is_needed(saved_config, loaded, bool(replaced)),
    )
    set_weights_origin(model, origin)
    return model


def _build_without_weights(
    class_name: str, name: str, dtype: torch.dtype, options: dict[str, Any]
) -> nn.Module:
    config = copy.deepcopy(options["config"])
    config.get_text_config().use_cache = False
    _name_classes(config, name)
    # A config may name an implementation on the hub, whose code transformers would fetch and run.
    arguments: dict[str, Any] = {"attn_implementation": None, "experts_implementation": None}
    if config._attn_implementation == "eager":
        arguments["attn_implementation"] = "eager"
    arguments |= {key: value for key, value in options.items() if key not in _LOADING_OPTIONS}

    model_class = getattr(require("transformers", "hf"), class_name)
    with silence_transformers():
        if class_name.startswith("Auto"):
            model = model_class.from_config(
                config, dtype=dtype, trust_remote_code=False, **arguments
            )
        else:
            model = model_class._from_config(config, dtype=dtype, **arguments)
    if model.can_generate() and find_file(name, "generation_config.json"):
        model.generation_config = from_pretrained("GenerationConfig", name, "model.name")
    return cast(nn.Module, model)


def _name_classes(config: Any, name: str) -> None:
    """Give a classifier the class names of the run that kept its files."""
    if not Path(name, SOURCE_FILE).is_file():
        return
    try:
        names = json.loads(Path(name, SOURCE_FILE).read_bytes())["class_names"] or []
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{Path(name, SOURCE_FILE)} is damaged. Copy it again.") from error
    if len(names) == config.num_labels:
        config.id2label = dict(enumerate(names))
        config.label2id = {label: index for index, label in enumerate(names)}


def _saved_dtypes(model: nn.Module, declared: object) -> dict[str, torch.dtype]:
    """Find the tensors that were saved in 16 bits. A config may be wrong, so the values decide."""
    if declared not in (torch.float16, torch.bfloat16):
        return {}
    assert isinstance(declared, torch.dtype)
    return {
        key: declared
        for key, tensor in model.state_dict().items()
        if tensor.is_floating_point() and torch.equal(tensor.to(declared).float(), tensor.float())
    }


def _why_training_is_needed(config: Any, model: Any, head_replaced: bool) -> str | None:
    """Explain why the saved head can't serve this data, if it can't."""
    ending = "ForTokenClassification"
    was_tagger = any(name.endswith(ending) for name in config.architectures or ())
    if was_tagger and not type(model).__name__.endswith(ending):
        return "it labels each token, and would be read as a classifier of whole texts"
    if head_replaced:
        return (
            f"its head has {config.num_labels} output(s) and the data asks for "
            f"{model.config.num_labels}, so it would get a random one. To keep its own, set "
            f"model.num_outputs={config.num_labels}"
        )
    return None


def _warn_of_random_weights(name: str, keys: list[str]) -> None:
    log.warning(
        "model.name=%s has no weights that fit %s. They start at random, so the model needs "
        "training or weights=.",
        name,
        first_few(keys, _MAX_LISTED_KEYS),
    )
