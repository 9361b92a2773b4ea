"""Where the numbered channels are in each tensor of a trace, and what has to shrink with them."""

from collections import Counter
from collections.abc import Iterable

import attrs
import numpy as np
from torch import nn

from runner.compression.attached.resizing import INPUT_SIZES, OUTPUT_SIZES, size_attribute
from runner.compression.slimming.matrices import LayerMatrix
from runner.compression.slimming.ties import Axes, ChannelTies, Numbers
from runner.compression.slimming.trace import Key, Step, Trace, Value


@attrs.frozen(eq=False)
class LayerChannels:
    """The numbers along the output and the input axis of a layer's weight."""

    outputs: Numbers | None
    inputs: Numbers | None
    is_depthwise: bool


class Flow:
    """Starts with a number for each place on each axis of the model's own tensors.

    Attributes:
        attributes: by module and name, the channels in proportion to which an attribute shrinks.
        layers: those that ran, in the order of their first calls.
    """

    def __init__(self, model: nn.Module, trace: Trace) -> None:
        self.model = model
        self.ties = ChannelTies()
        self.attributes: dict[Key, Numbers] = {}
        self.layers: dict[str, LayerChannels] = {}
        self.state: dict[Key, Axes] = {}
        self._axes: dict[Value, Axes] = {}
        for value, key in trace.state.items():
            self.state[key] = self._axes[value] = [self.ties.new(size) for size in value.shape]
        self._freeze_tied_tensors()

    def __getitem__(self, value: Value) -> Axes:
        return list(self._axes.get(value, [None] * len(value.shape)))

    def __setitem__(self, value: Value, axes: Axes) -> None:
        self._axes[value] = axes

    def freeze(self, values: list[Value], reason: str) -> None:
        for value in values:
            for numbers in self[value]:
                self.ties.freeze(numbers, reason)

    def shrinks_with(self, module: str, names: Iterable[str], numbers: Numbers | None) -> None:
        """Let those of the attributes that the module has shrink with these channels."""
        for name in names:
            if numbers is not None and size_attribute(self.model.get_submodule(module), name):
                self.attributes.setdefault((module, name), numbers)

    def _freeze_tied_tensors(self) -> None:
        uses = [
            ((module_name, name), id(tensor))
            for module_name, module in self.model.named_modules()
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None
        ]
        counts = Counter(identity for _, identity in uses)
        tied = {module: name for (module, name), identity in uses if counts[identity] > 1}
        # All of such a module stays, because a refit for fewer inputs would change its bias too.
        for (module, _), axes in self.state.items():
            for numbers in axes if module in tied else ():
                self.ties.freeze(numbers, f'"{module}" shares its {tied[module]} with another one')

    def through_layer(self, step: Step) -> None:
        """Tie the input's channels to the weight's columns. The output's are the weight's rows."""
        name = step.module
        place = f'"{name}"'
        layer = LayerMatrix(self.model.get_submodule(name))
        axes = self[step.inputs[0]]
        incoming = axes[layer.channel_axis]
        weight = self.state.get((name, "weight"), [None, None])  # A tied one has its first name.
        columns = weight[layer.input_axis]
        rows = weight[layer.output_axis]
        bias = self.model.get_submodule(name)._parameters["bias"]
        if bias is not None:
            self.ties.join([rows, *self.state.get((name, "bias"), [None])], place)

        if layer.is_depthwise:
            repeats = layer.outputs // layer.groups
            self.ties.join([rows, repeated(incoming, repeats)], place)
            self.shrinks_with(name, ("groups", *INPUT_SIZES), rows)
        else:
            # All groups of a convolution lose the same places, so that they stay of one size.
            self.ties.join([columns, self.ties.join_parts(incoming, layer.groups, place)], place)
            self.ties.join_parts(rows, layer.groups, place)
            self.shrinks_with(name, INPUT_SIZES, columns)
        self.shrinks_with(name, OUTPUT_SIZES, rows)
        self.layers.setdefault(name, LayerChannels(rows, columns, layer.is_depthwise))

        # A refit picks its samples by position, so the positions have to stay as they are.
        for axis, numbers in enumerate(axes, start=-len(axes)):
            if axis != layer.channel_axis:
                self.ties.freeze(numbers, f"{place} takes them for positions")
        outputs: Axes = [None] * len(axes)
        outputs[layer.channel_axis] = rows
        self[step.outputs[0]] = outputs


def repeated(numbers: Numbers | None, times: int) -> Numbers | None:
    """Repeat each channel, as in 0, 0, 1, 1."""
    if numbers is None:
        return None
    return np.repeat(numbers, times)


def place_of(step: Step) -> str:
    """Name an operation for the user, as in `softmax in "blocks.0.attention"`."""
    if step.operation is None:
        return f'"{step.module}"'
    if not step.module:
        return f"{step.name} in the model's forward"
    return f'{step.name} in "{step.module}"'
