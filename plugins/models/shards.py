"""Find the files of a Hugging Face model's weights, and where a loaded model came from."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.plugin_api import UserError, require

from .hub import at_revision, find_file, silence_transformers

_SINGLE = "model.safetensors"


def find_shards(name: str) -> list[Path]:
    """List a model's safetensors files, which may download them. List none if any is missing."""
    single = find_file(name, _SINGLE)
    if single is not None:
        return [single]
    index = find_file(name, f"{_SINGLE}.index.json")
    if index is None:
        return []
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index} is damaged. Copy it again.") from error
    shards = [find_file(name, file) for file in names]
    found = [shard for shard in shards if shard is not None]
    return found if len(found) == len(shards) else []


def source_of(model: Any) -> str:
    """Return the folder, or the hub name with its commit, that a model was loaded from."""
    name = str(model.config.name_or_path)
    if not name or Path(name).is_dir():
        return name
    return at_revision(name, getattr(model.config, "_commit_hash", None))


def unlike_its_config_reason(model: nn.Module) -> str | None:
    """Say why the model's class and config would not build it again, or return None."""
    if not isinstance(model, require("transformers", "hf").PreTrainedModel):
        return f"{type(model).__name__} is no Hugging Face model"
    pretrained: Any = model
    with torch.device("meta"), silence_transformers():
        built = type(pretrained)(pretrained.config).state_dict()
    for name, module in model.named_modules():
        for own, _ in module.named_parameters(prefix=name, recurse=False):
            shape = getattr(module, own.rpartition(".")[2]).shape
            if own not in built or built[own].shape != shape:
                return f'its config does not describe "{own}"'
    return None
