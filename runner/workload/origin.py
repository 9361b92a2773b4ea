"""Remember where a model's weights came from, so that a run can say so and size them rightly."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import attrs
import torch
from torch import nn

from runner.compression.format.file import float_bytes


@attrs.frozen(kw_only=True)
class WeightsOrigin:
    """What the function that loaded a model's weights knows about them.

    Attributes:
        source: the hub name, folder or file.
        dtypes: the type that the source holds each tensor in, by its key in the state dict.
        untrained: the keys that the source had no weights for, and that start at random.
        needs_training: why the model's answers mean nothing until it is trained, and the fix.
    """

    source: str
    dtypes: Mapping[str, torch.dtype] = attrs.field(factory=dict)
    untrained: tuple[str, ...] = ()
    needs_training: str | None = None


# Beside the models and not on them, so that copies and pickles stay as their authors made them.
_origins: WeakKeyDictionary[nn.Module, WeightsOrigin | None] = WeakKeyDictionary()


def set_weights_origin(model: nn.Module, origin: WeightsOrigin | None) -> None:
    """Record where the weights are from. None is for weights that a run has trained."""
    _origins[model] = origin


def weights_origin(model: nn.Module) -> WeightsOrigin | None:
    return _origins.get(model)


def original_bytes(model: nn.Module) -> int:
    """Return the size of the float model as the user has it, which may be in 16 bits."""
    size = float_bytes(model)
    origin = weights_origin(model)
    if origin is None:
        return size
    # By identity, so that tied tensors count once.
    differences = {
        id(tensor): tensor.numel() * (origin.dtypes[key].itemsize - tensor.element_size())
        for key, tensor in model.state_dict(keep_vars=True).items()
        if key in origin.dtypes
    }
    return size + sum(differences.values())
