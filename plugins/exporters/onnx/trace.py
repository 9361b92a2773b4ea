"""Trace a model to a float graph without weights, so that one trace serves several exports."""

import inspect
import textwrap
from collections.abc import Mapping
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from runner.plugin_api import (
    Inputs,
    UserError,
    call_arguments,
    leaves_and_structure,
    replace_tensors,
    tensor_paths,
    tensors,
)

from .graph import serialize
from .quiet import silence_libraries

OPSET = 21
# The metadata in which torch lists, for each node, the modules whose `forward` made it.
SCOPES_KEY = "pkg.torch.onnx.name_scopes"
# The model's attribute in `_FlatModel`, which begins the name of each traced module and weight.
ROOT_NAME = "model"

_PLAIN_TYPES = (bool, int, float, str, tuple)


class _FlatModel(nn.Module):
    """Takes and returns lists of tensors, whatever containers the model uses."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.model = model
        self.arguments_from = partial(replace_tensors, call_arguments(example))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        args, kwargs = self.arguments_from(inputs)
        return tensors(self.model(*args, **kwargs))


def trace_key(model: nn.Module, example: Inputs) -> object:
    """Describe what a trace depends on. The values of parameters and buffers are not part of it."""
    modules = []
    for name, module in model.named_modules(remove_duplicate=False):
        attributes = vars(module).items()
        settings = [(key, value) for key, value in attributes if isinstance(value, _PLAIN_TYPES)]
        modules.append((name, type(module), repr(settings)))

    # Tied weights all go by their first name.
    first_names: dict[int, str] = {}
    weights = []
    for name, tensor in _named_weights(model).items():
        first_name = first_names.setdefault(id(tensor), name)
        weights.append((first_name, tensor.shape, tensor.dtype))

    leaves, structure = leaves_and_structure(call_arguments(example))
    inputs: list[object] = []
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            inputs.append((leaf.shape[1:], leaf.dtype))
        else:
            inputs.append(repr(leaf))
    return modules, weights, structure, inputs


def trace(model: nn.Module, example: Inputs) -> bytes:
    """Export to a serialized model, whose parameters and buffers are inputs after the real ones."""
    inputs = [_tracing_input(x) for x in tensors(example)]
    with silence_libraries():
        from onnxscript.optimizer import optimize

        try:
            program = torch.onnx.export(
                _FlatModel(model, example).eval(),
                (inputs,),
                dynamic_shapes=([_free_axes(x) for x in inputs],),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(
                "torch can't export the model to ONNX with a free batch size: "
                f"{_root_cause(error)} Change that part of its forward, or deploy the packed file."
            ) from error
        assert program is not None
        traced = program.model
        # The optimizer would fold weights into each other, and they would lose their names.
        for name in _named_weights(model):
            if name in traced.graph.initializers:
                value = traced.graph.initializers.pop(name)
                value.const_value = None
                traced.graph.inputs.append(value)
        optimize(traced)
    _name_axes(traced.graph, len(inputs))
    return serialize(traced)


def bind_weights(traced: bytes, model: nn.Module) -> tuple[ir.Model, dict[int, ir.Value]]:
    """Load a trace with the model's weights. Return it, and its initializers by tensor `id`."""
    bound = ir.from_proto(onnx.load_model_from_string(traced))
    weights = _named_weights(model)
    initializers: dict[int, ir.Value] = {}
    for value in list(bound.graph.inputs):
        tensor = weights.get(value.name or "")
        if tensor is None:
            continue
        bound.graph.inputs.remove(value)
        if id(tensor) in initializers:  # a tied weight
            value.replace_all_uses_with(initializers[id(tensor)])
            continue
        value.const_value = ir.Tensor(tensor.detach().contiguous().numpy())
        bound.graph.register_initializer(value)
        initializers[id(tensor)] = value
    return bound, initializers


def input_names(model: nn.Module, example: Inputs) -> list[str]:
    """Name the inputs: a mapping's keys, `input` for a lone tensor, else `forward`'s arguments."""
    args, kwargs = call_arguments(example)
    if kwargs:
        return _tensor_names(kwargs, "input")
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = inspect.signature(model.forward).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind in positional]
    if len(tensors(args)) > 1 and len(args) <= len(names):
        named_args = dict(zip(names, args, strict=False))
        return _tensor_names(named_args, "input")
    return _tensor_names(args, "input")


def output_names(outputs: Any) -> list[str]:
    """Name the outputs: a mapping's keys, `output` for a lone tensor, else `output_0`, ..."""
    return _tensor_names(outputs, "output")


def _tensor_names(tree: Any, stem: str) -> list[str]:
    if isinstance(tree, Mapping):
        return [f"{key}{path}" for key, branch in tree.items() for path in tensor_paths(branch)]
    count = len(tensors(tree))
    if count == 1:
        return [stem]
    return [f"{stem}_{index}" for index in range(count)]


def _named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Collect every parameter and buffer, under each name that the graph may use for it."""
    return {
        **dict(model.named_parameters(ROOT_NAME, remove_duplicate=False)),
        **dict(model.named_buffers(ROOT_NAME, remove_duplicate=False)),
    }


def _tracing_input(x: Tensor) -> Tensor:
    """Copy `x`, and repeat a single row: torch.export takes a size of 1 for a constant."""
    if x.ndim > 0 and len(x) == 1:
        return torch.cat([x, x])
    return x.clone()


def _root_cause(error: BaseException) -> str:
    """Quote the start of the first error, without the pages of advice that torch wraps it in."""
    while error.__cause__ is not None:
        error = error.__cause__
    first_paragraph = str(error).split("\n\n")[0]
    return textwrap.shorten(first_paragraph, 400).rstrip(".") + "."


def _free_axes(x: Tensor) -> dict[int, Any]:
    """Free the batch axis, and the length of token sequences if the model allows it."""
    axes = {}
    if x.ndim > 0:
        axes[0] = torch.export.Dim.DYNAMIC
    if x.ndim == 2 and not x.is_floating_point():
        axes[1] = torch.export.Dim.AUTO
    return axes


def _name_axes(graph: ir.Graph, input_count: int) -> None:
    """Rename torch's symbols for the free axes to `batch` and `sequence`, in the whole graph."""
    names = _axis_names(graph, input_count)
    results = [value for node in graph for value in node.outputs]
    for value in [*graph.inputs, *results]:
        if value.shape is None:
            continue
        sizes: list[int | str | None] = []
        for size in value.shape:
            if isinstance(size, int):
                sizes.append(size)
            else:
                sizes.append(names.get(size.value, size.value))
        value.shape = ir.Shape(sizes)


def _axis_names(graph: ir.Graph, input_count: int) -> dict[str | None, str]:
    names: dict[str | None, str] = {}
    sequences = 0
    for value in graph.inputs[:input_count]:
        for axis, size in enumerate(value.shape or ()):
            if not isinstance(size, ir.SymbolicDim) or size.value in names:
                continue
            if axis == 0:
                names[size.value] = "batch"
                continue
            # Two lengths that the model never ties together must keep separate names.
            sequences += 1
            names[size.value] = "sequence" if sequences == 1 else f"sequence_{sequences}"
    return names
