"""Find the coupled channels of a model, and prove on the model itself that they can be removed.

A trace can't tell `x.view(-1, 400)` from `x.view(len(x), -1)`. So the model is made narrower and
traced again: each step has to be the same, and each tensor has to have the predicted shape.
"""

from collections.abc import Iterator
from itertools import zip_longest

import attrs
import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from runner.compression.attached.edits import apply_edits, undone_afterwards
from runner.compression.slimming.flow import place_of
from runner.compression.slimming.grouping import Units, group_channels
from runner.compression.slimming.groups import Channels, Group, Widths
from runner.compression.slimming.operations import follow
from runner.compression.slimming.trace import Step, Trace, UntraceableError, Value, record
from runner.compression.tensor.batches import evaluating, run_batch
from runner.compression.tensor.calls import Inputs
from runner.errors import UserError

# Their arguments hold sizes, which are judged by the shapes that come out.
_TAKE_SIZES = {
    *("broadcast_to", "expand", "layer_norm", "narrow", "reshape", "rms_norm"),
    *("slice", "split", "split_with_sizes", "tensor_split", "unflatten", "view"),
}


def find_channels(model: nn.Module, batch: Inputs) -> Channels:
    """Find the groups of a float model from one batch of inputs. The model stays as it is."""
    with torch.random.fork_rng(devices=[]):
        try:
            trace = record(model, batch)
        except UserError:
            raise
        except UntraceableError as error:
            return Channels(untraced=str(error))
        except Exception as error:
            # A batch that the model can't take at all is bad input, so its error comes out.
            with evaluating(model), torch.no_grad():
                run_batch(model, batch)
            return Channels(untraced=_first_line(error))
        flow = follow(model, trace)
        units = Units(flow)
        channels = group_channels(flow, trace, units)
        return _Prover(model, batch, trace, units).without_failures(channels)


def failure_at(model: nn.Module, batch: Inputs, channels: Channels, widths: Widths) -> str | None:
    """Run the model at these widths, and say what goes wrong; None if nothing does."""
    with torch.random.fork_rng(devices=[]), undone_afterwards(model):
        apply_edits(model, channels.edits(widths))
        try:
            record(model, batch)
        except Exception as error:
            return _first_line(error)
    return None


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")


@attrs.frozen
class _Prover:
    _model: nn.Module
    _batch: Inputs
    _trace: Trace
    _units: Units

    def without_failures(self, channels: Channels) -> Channels:
        """Freeze groups until the model works with all others narrower."""
        while channels.free:
            step = self._first_difference(channels, channels.free)
            if step is None:
                break
            culprits = self._culprits(channels, step)
            reason = f"{place_of(step)} relies on their number"
            groups = [
                attrs.evolve(group, frozen=reason) if group in culprits else group
                for group in channels.groups
            ]
            channels = attrs.evolve(channels, groups=tuple(groups))
        return channels

    def _culprits(self, channels: Channels, step: Step) -> list[Group]:
        """Return the groups that the step touches; else the first that breaks it when alone."""
        touched = set()
        for value in (*step.inputs, *step.outputs):
            for units in self._units.in_value(value).units.values():
                touched.update(units.tolist())
        culprits = [group for group in channels.free if int(group.units[0]) in touched]
        if len(culprits) == 1:
            return culprits
        for group in (*culprits, *(group for group in channels.free if group not in culprits)):
            if self._first_difference(channels, (group,)) is step:
                return [group]
        return culprits or list(channels.free)

    def _first_difference(self, channels: Channels, groups: tuple[Group, ...]) -> Step | None:
        """Make these groups narrower, and return the first step that does not go as predicted."""
        # Each loses another number of units, so that equal sizes don't stay equal by chance.
        widths = {
            group.name: group.width - 1 - number % max(1, group.width - 2)
            for number, group in enumerate(groups)
        }
        stays = channels.staying(widths)
        narrow = Trace()
        finished = True
        with undone_afterwards(self._model):
            apply_edits(self._model, channels.edits(widths))
            try:
                record(self._model, self._batch, narrow)
            except Exception:
                finished = False

        last = self._trace.steps[-1]
        for expected, found in zip_longest(_telling_steps(self._trace), _telling_steps(narrow)):
            if expected is None:
                return last
            if found is None or not self._matches(expected, found, stays):
                return expected
            if _scalars(expected, self._trace) != _scalars(found, narrow):
                return expected
        return None if finished else last

    def _matches(self, expected: Step, found: Step, stays: np.typing.NDArray[np.bool_]) -> bool:
        if (expected.operation, expected.module) != (found.operation, found.module):
            return False
        shapes = [self._units.in_value(value).shape_with(stays) for value in expected.outputs]
        if shapes != [value.shape for value in found.outputs]:
            return False
        if expected.name == "group_norm":
            return _keeps_whole_groups(expected, found)
        return expected.name in _TAKE_SIZES or _settings(expected) == _settings(found)


def _telling_steps(trace: Trace) -> Iterator[Step]:
    """Leave out `contiguous`, which torch skips for some shapes."""
    return (step for step in trace.steps if step.name != "contiguous")


def _keeps_whole_groups(expected: Step, found: Step) -> bool:
    """Tell whether a group norm's groups are as large as they were. A single one may shrink."""
    before: int = expected.argument("num_groups")
    after: int = found.argument("num_groups")
    if before == 1:
        return after == 1
    return expected.inputs[0].shape[1] // before == found.inputs[0].shape[1] // after


def _scalars(step: Step, trace: Trace) -> list[str]:
    """List the constant tensors of one number, such as `torch.tensor(x.shape[1])`."""
    constants = [trace.constants[value] for value in step.inputs if value in trace.constants]
    return [repr(tensor.item()) for tensor in constants if tensor.numel() == 1]


def _settings(step: Step) -> list[str]:
    """List the arguments that are not tensors, such as the divisor in `x / x.shape[1]`."""
    leaves = pytree.tree_leaves((step.args, step.kwargs))
    return [repr(leaf) for leaf in leaves if not isinstance(leaf, Value | torch.Generator)]
