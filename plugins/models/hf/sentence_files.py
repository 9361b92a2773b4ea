"""Read the files in which sentence-transformers keeps the steps that follow an encoder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from runner.plugin_api import UserError

from ..hub import find_file
from .embedding import POOLINGS, EmbeddingHead, Normalize

# Older files have a flag for each pooling. Several are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


def has_sentence_files(name: str) -> bool:
    return find_file(name, "modules.json") is not None


def text_settings(name: str) -> dict[str, Any]:
    """Return `max_seq_length` and `do_lower_case`, as far as the model's files set them."""
    file = "sentence_bert_config.json"
    if find_file(name, file) is None:
        return {}
    with _reading(name, file):
        return dict(_read_json(name, file))


def sentence_files(name: str) -> list[str]:
    """List the files, but for weights, in which the model may describe its steps."""
    files = ["modules.json", "sentence_bert_config.json"]
    if has_sentence_files(name):
        files += [f"{folder}/config.json" for _, folder in _read_steps(name) if folder]
    return files


def _read_steps(name: str) -> list[tuple[str, str]]:
    """Return the kind and the folder of each step."""
    with _reading(name, "modules.json"):
        listed = _read_json(name, "modules.json")
        steps = [(step["type"].rpartition(".")[2], step["path"]) for step in listed]
        for _, folder in steps:
            if PurePath(folder).anchor or ".." in PurePath(folder).parts:
                raise ValueError(f"{folder} is outside the model's folder")
    return steps


def read_head(name: str) -> EmbeddingHead:
    """Build the pooling, dense and normalize steps that `modules.json` lists, with weights."""
    steps = _read_steps(name)
    kinds = [kind for kind, _ in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
        raise UserError(
            f"model.name={name}: its modules.json lists {', '.join(kinds)}, but only Transformer "
            "and Pooling, then Dense and Normalize, are known. Build it in a function of your own."
        )

    head = EmbeddingHead(_read_poolings(name, steps[1][1]))
    for kind, folder in steps[2:]:
        if kind == "Dense":
            head.steps.extend(_read_dense(name, folder))
        else:
            head.steps.append(Normalize())
    return head


def _read_poolings(name: str, folder: str) -> tuple[str, ...]:
    file = f"{folder}/config.json"
    with _reading(name, file):
        settings = _read_json(name, file)
        modes = settings.get("pooling_mode")
        if isinstance(modes, str):
            modes = [modes]
        if modes is None:
            modes = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
        if not modes or not set(modes) <= set(POOLINGS):
            raise ValueError(f"its pooling is {modes}, and not among {', '.join(POOLINGS)}")
        return tuple(modes)


def _read_dense(name: str, folder: str) -> nn.Sequential:
    with _reading(name, folder):
        settings = _read_json(name, f"{folder}/config.json")
        activation = settings.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in _ACTIVATIONS:
            raise ValueError(f"{activation} is not among {', '.join(_ACTIVATIONS)}")
        has_bias = settings.get("bias", True)
        linear = nn.Linear(settings["in_features"], settings["out_features"], has_bias)
        if not linear.weight.is_meta:
            weights = _read_weights(name, folder)
            linear.load_state_dict({key.removeprefix("linear."): weights[key] for key in weights})
        return nn.Sequential(linear, getattr(nn, activation)())


def _read_weights(name: str, folder: str) -> Any:
    path = find_file(name, f"{folder}/model.safetensors")
    if path is not None:
        return load_file(path)
    path = find_file(name, f"{folder}/pytorch_model.bin")
    if path is None:
        raise FileNotFoundError("it has no model.safetensors")
    return torch.load(path, map_location="cpu", weights_only=True)


def _read_json(name: str, file: str) -> Any:
    path = find_file(name, file)
    if path is None:
        raise FileNotFoundError(f"{file} is missing")
    return json.loads(path.read_bytes())


@contextmanager
def _reading(name: str, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # JSON of any shape, and two readers of weights
        cause = str(error).strip().partition("\n")[0][:300]
        raise UserError(
            f"model.name={name}: its {file} can't be used ({type(error).__name__}: {cause}). "
            "Save the model again with sentence-transformers."
        ) from error
