"""Give a module smaller tensors, and the attributes that go with their sizes."""

from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.edits import Edit, edits_of
from runner.compression.attached.report import own_tensors
from runner.errors import UserError
from runner.parsing.schema import Positive

INPUT_SIZES = ("in_features", "in_channels", "nx")
OUTPUT_SIZES = ("out_features", "out_channels", "nf")
NORM_SIZES = ("num_features", "num_channels", "num_groups", "num_parameters", "normalized_shape")
# What attention modules call their number of heads, and the channels of all heads together.
HEAD_SIZES = (
    "all_head_size",
    "heads",
    "inner_dim",
    "n_head",
    "n_heads",
    "n_kv_heads",
    "nhead",
    "num_attention_heads",
    "num_heads",
    "num_key_value_heads",
    "num_kv_heads",
    "split_size",
)
# A packed file can change these attributes, and no others.
_SIZES = {*INPUT_SIZES, *OUTPUT_SIZES, *NORM_SIZES, *HEAD_SIZES, "groups"}


@attrs.frozen
class Shrinkage:
    """A shape before and after. An attribute that is a number counts as a shape of one axis."""

    before: tuple[Positive, ...]
    after: tuple[Positive, ...]

    def __attrs_post_init__(self) -> None:
        same_rank = len(self.before) == len(self.after)
        if not same_rank or any(map(int.__gt__, self.after, self.before)):
            raise UserError(f"{list(self.after)} is not a part of {list(self.before)}.")


@attrs.frozen
class Resize(Edit):
    """Cut tensors down to their first channels. Their real values come from a refit or a file."""

    name = "slim"

    tensors: dict[str, Shrinkage]
    attributes: dict[str, Shrinkage]

    def apply(self, module: nn.Module) -> None:
        own = own_tensors(module)
        for name, change in self.tensors.items():
            if name not in own:
                raise UserError(f'it has no tensor "{name}" of its own')
            _check(name, tuple(own[name].shape), change)
            corner = own[name].detach()[tuple(slice(size) for size in change.after)]
            replace_tensor(module, name, corner.clone(memory_format=torch.contiguous_format))
        for name, change in self.attributes.items():
            if name not in _SIZES:
                raise UserError(f"{name!r:.60} is not a size that slimming changes")
            size = size_attribute(module, name)
            if size is None:  # Another version of the model's library may do without it.
                continue
            _check(name, size, change)
            is_number = isinstance(vars(module)[name], int)
            vars(module)[name] = change.after[0] if is_number else change.after


def _check(name: str, found: tuple[int, ...], change: Shrinkage) -> None:
    if found != change.before:
        raise UserError(
            f'"{name}" was {list(change.before)} before it was slimmed, '
            f"and is {list(found)} in the model"
        )


def resize_of(module: nn.Module) -> Resize | None:
    """Return the edit that made the module smaller, if one did."""
    return next((edit for edit in edits_of(module) if isinstance(edit, Resize)), None)


def is_slimmed(model: nn.Module) -> bool:
    return any(map(resize_of, model.modules()))


def size_attribute(module: nn.Module, name: str) -> tuple[int, ...] | None:
    """Return a plain attribute that is a size or a shape, as a shape. Else return None."""
    value: Any = vars(module).get(name)
    if type(value) is int:
        return (value,)
    if isinstance(value, tuple | list) and all(type(size) is int for size in value):
        return tuple(value)
    return None


def replace_tensor(module: nn.Module, name: str, value: Tensor) -> None:
    """Put `value` in the place of a parameter or a buffer, and leave the old tensor as it is."""
    parameter = module._parameters.get(name)
    if parameter is None:
        module._buffers[name] = value
    else:
        module._parameters[name] = nn.Parameter(value, requires_grad=parameter.requires_grad)
