"""Write a graph as one file or with its weights beside it, and split off an encoder."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx.utils import Extractor

from .graph import serialize

# A protocol buffer holds 2 GiB. This leaves room for the nodes.
_MOST_BYTES_INSIDE = 2**31 - 2**26


def is_too_large(model: ir.Model) -> bool:
    """Tell whether the weights need a file of their own."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    return sum(tensor.nbytes for tensor in tensors if tensor is not None) > _MOST_BYTES_INSIDE


def save(model: ir.Model, path: Path, *, shares_weights: bool = False) -> None:
    """Write `path`; with many weights, or ones that other graphs share, also `path.data`."""
    if shares_weights or is_too_large(model):
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
    else:
        path.write_bytes(serialize(model))


def part_paths(path: Path) -> tuple[Path, Path]:
    """Name the encoder's and the decoder's graph, beside the whole one."""
    return path.with_suffix(f".encoder{path.suffix}"), path.with_suffix(f".decoder{path.suffix}")


def save_parts(path: Path, decoder_inputs: set[str]) -> None:
    """Cut the saved graph in two, which use its file of weights.

    The encoder gets all that does not depend on the decoder's inputs, so also the keys and values
    that the decoder attends to. Its outputs are the decoder's other inputs, by name.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False))
    graph = model.graph
    inputs = [value.name for value in graph.input]
    in_decoder = set(decoder_inputs)
    in_encoder = set(inputs) - in_decoder
    crossing: dict[str, None] = {}
    for node in graph.node:
        if not in_decoder.isdisjoint(node.input):
            in_decoder.update(node.output)
            crossing |= dict.fromkeys(name for name in node.input if name in in_encoder)
        elif not in_encoder.isdisjoint(node.input):
            in_encoder.update(node.output)

    extractor = Extractor(model)
    encoder = extractor.extract_model(
        [name for name in inputs if name not in decoder_inputs],
        [name for name in crossing if name not in inputs],
    )
    decoder = extractor.extract_model(
        [*(name for name in inputs if name in decoder_inputs), *crossing],
        [value.name for value in graph.output],
    )
    for part, part_path in zip((encoder, decoder), part_paths(path), strict=True):
        part.producer_name = model.producer_name
        part_path.write_bytes(part.SerializeToString(deterministic=True))
