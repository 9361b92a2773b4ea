"""Convert an ONNX graph to OpenVINO's two files: the graph as XML, and the weights beside it."""

import textwrap
from pathlib import Path
from xml.etree import ElementTree

import onnx_ir as ir

from runner.plugin_api import UserError

from ..onnx.files import is_too_large
from ..onnx.graph import serialize
from .runtime import import_openvino


def write_files(graph: ir.Model, path: Path) -> None:
    """Write `path` and its `.bin`. Nothing is folded, so each weight stays at its own bit width."""
    openvino = import_openvino()
    if is_too_large(graph):
        raise UserError("OpenVINO's converter takes at most 2 GiB of weights. Use exporter=onnx.")
    try:
        model = openvino.Core().read_model(serialize(graph))
    except RuntimeError as error:
        # The lines before the summary locate the failure in OpenVINO's own source.
        cause = textwrap.shorten(str(error).split("Summary:")[-1], 240).rstrip(".")
        raise UserError(
            f"OpenVINO can't convert the model: {cause}. Deploy the ONNX file or the packed one."
        ) from error

    # The reader names a last node after its output, and so drops its layer's tag.
    for value, result in zip(graph.graph.outputs, model.get_results(), strict=True):
        producer = value.producer()
        if producer is not None and producer.name:
            result.input_value(0).get_node().set_friendly_name(producer.name)

    openvino.save_model(model, path, compress_to_fp16=False)
    _compact(path)


def _compact(path: Path) -> None:
    """Halve the XML, which for a small model is a large share of all its bytes.

    This drops the indentation, and the names and shapes of inner tensors. OpenVINO infers the
    shapes again whenever it reads a file.
    """
    tree = ElementTree.parse(path)
    layers = tree.findall("layers/layer")
    results = {layer.get("id") for layer in layers if layer.get("type") == "Result"}
    edges = tree.findall("edges/edge")
    named = {edge.get("from-layer") for edge in edges if edge.get("to-layer") in results}
    for layer in layers:
        for port in layer.findall("input/port"):
            port[:] = []
            port.attrib.pop("precision", None)  # The port that feeds it has that too.
        if layer.get("type") != "Parameter" and layer.get("id") not in named:
            for port in layer.findall("output/port"):
                port[:] = []
                port.attrib.pop("names", None)

    for element in tree.iter():
        element.text = (element.text or "").strip()
        element.tail = None
    tree.write(path, encoding="utf-8", xml_declaration=True)
