"""How a batch of inputs is passed to a model, and where its answer is in the outputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from runner.errors import UserError

# One argument, positional arguments or keyword arguments.
Inputs = Tensor | Sequence[Any] | Mapping[str, Any]
# One axis of a batch of inputs: a tensor's index in `tensors(inputs)`, and its axis.
Axis = tuple[int, int]
# Gives a decoder tokens from a position on, and returns the logits after the last, [vocabulary].
# It keeps the tokens before that position from earlier calls, and forgets any others.
Decode = Callable[[Sequence[int], int], Tensor]
# Starts a text, from an encoder's inputs or, for a causal model, from None.
OpenDecoder = Callable[[Inputs | None], Decode]

CPU = torch.device("cpu")


def plain_batch(batch: Inputs) -> Inputs:
    """Turn a mapping of another class, such as a tokenizer's, into a dict."""
    if isinstance(batch, Mapping):
        return dict(batch)
    return batch


def call_arguments(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split a batch of inputs into the positional and keyword arguments of a call."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple | list):
        return tuple(inputs), {}
    return (inputs,), {}


def call(model: Callable[..., Any], inputs: Inputs) -> Any:
    """Call the model on one batch of inputs."""
    args, kwargs = call_arguments(inputs)
    return model(*args, **kwargs)


def tensors(tree: Any) -> list[Tensor]:
    """List the tensors in nested tuples, lists and dicts, in order."""
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def describe_shapes(tree: Any) -> str:
    """Write the shapes of the first few tensors for a message, as in `[2, 8], [2, 8]`."""
    return ", ".join(str(list(tensor.shape)) for tensor in tensors(tree)[:4])


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Copy nested tuples, lists and dicts, with `function` applied to each tensor."""
    return pytree.tree_map_only(Tensor, function, tree)


def replace_tensors(tree: Any, replacements: Iterable[Any]) -> Any:
    """Copy `tree`, with `replacements` in place of its tensors, in the order of `tensors`."""
    remaining = iter(replacements)
    return map_tensors(lambda _: next(remaining), tree)


def main_output(outputs: Any) -> Tensor:
    """Return the `logits` of a mapping if it has them, and else the first tensor."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        outputs = outputs["logits"]
    found = tensors(outputs)
    if not found:
        raise UserError(
            f"The model returned {type(outputs).__name__}. "
            "Return a tensor, or a tuple or dict of them."
        )
    return found[0]


def leaves_and_structure(tree: Any) -> tuple[list[Any], object]:
    """Split nested containers into their leaves, tensors or not, and a structure to compare."""
    return pytree.tree_flatten(tree)


def tensor_paths(tree: Any) -> list[str]:
    """Spell out where each tensor is, as in `[0]['logits']`, in the order of `tensors`."""
    leaves, _ = pytree.tree_flatten_with_path(tree)
    return [pytree.keystr(path) for path, leaf in leaves if isinstance(leaf, Tensor)]
