"""Give real tensors to a model that was built on the meta device, and so has only shapes.

Tensors are replaced and never written into, so a `Snapshot` can undo all of it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.compression.attached.folding import can_fold
from runner.compression.format.matching import state_key
from runner.compression.tensor.calls import tensors as tensors_in
from runner.errors import UserError

_MAX_LISTED_NAMES = 4
# The attributes that every module has.
_BOOKKEEPING = frozenset(vars(nn.Module()))


def is_on_meta(model: nn.Module) -> bool:
    """Tell whether any parameter or buffer is on the meta device."""
    return any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers()))


def compute_unsaved_buffers(model: nn.Module) -> None:
    """Have the model compute its non-persistent buffers again, such as a rotary table.

    A buffer stays on the meta device if the model can't.
    """
    unsaved = {
        (module, name): buffer
        for module in model.modules()
        for name, buffer in module._buffers.items()
        if name in module._non_persistent_buffers_set and buffer is not None and buffer.is_meta
    }
    if not unsaved:
        return
    initializers = list(_initializers(model))

    def computed_from(start: int) -> list[Tensor]:
        for (module, name), empty in unsaved.items():
            module._buffers[name] = torch.full(empty.shape, start, dtype=empty.dtype)
        for initialize in initializers:
            # It raises if it reads a value of a tensor on the meta device.
            with torch.no_grad(), suppress(RuntimeError):
                initialize()
        return [module.get_buffer(name) for module, name in unsaved]

    # A buffer that depends on what it held before was skipped, or is random.
    trials = zip(unsaved.items(), computed_from(0), computed_from(1), strict=True)
    for ((module, name), empty), from_zeros, from_ones in trials:
        module._buffers[name] = empty
        if not from_ones.is_meta and torch.equal(from_zeros, from_ones):
            module._buffers[name] = from_ones.to(empty.dtype)


def _initializers(module: nn.Module, transformer: Any = None) -> Iterator[Callable[[], Any]]:
    """Yield what initializes each module that has an unsaved buffer in it, children first.

    `transformer` is the nearest Hugging Face model above `module`, which initializes its parts.
    """
    if not any(part._non_persistent_buffers_set for part in module.modules()):
        return
    if _is_hugging_face_model(module):
        transformer = module
    for child in module.children():
        yield from _initializers(child, transformer)

    # An initializer also overwrites the saved tensors, which is harmless only on the meta device.
    if not all(tensor.is_meta for tensor in tensors_in(module.state_dict())):
        return
    reset_parameters: Any = getattr(module, "reset_parameters", None)
    if transformer is not None:
        yield partial(transformer._init_weights, module)
    elif reset_parameters is not None:
        yield reset_parameters


def _is_hugging_face_model(module: nn.Module) -> bool:
    """Recognize it by name, so that transformers need not be installed."""
    return any(
        base.__name__ == "PreTrainedModel" and base.__module__.startswith("transformers.")
        for base in type(module).__mro__
    )


def replace_state(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Make `values` the tensors of these state dict keys. Tied tensors stay tied."""
    replacements: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for key, value in values.items():
        old = state[key]
        if isinstance(old, nn.Parameter):
            value = nn.Parameter(value, requires_grad=old.requires_grad)
        replacements[id(old)] = value
    for module in model.modules():
        for name, old in (*module._parameters.items(), *module._buffers.items()):
            if id(old) in replacements:
                setattr(module, name, replacements[id(old)])


def refuse_unfilled(path: Path, model: nn.Module) -> None:
    """Raise if the model still has a tensor on the meta device."""
    names = [f'"{name}"' for name in _names_on_meta(model)]
    if not names:
        return
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        listed += f" and {len(names) - _MAX_LISTED_NAMES} more"
    raise UserError(
        f"{path} can't fill {listed}: a packed file holds only the state dict, and the model was "
        'built on the meta device. Create each with device="cpu", or register it as a buffer '
        "and compute it in its module's reset_parameters()."
    )


def _names_on_meta(model: nn.Module) -> Iterator[str]:
    for prefix, module in model.named_modules():
        held: dict[str, Any] = {**module._parameters, **module._buffers}
        # The hook of `weight_norm` and its like computes its attribute anew for each call.
        if not can_fold(module):
            held |= {
                name: value for name, value in vars(module).items() if name not in _BOOKKEEPING
            }
        for name, value in held.items():
            if any(tensor.is_meta for tensor in tensors_in(value)):
                yield state_key(prefix, name)
