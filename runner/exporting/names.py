"""Name the inputs and outputs of an exported file."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from runner.compression.tensor.calls import Inputs, call_arguments, tensor_paths, tensors


def input_names(model: nn.Module, example: Inputs) -> list[str]:
    """Name the inputs: a mapping's keys, `input` for a lone tensor, else `forward`'s arguments."""
    args, kwargs = call_arguments(example)
    if kwargs:
        return _tensor_names(kwargs, "input")
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in positional]
    if len(tensors(args)) > 1 and len(args) <= len(names):
        named_args = dict(zip(names, args, strict=False))
        return _tensor_names(named_args, "input")
    return _tensor_names(args, "input")


def output_names(outputs: Any) -> list[str]:
    """Name the outputs: a mapping's keys, `output` for a lone tensor, else `output_0`, ..."""
    return _tensor_names(outputs, "output")


def _tensor_names(tree: Any, stem: str) -> list[str]:
    if isinstance(tree, Mapping):
        return [f"{key}{path}" for key, branch in tree.items() for path in tensor_paths(branch)]
    count = len(tensors(tree))
    if count == 1:
        return [stem]
    return [f"{stem}_{index}" for index in range(count)]
