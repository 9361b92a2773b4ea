"""Choose the axes that a file leaves free, and make a batch with a second size for each."""

from collections.abc import Iterator, Mapping, Sequence

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import Axis, Inputs, call, replace_tensors, tensors
from runner.config.settings import FreeAxes
from runner.errors import UserError, suggest
from runner.exporting.contract import Signature, token_axes
from runner.exporting.names import input_names


def add_free_axes(
    of_data: Signature, setting: FreeAxes, model: nn.Module, example: Inputs
) -> Signature:
    """Add the axes of `export.free_axes` to those that vary in the data.

    The model, in eval mode, is run with each of them at another size.
    """
    inputs = tensors(example)
    batch_axes = {(index, axis) for index, axis in enumerate(of_data.batch) if axis is not None}
    others = [
        (index, axis)
        for index, tensor in enumerate(inputs)
        for axis in range(tensor.ndim)
        if (index, axis) not in batch_axes
    ]
    names = input_names(model, example)
    if isinstance(setting, Mapping):
        wanted = _named_axes(setting, names, inputs)
    elif setting == "all":
        wanted = others
    else:
        wanted = _usual_axes(inputs, has_batch=bool(batch_axes))

    free: set[Axis] = set()
    checks = list(of_data.checks)
    for axis in wanted:
        if axis in batch_axes | of_data.required | free:
            continue
        found = _second_size(model, example, axis, others)
        if found is not None:
            free.update(found[0])
            checks.append(found[1])
        elif isinstance(setting, Mapping):
            index, number = axis
            raise UserError(
                f"export.free_axes.{names[index]}: the model does not run when axis {number} has "
                f"half or twice its size of {inputs[index].shape[number]}. Leave that axis out."
            )

    signature = attrs.evolve(of_data, checks=tuple(checks))
    if isinstance(setting, Mapping):
        return attrs.evolve(signature, required=of_data.required | free)
    # A model may take other lengths of tokens than the two that were tried.
    free.update(set(token_axes(inputs)) - batch_axes)
    return attrs.evolve(signature, optional=frozenset(free - of_data.required))


def _usual_axes(inputs: list[Tensor], *, has_batch: bool) -> list[Axis]:
    """List the lengths of token sequences; without a batch axis also axis 0, if all share it."""
    axes = token_axes(inputs)
    lengths = {len(tensor) for tensor in inputs if tensor.ndim > 0}
    if not has_batch and len(lengths) == 1:
        axes += [(index, 0) for index, tensor in enumerate(inputs) if tensor.ndim > 0]
    return axes


def _named_axes(
    setting: Mapping[str, Sequence[int]], names: list[str], inputs: list[Tensor]
) -> list[Axis]:
    found = []
    for name, axes in setting.items():
        if name not in names:
            raise UserError(f'export.free_axes: there is no input "{name}".{suggest(name, names)}')
        index = names.index(name)
        rank = inputs[index].ndim
        for axis in axes:
            if not -rank <= axis < rank:
                raise UserError(
                    f"export.free_axes.{name}: it has no axis {axis}, as its shape is "
                    f"{list(inputs[index].shape)}. Axes count from 0."
                )
            found.append((index, axis % rank))
    return found


def _second_size(
    model: nn.Module, example: Inputs, axis: Axis, others: list[Axis]
) -> tuple[list[Axis], Inputs] | None:
    """Find a resized example that the model takes, and the axes that had to change with `axis`."""
    inputs = tensors(example)
    size = inputs[axis[0]].shape[axis[1]]
    new_sizes = [2 * size]
    if size >= 4:
        new_sizes.insert(0, size // 2)
    for group in _groups(inputs, axis, others):
        for new_size in new_sizes:
            if _runs(model, _resized(example, group, new_size)):
                return group, _resized(example, group, new_size)
    return None


def _groups(inputs: list[Tensor], axis: Axis, others: list[Axis]) -> Iterator[list[Axis]]:
    """Yield the sets of axes that the model may tie to `axis`, as a mask's to its tokens'."""

    def size(of: Axis) -> int:
        return inputs[of[0]].shape[of[1]]

    def from_end(of: Axis) -> int:
        return inputs[of[0]].ndim - of[1]

    as_long = [other for other in others if size(other) == size(axis)]
    groups = [
        [other for other in as_long if other[1] == axis[1]],
        [other for other in as_long if from_end(other) == from_end(axis)],
        [axis],
        as_long,
    ]
    for position, group in enumerate(groups):
        if group not in groups[:position]:
            yield group


def _resized(example: Inputs, axes: list[Axis], size: int) -> Inputs:
    """Copy the example, cut or repeated along `axes`, so that its values stay real ones."""
    inputs = [tensor.clone() for tensor in tensors(example)]
    for index, axis in axes:
        positions = torch.arange(size, device=inputs[index].device) % max(
            inputs[index].shape[axis], 1
        )
        inputs[index] = inputs[index].index_select(axis, positions)
    resized: Inputs = replace_tensors(example, inputs)
    return resized


@torch.no_grad()
def _runs(model: nn.Module, inputs: Inputs) -> bool:
    try:
        outputs = tensors(call(model, inputs))
    except Exception:
        return False
    # A cut may leave a sample nothing but its padding.
    return not any(output.isnan().any() for output in outputs)
