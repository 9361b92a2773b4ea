"""Run a trace again, with a pause before each layer, so that many batches can go in step."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from runner.compression.attached.report import own_tensors
from runner.compression.slimming.matrices import LayerMatrix
from runner.compression.slimming.trace import Step, Trace, Value, record
from runner.compression.tensor.calls import Inputs, leaves_and_structure, plain_batch, tensors


def with_traces(model: nn.Module, batches: Iterable[Inputs]) -> Iterator[tuple[Inputs, Trace]]:
    """Yield each batch with its trace. Batches that are one tensor of one shape share theirs."""
    known: dict[object, Trace] = {}
    for batch in map(plain_batch, batches):
        leaves, _ = leaves_and_structure(batch)
        form = None
        if len(leaves) == 1 and isinstance(leaves[0], Tensor):
            form = (leaves[0].shape, leaves[0].dtype)
        trace = known.get(form) or record(model, batch)
        if form is not None and trace.fits_other_values:
            known[form] = trace
        yield batch, trace


def peak_bytes(trace: Trace) -> int:
    """Return the most that a paused `Replay` of this trace holds."""
    freed: Counter[int] = Counter()
    held = 0
    peak = 0
    for position, step in enumerate(trace.steps):
        if step.operation is None:
            peak = max(peak, held)
        for value in step.outputs:
            held += value.bytes
            freed[trace.users.get(value, [position])[-1]] += value.bytes
        held -= freed[position]
    return peak


@attrs.frozen(order=True)
class LayerCall:
    """The `number`th call of a layer in a batch, counted from 0."""

    layer: str
    number: int


class Replay:
    """One batch on its way through the model, with the weights that it has at each moment."""

    def __init__(self, model: nn.Module, trace: Trace, batch: Inputs) -> None:
        self.trace = trace
        self.position = 0
        self._model = model
        self._calls: Counter[str] = Counter()
        self._live = {
            value: tensor.clone()
            for value, tensor in zip(trace.inputs, tensors(batch), strict=True)
        }

    @property
    def step(self) -> Step:
        """The step that runs next."""
        return self.trace.steps[self.position]

    def __getitem__(self, value: Value) -> Tensor:
        if value in self.trace.state:
            module, name = self.trace.state[value]
            return own_tensors(self._model.get_submodule(module))[name]
        if value in self.trace.constants:
            return self.trace.constants[value]
        return self._live[value]

    def __setitem__(self, value: Value, tensor: Tensor) -> None:
        self._live[value] = tensor

    def run_until(self, layers: Collection[str]) -> LayerCall | None:
        """Stop before the next call of one of these layers. Return None at the end."""
        while self.position < len(self.trace.steps):
            step = self.step
            if step.operation is None and step.module in layers:
                return LayerCall(step.module, self._calls[step.module])
            self.run_step()
        return None

    def run_step(self) -> None:
        step = self.step
        args, kwargs = pytree.tree_map_only(Value, self.__getitem__, (step.args, step.kwargs))
        if step.operation is None:
            self._calls[step.module] += 1
            # The trace has the operations of the layer's hooks as steps of their own.
            outputs = self._run_layer(self._model.get_submodule(step.module), args, kwargs)
        elif step.name == "lift_fresh":  # Later steps may write into a new tensor.
            outputs = torch.clone(*args)
        else:
            outputs = step.operation(*args, **kwargs)
        self._live.update(zip(step.outputs, tensors(outputs), strict=True))
        for value in step.inputs:
            if self.trace.users[value][-1] == self.position:
                self._live.pop(value, None)
        self.position += 1

    def _run_layer(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        """Leave zeros at the padding, which is often half of a batch of texts."""
        real = None
        if len(args) == 1 and LayerMatrix(layer).channel_axis == -1:
            real = self.trace.padding.real_positions(args[0])
        if real is None:
            return layer.forward(*args, **kwargs)
        values = layer.forward(args[0][real])
        return values.new_zeros(*real.shape, values.shape[-1]).index_put_((real,), values)
