"""The float graph of a model, without its weights, so that one trace serves several exports."""

import inspect
import textwrap
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_unflatten

from runner.plugin_api import Inputs, UserError, arguments, tensors

from .graph import serialize
from .quiet import quiet

OPSET = 21
SCOPES = "pkg.torch.onnx.name_scopes"
ROOT = "model"


class _Flat(nn.Module):
    """Takes and returns plain tensors, whatever containers the model uses."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.model = model
        leaves, self.structure = tree_flatten(arguments(example))
        self.others = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        given = iter(inputs)
        places = range(self.structure.num_leaves)
        leaves = [self.others[i] if i in self.others else next(given) for i in places]
        args, kwargs = tree_unflatten(leaves, self.structure)
        return tensors(self.model(*args, **kwargs))


def state(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, under each name that the graph may use for it."""
    return {
        **dict(model.named_parameters(ROOT, remove_duplicate=False)),
        **dict(model.named_buffers(ROOT, remove_duplicate=False)),
    }


def signature(model: nn.Module, example: Inputs) -> object:
    """What a trace depends on. The values of parameters and buffers are not part of it."""
    plain = (bool, int, float, str, tuple)
    modules = [
        (
            name,
            type(module),
            repr([(k, v) for k, v in vars(module).items() if isinstance(v, plain)]),
        )
        for name, module in model.named_modules(remove_duplicate=False)
    ]
    first: dict[int, str] = {}
    weights = [
        (first.setdefault(id(t), name), t.shape, t.dtype) for name, t in state(model).items()
    ]
    leaves, structure = tree_flatten(arguments(example))
    inputs = [(x.shape[1:], x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves]
    return modules, weights, structure, inputs


def trace(model: nn.Module, example: Inputs) -> bytes:
    """A serialized model in which parameters and buffers are inputs, after the real ones."""
    # torch.export takes a size of 1 for a constant.
    inputs = [torch.cat([x, x]) if x.ndim and len(x) == 1 else x.clone() for x in tensors(example)]
    with quiet():
        from onnxscript.optimizer import optimize

        try:
            program = torch.onnx.export(
                _Flat(model, example).eval(),
                (inputs,),
                dynamic_shapes=([_free_axes(x) for x in inputs],),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(
                f"torch can't export the model to ONNX with a free batch size: {_cause(error)} "
                "Change that part of its forward, or deploy the packed file."
            ) from error
        assert program is not None
        traced = program.model
        # The optimizer would fold weights into each other, and they would lose their names.
        for name in state(model):
            if name in traced.graph.initializers:
                value = traced.graph.initializers.pop(name)
                value.const_value = None
                traced.graph.inputs.append(value)
        optimize(traced)
    _name_axes(traced.graph, len(inputs))
    return serialize(traced)


def bind(traced: bytes, model: nn.Module) -> tuple[ir.Model, dict[int, ir.Value]]:
    """The traced graph with the model's weights, and the initializers by `id` of their tensor."""
    bound = ir.from_proto(onnx.load_model_from_string(traced))
    weights, values = state(model), dict[int, ir.Value]()
    for value in list(bound.graph.inputs):
        if (tensor := weights.get(value.name or "")) is None:
            continue
        bound.graph.inputs.remove(value)
        if id(tensor) in values:
            value.replace_all_uses_with(values[id(tensor)])
            continue
        value.const_value = ir.Tensor(tensor.detach().contiguous().numpy())
        bound.graph.register_initializer(value)
        values[id(tensor)] = value
    return bound, values


def input_names(model: nn.Module, example: Inputs) -> list[str]:
    """Keys of a mapping; `input` for a lone tensor; else the names of `forward`'s arguments."""
    args, kwargs = arguments(example)
    if kwargs:
        return _names(kwargs, "input")
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(tensors(args)) > 1 and len(args) <= len(names):
        return _names(dict(zip(names, args, strict=False)), "input")
    return _names(args, "input")


def output_names(outputs: Any) -> list[str]:
    return _names(outputs, "output")


def _names(tree: Any, stem: str) -> list[str]:
    if not isinstance(tree, Mapping):
        size = len(tensors(tree))
        return [stem] if size == 1 else [f"{stem}_{i}" for i in range(size)]
    return [
        f"{key}{keystr(path)}"
        for key, branch in tree.items()
        for path, leaf in tree_flatten_with_path(branch)[0]
        if isinstance(leaf, Tensor)
    ]


def _cause(error: BaseException) -> str:
    """The start of the first error, without the pages of advice that torch wraps it in."""
    while error.__cause__ is not None:
        error = error.__cause__
    return textwrap.shorten(str(error).split("\n\n")[0], 400).rstrip(".") + "."


def _free_axes(x: Tensor) -> dict[int, Any]:
    axes = {0: torch.export.Dim.DYNAMIC} if x.ndim else {}
    if x.ndim == 2 and not x.is_floating_point():
        axes[1] = torch.export.Dim.AUTO
    return axes


def _name_axes(graph: ir.Graph, inputs: int) -> None:
    names: dict[str | None, str] = {}
    for value in graph.inputs[:inputs]:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim) and size.value not in names:
                # Two lengths that the model never ties together must keep separate names.
                taken = sum(name.startswith("sequence") for name in names.values())
                length = f"sequence_{taken + 1}" if taken else "sequence"
                names[size.value] = length if axis else "batch"
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if value.shape is not None:
            value.shape = ir.Shape(
                [d if isinstance(d, int) else names.get(d.value, d.value) for d in value.shape]
            )
