"""Say which forms OpenVINO has no kernel for, and report what it made of each module."""

from typing import Any

import attrs

from runner.plugin_api import ExportReport, PackedInput, PackedWeight

from ..onnx.exporter import OnnxGraph
from ..onnx.graph import layer_indices
from ..onnx.layers import GraphLayer
from ..onnx.lowering import IntegerWeight
from ..onnx.report import reasons_without_layer

_WEIGHTED = {"Convolution", "Deconvolution", "FullyConnected", "MatMul", "Gather"}
_CODE_TYPES = {"u4", "i4", "u8", "i8"}
_DECODED = "so it loads the same values as float32"
_ROUNDS_INPUTS = (
    "On a CPU with VNNI, OpenVINO may round the float inputs of a linear layer with packed weights "
    "to 8 bits, in groups."
)


@attrs.frozen
class LayerKernel:
    """A node of the compiled graph, with the types of the input and the weight that it reads."""

    op_type: str
    input_type: str
    weight_type: str

    @property
    def reads_codes(self) -> bool:
        return self.weight_type in _CODE_TYPES

    @property
    def is_integer(self) -> bool:
        return self.reads_codes and self.input_type in _CODE_TYPES

    @property
    def may_round_inputs(self) -> bool:
        return self.op_type == "FullyConnected" and self.reads_codes and not self.is_integer

    def __str__(self) -> str:
        if self.op_type == "Gather":
            return self.op_type
        return f"{self.op_type}({self.input_type}*{self.weight_type})"


def layer_kernels(compiled: Any) -> dict[int, LayerKernel]:
    """Find, by the index of a layer, the node that applies its weight in the compiled model."""
    kernels: dict[int, LayerKernel] = {}
    for node in compiled.get_runtime_model().get_ordered_ops():
        facts = node.get_rt_info()
        op_type = facts["layerType"].astype(str)
        if op_type not in _WEIGHTED:
            continue
        types = [value.get_element_type().get_type_name() for value in node.input_values()[:2]]
        if op_type == "Gather":
            types.reverse()
        kernel = LayerKernel(op_type, *types)
        # A fused node lists all that it replaces, and the layer's own node comes first.
        own_name = facts["originalLayersNames"].astype(str).split(",")[0]
        for index in layer_indices(own_name):
            if index not in kernels or kernel.reads_codes:
                kernels[index] = kernel
    return kernels


def no_kernel_reason(
    kind: str, weight: PackedWeight, packed_input: PackedInput | None
) -> str | None:
    """Say why no kernel of OpenVINO's reads the codes of a layer of this `kind`, or return None."""
    has_8_bit_inputs = packed_input is not None and packed_input.kind in ("static", "token")
    if weight.codes is None:
        if weight.mask is None:
            return None
        return f"OpenVINO has no kernel for sparse floats, {_DECODED}"
    if weight.table is not None and (weight.table.is_floating_point() or not has_8_bit_inputs):
        return f"OpenVINO has no kernel for palettes or signs, {_DECODED}"
    if kind in ("transposed convolution", "recurrent"):
        return f"OpenVINO gets no integer form of a {kind} layer, {_DECODED}"
    if kind == "convolution":
        is_grouped = weight.scale is not None and weight.scale.shape[1] > 1
        if is_grouped or not has_8_bit_inputs:
            return (
                "OpenVINO's integer convolution needs static 8-bit inputs and one scale per "
                f"channel, {_DECODED}"
            )
    return None


def build_report(graph: OnnxGraph, kernels: dict[int, LayerKernel], error: float) -> ExportReport:
    """Name each module's kernels, and say why a module computes in float."""
    names: dict[str, list[str]] = {}
    unfused: dict[str, str] = {}
    for index, layer in enumerate(graph.layers):
        kernel = kernels.get(index)
        names.setdefault(layer.module, []).append(str(kernel or layer.node.op_type))
        is_packed = kernel is not None and kernel.reads_codes
        is_integer = kernel is not None and kernel.is_integer
        if not is_packed or (layer.input is not None and not is_integer):
            unfused.setdefault(layer.module, _float_reason(layer))

    notes = graph.notes
    if any(kernel.may_round_inputs for kernel in kernels.values()):
        notes = [*notes, _ROUNDS_INPUTS]
    return ExportReport(
        kernels={module: "+".join(dict.fromkeys(found)) for module, found in names.items()},
        unfused=unfused | reasons_without_layer(graph.weights, names),
        notes=notes,
        error=error,
    )


def _float_reason(layer: GraphLayer) -> str:
    if layer.float_reason is not None:
        return layer.float_reason
    weight = layer.weight
    kind = {"Conv": "convolution", "ConvTranspose": "transposed convolution"}
    reason = no_kernel_reason(kind.get(layer.node.op_type, "linear"), weight.packed, layer.input)
    if reason is not None:
        return reason
    if layer.input is None:
        return "OpenVINO decodes its weight when the file loads"
    if layer.input.kind not in ("static", "token"):
        return "OpenVINO's integer kernels need static 8-bit inputs, or a scale for each token"
    if weight.grouped:
        return "integer kernels take one scale per channel, not per group"
    if IntegerWeight(layer).zero_point.any():
        return "OpenVINO's integer kernels need symmetric weights"
    return "OpenVINO did not fuse it"
