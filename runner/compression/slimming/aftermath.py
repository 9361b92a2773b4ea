"""Find what directly follows a layer: a batch norm, and the sum with a skip connection."""

import attrs
import torch
from torch import Tensor

from runner.compression.slimming.replay import Replay
from runner.compression.slimming.trace import Step, Trace, Value

# A channel that its norm scales by much less than the others gets less of a correction, because
# its weights would have to grow by as much.
_FAINT_SCALE = 0.05


@attrs.frozen
class Aftermath:
    """What a layer's output goes into.

    Attributes:
        norm: a batch norm that only this layer feeds. Its mean can stand in for the layer's bias.
        skip: what the result is added to, if that is known by the time the layer runs.
    """

    norm: Step | None
    skip: Value | None

    def skip_gain(self, replay: Replay) -> Tensor | float:
        """Return by how much each of the layer's outputs must move, to move the sum by 1."""
        if self.norm is None:
            return 1.0
        variance = replay[self.norm.argument("running_var")].detach().float()
        deviation: Tensor = (variance + self.norm.argument("eps")).sqrt()
        if self.norm.argument("weight") is None:
            return deviation
        scale = replay[self.norm.argument("weight")].detach().float()
        floor = _FAINT_SCALE * scale.square().mean() + torch.finfo().tiny
        return deviation * scale / (scale.square() + floor)


def aftermath_of(trace: Trace, position: int, channel_axis: int) -> Aftermath:
    """Follow the output of the layer at `position`, as long as only one step reads it."""
    norm = None
    (value,) = trace.steps[position].outputs
    while True:
        users = trace.users.get(value, [])
        if len(users) != 1 or users[0] == len(trace.steps):
            return Aftermath(norm, None)
        step = trace.steps[users[0]]
        if step.name == "add":
            return Aftermath(norm, _skip(trace, position, step, value))
        if norm is None and _has_own_mean(trace, step) and len(value.shape) + channel_axis == 1:
            norm = step
        elif step.name != "dropout":
            return Aftermath(norm, None)
        value = step.outputs[0]


def _has_own_mean(trace: Trace, step: Step) -> bool:
    if step.name != "batch_norm" or step.argument("training"):
        return False
    mean = step.argument("running_mean")
    tensors_are_state = all(value in trace.state for value in step.inputs[1:])
    return tensors_are_state and len(trace.users[mean]) == 1


def _skip(trace: Trace, position: int, addition: Step, value: Value) -> Value | None:
    if len(addition.inputs) != 2 or addition.argument("alpha") != 1:
        return None
    (other,) = (operand for operand in addition.inputs if operand is not value)
    is_later = any(other in step.outputs for step in trace.steps[position:])
    if is_later or other.shape != value.shape:
        return None
    return other
