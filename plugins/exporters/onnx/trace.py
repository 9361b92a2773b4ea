"""Trace a model to a float graph without weights, so that one trace serves several exports."""

from functools import partial

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, nn

from runner.plugin_api import (
    Inputs,
    Signature,
    UserError,
    call_arguments,
    leaves_and_structure,
    replace_tensors,
    silence_libraries,
    tensors,
)

from .attention import simplify_attention
from .axes import dynamic_shapes, fix_narrowed_axes, name_axes
from .cache import CacheLayout
from .failures import explain_failure
from .graph import serialize

OPSET = 21
# The metadata in which torch lists, for each node, the modules whose `forward` made it.
SCOPES_KEY = "pkg.torch.onnx.name_scopes"
# The model's attribute in `_FlatModel`, which begins the name of each traced module and weight.
ROOT_NAME = "model"

_PLAIN_TYPES = (bool, int, float, str, tuple)


class _FlatModel(nn.Module):
    """Takes and returns lists of tensors, whatever containers the model uses."""

    def __init__(self, model: nn.Module, example: Inputs, cache: CacheLayout | None) -> None:
        super().__init__()
        self.model = model
        self.cached_call = cache and partial(cache.call, model, example)
        self.arguments_from = partial(replace_tensors, call_arguments(example))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        if self.cached_call:
            return self.cached_call(inputs)
        args, kwargs = self.arguments_from(inputs)
        return tensors(self.model(*args, **kwargs))


def trace_key(model: nn.Module, example: Inputs, signature: Signature) -> object:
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
    constants = [None if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves]
    inputs = []
    for tensor, batch_axis in zip(tensors(leaves), signature.batch, strict=True):
        sizes = [size for axis, size in enumerate(tensor.shape) if axis != batch_axis]
        inputs.append((batch_axis, sizes, tensor.dtype))
    return modules, weights, structure, constants, inputs, signature.required, signature.optional


def trace(
    model: nn.Module, example: Inputs, signature: Signature, cache: CacheLayout | None = None
) -> bytes:
    """Export to a serialized model, whose parameters and buffers are inputs after the real ones."""
    inputs = list(map(_tracing_input, tensors(example), signature.batch))
    if cache is not None:
        inputs = cache.traced_inputs(inputs)
        signature = cache.traced_signature(signature)
    with silence_libraries():
        from onnxscript.optimizer import optimize

        try:
            program = torch.onnx.export(
                _FlatModel(model, example, cache).eval(),
                (inputs,),
                dynamic_shapes=(dynamic_shapes(signature),),
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise UserError(explain_failure(error, model)) from error
        assert program is not None
        traced = program.model
        # The optimizer would fold weights into each other, and they would lose their names.
        for name in _named_weights(model):
            if name in traced.graph.initializers:
                value = traced.graph.initializers.pop(name)
                value.const_value = None
                traced.graph.inputs.append(value)
        optimize(traced)
    simplify_attention(traced)
    assert program.exported_program is not None
    fix_narrowed_axes(traced.graph, program.exported_program.range_constraints, signature, example)
    name_axes(traced.graph, signature)
    if cache is not None:
        cache.make_optional(traced, example)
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


def _named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Collect every parameter and buffer, under each name that the graph may use for it."""
    return {
        **dict(model.named_parameters(ROOT_NAME, remove_duplicate=False)),
        **dict(model.named_buffers(ROOT_NAME, remove_duplicate=False)),
    }


def _tracing_input(x: Tensor, batch_axis: int | None) -> Tensor:
    """Copy `x`, and repeat a single sample: torch.export takes a size of 1 for a constant."""
    if batch_axis is not None and x.shape[batch_axis] == 1:
        return torch.cat([x, x], batch_axis)
    return x.clone()
