"""How channels pass through each operation. One that is not known here freezes all it touches."""

import re
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn

from runner.compression.attached.resizing import NORM_SIZES, size_attribute
from runner.compression.slimming import rearranging
from runner.compression.slimming.flow import Flow, place_of, repeated
from runner.compression.slimming.ties import Axes
from runner.compression.slimming.trace import Step, Trace, Value

Rule = Callable[[Flow, Step], None]
_SPATIAL = re.compile(r"_?(?:(?:adaptive_)?(?:max|avg)_pool|upsample_\w+?)([123])d\w*")


def follow(model: nn.Module, trace: Trace) -> Flow:
    """Follow the channels of the model's tensors through every step."""
    flow = Flow(model, trace)
    for step in trace.steps:
        rule_for(step)(flow, step)
    flow.freeze(trace.outputs, "they are the model's outputs")
    return flow


def rule_for(step: Step) -> Rule:
    if step.operation is None:
        return Flow.through_layer
    if step.operation.namespace != "aten":
        return _unknown
    if step.name in _RULES:
        return _RULES[step.name]
    if _SPATIAL.fullmatch(step.name):
        return _spatial
    if torch.Tag.pointwise in step.operation.tags:
        return _elementwise
    return _unknown


def _unknown(flow: Flow, step: Step) -> None:
    flow.freeze(step.inputs, f"they reach {place_of(step)}, which slimming can't follow")


def _reads_no_values(flow: Flow, step: Step) -> None:
    """`x.new_zeros(...)` and its like take only a type and a device from `x`."""


def _unchanged(flow: Flow, step: Step) -> None:
    flow[step.outputs[0]] = flow[step.inputs[0]]


def _elementwise(flow: Flow, step: Step) -> None:
    operands = [(value.shape, flow[value]) for value in step.inputs]
    for output in step.outputs:
        flow[output] = _broadcast(flow, step, operands, output.shape)


def _broadcast(
    flow: Flow, step: Step, operands: Sequence[tuple[Sequence[int], Axes]], shape: Sequence[int]
) -> Axes:
    """Tie the axes that broadcasting to `shape` lines up. Each operand comes with its shape."""
    result: Axes = []
    for axis in range(-len(shape), 0):
        full = [axes[axis] for sizes, axes in operands if len(sizes) >= -axis and sizes[axis] > 1]
        result.append(flow.ties.join(full, place_of(step)))
    return result


def _mix(flow: Flow, step: Step, mixed: Iterable[int]) -> Axes:
    """Freeze the axes on which the first input's values affect each other. Return its axes."""
    axes = flow[step.inputs[0]]
    reason = f"{place_of(step)} mixes them"
    flow.freeze(step.inputs[1:], reason)
    for axis in mixed if axes else ():
        flow.ties.freeze(axes[axis], reason)
        axes[axis] = None
    return axes


def _along_axes(flow: Flow, step: Step) -> None:
    """Follow a reduction, or an operation such as `softmax` that works along some axes."""
    rank = len(step.inputs[0].shape)
    given = step.argument("dim")
    if given is None:
        given = step.argument("dims")
    if isinstance(given, int):
        given = [given]
    mixed = {axis % max(rank, 1) for axis in given or range(rank)}
    axes = _mix(flow, step, mixed)
    for output in step.outputs:
        if len(output.shape) == rank:
            flow[output] = axes
        elif len(output.shape) == rank - len(mixed):
            flow[output] = [numbers for axis, numbers in enumerate(axes) if axis not in mixed]


def _extremum(flow: Flow, step: Step) -> None:
    """`max` and `min` compare two tensors, or reduce one."""
    rule = _elementwise if len(step.inputs) == 2 else _along_axes
    rule(flow, step)


def _spatial(flow: Flow, step: Step) -> None:
    match = _SPATIAL.fullmatch(step.name)
    assert match is not None
    axes = _mix(flow, step, range(-int(match[1]), 0))
    for output in step.outputs:
        flow[output] = axes


def _pad(flow: Flow, step: Step) -> None:
    padded = {-1 - place // 2 for place, amount in enumerate(step.args[1]) if amount}
    flow[step.outputs[0]] = _mix(flow, step, padded)


def _per_channel(flow: Flow, step: Step, axis: int = 1) -> None:
    """Follow a norm or a `prelu`, whose other inputs hold one number for each channel."""
    source, *vectors = step.inputs
    axes = flow[source]
    if len(axes) > 1 or axis == -1:
        own = [flow[vector][0] for vector in vectors if vector.shape == (source.shape[axis],)]
        axes[axis] = flow.ties.join([axes[axis], *own], place_of(step))
        module = flow.model.get_submodule(step.module)
        sizes = [
            name for name in NORM_SIZES if size_attribute(module, name) == (source.shape[axis],)
        ]
        flow.shrinks_with(step.module, sizes, axes[axis])
    flow[step.outputs[0]] = axes


def _group_norm(flow: Flow, step: Step) -> None:
    """Whole groups go, which leaves the others' statistics as they are."""
    groups = step.argument("num_groups")
    channels = flow[step.inputs[0]][1]
    _per_channel(flow, step)
    if groups == 1:
        flow.ties.mark(channels, "normalized")
    elif channels is not None:
        flow.ties.join(list(channels.reshape(groups, -1).T), place_of(step))
        flow.shrinks_with(step.module, ["num_groups"], channels)


def _layer_norm(flow: Flow, step: Step) -> None:
    rank = len(step.argument("normalized_shape"))
    if rank > 1:
        flow[step.outputs[0]] = _mix(flow, step, range(-rank, 0))
        return
    _per_channel(flow, step, axis=-1)
    flow.ties.mark(flow[step.outputs[0]][-1], "normalized")


def _matmul(flow: Flow, step: Step) -> None:
    """Only the leading axes stay free, which in attention hold the heads."""
    if any(len(value.shape) < 2 for value in step.inputs):
        _unknown(flow, step)
        return
    _batched(flow, step, [(value, flow[value]) for value in step.inputs])


def _attention(flow: Flow, step: Step) -> None:
    operands = [(value, flow[value]) for value in step.inputs]
    if step.argument("enable_gqa"):
        query = step.inputs[0]
        for value, axes in operands[1:3]:
            axes[-3] = repeated(axes[-3], query.shape[-3] // value.shape[-3])
    _batched(flow, step, operands)


def _batched(flow: Flow, step: Step, operands: list[tuple[Value, Axes]]) -> None:
    for _, axes in operands:
        for numbers in axes[-2:]:
            flow.ties.freeze(numbers, f"{place_of(step)} mixes them")
    output = step.outputs[0]
    leading = [(value.shape[:-2], axes[:-2]) for value, axes in operands]
    heads = _broadcast(flow, step, leading, output.shape[:-2])
    for numbers in heads:
        flow.ties.mark(numbers, "heads")
    flow[output] = [*heads, None, None]


def _einsum(flow: Flow, step: Step) -> None:
    """An axis stays free if every operand has it, and so does the result."""
    equation = step.argument("equation").replace(" ", "")
    terms, arrow, result = equation.partition("->")
    if "." in equation or not arrow:
        _unknown(flow, step)
        return
    by_letter: dict[str, Axes] = {}
    for letters, value in zip(terms.split(","), step.inputs, strict=True):
        for letter, numbers in zip(letters, flow[value], strict=True):
            by_letter.setdefault(letter, []).append(numbers)
    joined = {}
    for letter, axes in by_letter.items():
        if letter in result and all(term.count(letter) == 1 for term in terms.split(",")):
            joined[letter] = flow.ties.join(axes, place_of(step))
            if len(axes) > 1:
                flow.ties.mark(joined[letter], "heads")
        else:
            for numbers in axes:
                flow.ties.freeze(numbers, f"{place_of(step)} mixes them")
    flow[step.outputs[0]] = [joined.get(letter) for letter in result]


_NAMES: dict[Rule, str] = {
    _reads_no_values: "new_empty new_full new_ones new_zeros",
    _unchanged: (
        "_to_copy alias alpha_dropout celu clone contiguous detach dropout elu empty_like "
        "feature_alpha_dropout feature_dropout full_like gelu hardshrink hardsigmoid hardswish "
        "hardtanh leaky_relu lift_fresh log_sigmoid mish ones_like rand_like randn_like relu6 "
        "rrelu selu silu softplus softshrink threshold to type_as zeros_like"
    ),
    _elementwise: "clamp clip copy masked_fill multiply divide rsub square subtract where",
    _along_axes: (
        "amax amin argmax argmin cumsum flip index_select linalg_vector_norm log_softmax logsumexp "
        "mean norm prod roll softmax std std_mean sum var var_mean"
    ),
    _extremum: "max min",
    _pad: "pad constant_pad_nd",
    _per_channel: "batch_norm instance_norm prelu",
    _group_norm: "group_norm",
    _layer_norm: "layer_norm rms_norm",
    _matmul: "baddbmm bmm matmul",
    _attention: "scaled_dot_product_attention",
    _einsum: "einsum",
    rearranging.reshape: "flatten reshape reshape_as squeeze unflatten unsqueeze view view_as",
    rearranging.permute: "mT moveaxis movedim numpy_T permute swapaxes swapdims t transpose",
    rearranging.resize: "broadcast_to expand expand_as narrow repeat slice",
    rearranging.repeat_interleave: "repeat_interleave",
    rearranging.select: "select unbind",
    rearranging.index: "index",
    rearranging.split: "chunk glu split split_with_sizes tensor_split",
    rearranging.concatenate: "cat concat concatenate",
    rearranging.stack: "stack",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
