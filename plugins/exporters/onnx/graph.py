"""Add nodes to an ONNX graph, read its structure, and prepare it for writing."""

import re
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import (
    ClearMetadataAndDocStringPass,
    DeduplicateInitializersPass,
    RemoveUnusedNodesPass,
)

from runner.plugin_api import silence_libraries

Array = NDArray[Any]
Operand = ir.Value | Array | np.generic | None

_LAYER_TAG = re.compile(r"#(\d+)#")


class Builder:
    """Appends nodes in any order; `sort_and_prune` sorts them.

    One counter numbers all new nodes and constants, so the order of calls shows in the file.

    Attributes:
        layer_index: goes into the names of new nodes. onnxruntime builds a fused node's name from
            those that it replaces, so `layer_indices` can tell which layer a kernel serves.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.layer_index: int | None = None
        self._numbers = count()
        self._shared: dict[object, ir.Value] = {}

    def new_name(self) -> str:
        number = next(self._numbers)
        if self.layer_index is None:
            return f"_{number}"
        return f"#{self.layer_index}#_{number}"

    def constant(self, array: Array | np.generic, name: str = "") -> ir.Value:
        """Add an initializer, whose name begins with `name`."""
        tensor = ir.Tensor(np.asarray(array, order="C"))
        value = ir.val(f"{name}_{next(self._numbers)}", const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def shared_constant(self, array: Array) -> ir.Value:
        """Add an initializer, unless an earlier call has added an equal one."""
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._shared or not self._shared[key].is_initializer():
            self._shared[key] = self.constant(array)
        return self._shared[key]

    def node(
        self, op_type: str, *operands: Operand, outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        """Append a node. Operands that are arrays become initializers."""
        inputs = [self._as_input(item) for item in operands]
        results = [ir.Value(name=self.new_name()) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, outputs=results, name=self.new_name())
        self.graph.append(node)
        return node

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """Append a node, and return its output."""
        return self.node(op_type, *operands, **attributes).outputs[0]

    def cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        onnx_type = ir.DataType.from_numpy(np.dtype(dtype))
        return self.op("Cast", value, to=onnx_type.value)

    def reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self.op("Reshape", value, int64(*shape))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let everything that reads `old` read `new`, which inherits a shape if it has none."""
        if new.shape is None:
            new.type = old.type
            new.shape = old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def _as_input(self, item: Operand) -> ir.Value | None:
        if item is None or isinstance(item, ir.Value):
            return item
        return self.constant(item)


class BodyBuilder(Builder):
    """Appends nodes to a loop's body. Names and constants come from the graph around it."""

    def __init__(self, outer: Builder) -> None:
        super().__init__(ir.Graph([], [], nodes=[], name=outer.new_name()))
        self._outer = outer

    def new_name(self) -> str:
        return self._outer.new_name()

    def constant(self, array: Array | np.generic, name: str = "") -> ir.Value:
        return self._outer.constant(array, name)

    def add_input(self, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        value = ir.val(self.new_name(), dtype)
        self.graph.inputs.append(value)
        return value

    def add_output(self, value: ir.Value) -> None:
        value.dtype = ir.DataType.FLOAT
        self.graph.outputs.append(value)


def int64(*numbers: int) -> Array:
    return np.array(numbers, np.int64)


def layer_indices(node_name: str) -> set[int]:
    """Read from a node's name which layers it serves. See `Builder.layer_index`."""
    return {int(number) for number in _LAYER_TAG.findall(node_name)}


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """Return an input that the node must have."""
    value = node.inputs[index]
    assert value is not None
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    if index >= len(node.inputs):
        return None
    return node.inputs[index]


def constant_array(value: ir.Value | None) -> Array | None:
    """Return the content of a constant, or None for anything else."""
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()


def only_reader(value: ir.Value) -> ir.Node | None:
    """Return the node that reads a value's elements, or None unless there is exactly one."""
    readers = [use.node for use in value.uses() if use.node.op_type != "Shape"]
    if len(readers) != 1 or value.is_graph_output():
        return None
    return readers[0]


def sort_and_prune(model: ir.Model) -> None:
    """Sort the nodes topologically, and remove those that no output needs."""
    model.graph.sort()
    RemoveUnusedNodesPass()(model)


def finalize(model: ir.Model, output_names: list[str]) -> None:
    """Merge small constants, drop metadata, shorten inner names and name the outputs, in place."""
    # Only shapes and scalars: onnxruntime makes no MatMulNBits of scales that layers share.
    with silence_libraries():
        DeduplicateInitializersPass(size_limit=4)(model)
    _clear_metadata(model)
    _shorten_names(model.graph)

    input_names = {value.name for value in model.graph.inputs}
    for value, name in zip(model.graph.outputs, output_names, strict=True):
        if name in input_names:
            name = f"output_{name}"
        value.name = name


def serialize(model: ir.Model) -> bytes:
    data: bytes = ir.to_proto(model).SerializeToString(deterministic=True)
    return data


def _clear_metadata(model: ir.Model) -> None:
    """Remove what the trace recorded about its origin, such as source paths."""
    graph = model.graph
    ClearMetadataAndDocStringPass()(model)
    model.metadata_props.clear()
    graph.metadata_props.clear()
    model.producer_name = "shrink-runner"
    model.producer_version = None
    for value in [*graph.inputs, *graph.initializers.values()]:
        value.metadata_props.clear()
    for node in graph.all_nodes():
        for value in node.outputs:
            value.metadata_props.clear()


def _shorten_names(graph: ir.Graph) -> None:
    """Name each value after its node's position. Only nodes that serve a layer keep a name."""
    for position, node in enumerate(graph.all_nodes()):
        tags = [f"#{index}#{position}" for index in layer_indices(node.name or "")]
        node.name = "".join(tags) or None
        for index, value in enumerate(node.outputs):
            if not value.name:
                continue
            if index == 0:
                value.name = f"v{position}"
            else:
                value.name = f"v{position}_{index}"
