"""Sort the units of a traced model into groups, and say why some of these must stay whole."""

from collections import Counter
from collections.abc import Iterator

import attrs
import numpy as np
from torch import nn

from runner.compression.attached.resizing import HEAD_SIZES, size_attribute
from runner.compression.slimming.flow import Flow
from runner.compression.slimming.groups import Channels, Group, Sized
from runner.compression.slimming.matrices import LayerMatrix, is_plain_layer
from runner.compression.slimming.ties import FIXED, Axes, Mark, Numbers
from runner.compression.slimming.trace import Key, Trace, Value


class Units:
    """The outcome of a flow: which unit each channel is in, and what is known of each unit."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._of_channel = np.append(flow.ties.units(), FIXED)
        self.count = int(self._of_channel.max()) + 1
        self.reasons: dict[int, str] = {}
        for numbers, reason in reversed(flow.ties.frozen):
            self.reasons.update(dict.fromkeys(self.of(numbers).tolist(), reason))

    def of(self, numbers: Numbers | None) -> Numbers:
        if numbers is None:
            return np.empty(0, dtype=np.int64)
        return self._of_channel[numbers]

    def marked(self, mark: Mark) -> set[int]:
        lots = self._flow.ties.marked[mark]
        return {unit for numbers in lots for unit in self.of(numbers).tolist()}

    def sized(self, shape: tuple[int, ...], axes: Axes) -> Sized:
        numbered = {axis: numbers for axis, numbers in enumerate(axes) if numbers is not None}
        return Sized(shape, {axis: self.of(numbers) for axis, numbers in numbered.items()})

    def in_value(self, value: Value) -> Sized:
        return self.sized(value.shape, self._flow[value])


def group_channels(flow: Flow, trace: Trace, units: Units) -> Channels:
    """Return the groups, as far as the trace alone can tell which of them are free."""
    model = flow.model
    tensors = {key: units.in_value(value) for value, key in trace.state.items()}
    idle_readers = _idle_readers(flow, trace, units)
    groups = [
        attrs.evolve(group, frozen=group.frozen or _idle_reason(group, idle_readers))
        for group in _groups(flow, units, tensors)
    ]
    groups = _named(groups)

    # An attribute that counts the heads of several groups can follow none of them.
    claims = list(_head_attributes(model, groups))
    claim_counts = Counter(key for key, _ in claims)
    attributes = {key: sized for key, sized in claims if claim_counts[key] == 1}
    for (module, name), numbers in flow.attributes.items():
        shape = size_attribute(model.get_submodule(module), name)
        assert shape is not None
        attributes[module, name] = units.sized(shape, [numbers])

    positions: Counter[str] = Counter()
    for step in trace.steps:
        if step.operation is None:
            layer = LayerMatrix(model.get_submodule(step.module))
            value = step.inputs[0] if layer.is_transposed else step.outputs[0]
            positions[step.module] += layer.position_count(value.shape)
            # A tied weight is in the trace under its first name only.
            tensors.setdefault((step.module, "weight"), Sized(layer.shape, {}))
    return Channels(
        groups=tuple(groups),
        unit_count=units.count,
        tensors=tensors,
        attributes=attributes,
        positions=dict(positions),
    )


def _groups(flow: Flow, units: Units, tensors: dict[Key, Sized]) -> Iterator[Group]:
    """Yield a group for each way in which a layer's output channels lie in the model's tensors."""
    places: dict[int, list[tuple[Key, int, int]]] = {}
    for key, tensor in tensors.items():
        for axis, along in tensor.units.items():
            for unit, count in Counter(along.tolist()).items():
                places.setdefault(unit, []).append((key, axis, count))

    alike: dict[object, dict[int, None]] = {}
    for layer in flow.layers.values():
        for unit in units.of(layer.outputs).tolist():
            alike.setdefault((unit in units.reasons, *places[unit]), {})[unit] = None

    outputs = {name: Counter(units.of(own.outputs).tolist()) for name, own in flow.layers.items()}
    inputs = {name: set(units.of(own.inputs).tolist()) for name, own in flow.layers.items()}
    heads = units.marked("heads")
    normalized = units.marked("normalized")
    for members in alike.values():
        first = next(iter(members))
        writers = tuple(name for name in flow.layers if first in outputs[name])
        readers = tuple(name for name in flow.layers if first in inputs[name])
        sources = [name for name in writers if not flow.layers[name].is_depthwise]
        reason = units.reasons.get(first)
        if reason is None and first in normalized and len(sources) > 1:
            reason = "a norm mixes them, all along a residual stream"
        if reason is None and not readers:
            reason = "no layer reads them"
        if reason is None and len(members) == 1:
            reason = "they can only go all together"
        yield Group(
            name=writers[0],
            width=len(members),
            unit="heads" if first in heads else "channels",
            unit_channels=min(outputs[name][first] for name in writers),
            writers=writers,
            readers=readers,
            frozen=reason,
            units=np.array(list(members)),
        )


def _idle_layers(flow: Flow, trace: Trace) -> dict[int, str]:
    """Find the layers that the call did not use, by the number of their input channels."""
    used = {module for value, (module, _) in trace.state.items() if value in trace.users}
    idle: dict[int, str] = {}
    for name, module in flow.model.named_modules():
        if name not in flow.layers and name not in used and is_plain_layer(module):
            layer = LayerMatrix(module)
            idle.setdefault(layer.groups * layer.columns // layer.window, name)
    return idle


def _idle_readers(flow: Flow, trace: Trace, units: Units) -> dict[int, str]:
    """By unit, name an idle layer whose inputs would fit a tensor that holds the unit."""
    idle_layers = _idle_layers(flow, trace)
    readers: dict[int, str] = {}
    for step in trace.steps:
        for value in step.outputs:
            for numbers in flow[value]:
                if numbers is not None and len(numbers) in idle_layers:
                    readers |= dict.fromkeys(units.of(numbers).tolist(), idle_layers[len(numbers)])
    return readers


def _idle_reason(group: Group, idle_readers: dict[int, str]) -> str | None:
    """A layer that runs only in training, or for other inputs, may need all these channels."""
    idle = idle_readers.get(int(group.units[0]))
    if idle is None or group.unit == "heads":
        return None
    return f'"{idle}" did not run in the trace, and may read them'


def _named(groups: list[Group]) -> list[Group]:
    """Name each free group after a writer of its own, through which a rule can set its width."""
    counts = Counter(name for group in groups if not group.frozen for name in group.writers)
    named = []
    for group in groups:
        own = [name for name in group.writers if counts[name] == 1]
        if group.frozen:
            named.append(group)
        elif own:
            named.append(attrs.evolve(group, name=own[0]))
        else:
            reason = "each layer that writes them also writes channels that are coupled otherwise"
            named.append(attrs.evolve(group, frozen=reason))
    return named


def _head_attributes(model: nn.Module, groups: list[Group]) -> Iterator[tuple[Key, Sized]]:
    """Yield the attributes in which attention modules seem to count their heads."""
    for group in groups:
        if group.frozen or group.unit != "heads":
            continue
        for parent in dict.fromkeys(writer.rpartition(".")[0] for writer in group.writers):
            for name in HEAD_SIZES:
                size = size_attribute(model.get_submodule(parent), name)
                if size and len(size) == 1 and size[0] > 0 and size[0] % group.width == 0:
                    yield (parent, name), Sized(size, {0: group.units})
