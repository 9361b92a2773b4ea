"""Trace a model for one sample, with a bound on each axis that is free."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from runner.plugin_api import Inputs, Signature, call_arguments, replace_tensors, tensors

# The model's attribute in `_Positional`, which begins the name of each traced module and weight.
ROOT_NAME = "model"
# ExecuTorch plans its memory for the largest size of each axis, so each needs a bound.
_HEADROOM = 2
_LEAST_TOKEN_BOUND = 512

# By the input's index and the axis.
Bounds = Mapping[tuple[int, int], int]


class _Positional(nn.Module):
    """Takes tensors one by one and returns a list, whatever containers the model uses."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.model = model
        self.arguments = call_arguments(example)

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        args, kwargs = replace_tensors(self.arguments, inputs)
        return tensors(self.model(*args, **kwargs))


def axis_bounds(example: Inputs, signature: Signature) -> Bounds:
    """Choose the largest size of each free axis, from the sizes that the data has."""
    batches = [tensors(batch) for batch in (example, *signature.checks)]
    bounds = {}
    for index, axis in sorted(signature.required | signature.optional):
        bound = _HEADROOM * max(batch[index].shape[axis] for batch in batches)
        tensor = batches[0][index]
        if tensor.ndim == 2 and not tensor.is_floating_point():
            bound = max(bound, _LEAST_TOKEN_BOUND)
        bounds[index, axis] = bound
    return bounds


def trace_float(
    model: nn.Module, example: Inputs, sample: Sequence[Tensor], bounds: Bounds
) -> fx.GraphModule:
    """Return a graph of ATen operators, of which none writes into a tensor."""
    program = trace(_Positional(model, example).eval(), sample, bounds)
    traced = program.run_decompositions({}).module(check_guards=False)
    assert isinstance(traced, fx.GraphModule)
    return traced


def trace(module: nn.Module, sample: Sequence[Tensor], bounds: Bounds) -> ExportedProgram:
    """Export a module. The trace may narrow the range of a free axis, or fix its size."""
    inputs = tuple(tensor.clone() for tensor in sample)
    shapes: Any = torch.export.ShapesCollection()
    for index, tensor in enumerate(inputs):
        own = {axis: bound for (owner, axis), bound in bounds.items() if owner == index}
        shapes[tensor] = {axis: Dim.AUTO(max=bound) for axis, bound in own.items()}
    return torch.export.export(module, inputs, dynamic_shapes=shapes)


def axis_ranges(program: ExportedProgram, bounds: Bounds) -> dict[tuple[int, int], range]:
    """Return the sizes that the trace holds for, on each axis that was to be free."""
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    inputs = [nodes[str(name)].meta["val"] for name in program.graph_signature.user_inputs]
    ranges = {}
    for index, axis in bounds:
        size = inputs[index].shape[axis]
        if isinstance(size, int):
            ranges[index, axis] = range(size, size + 1)
            continue
        valid = size.node.shape_env.bound_sympy(size.node.expr)
        # torch assumes a size of 2 at least, but what it traces for that holds for 1.
        least = 1 if valid.lower <= 2 else int(valid.lower)
        ranges[index, axis] = range(least, int(valid.upper) + 1)
    return ranges
