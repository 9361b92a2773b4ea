"""Run a file in onnxruntime, with the default settings that a user gets."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import onnxruntime as ort
from torch import Tensor

from runner.plugin_api import Inputs, tensors

from .graph import Array, layer_indices


def load(
    model: bytes | Path, threads: int, options: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    """Start a session on the CPU. The thread count and log level of `options` are overwritten."""
    if options is None:
        options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Fatal only: an error is raised, so it needs no log line.
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def load_and_list_operators(path: Path) -> tuple[ort.InferenceSession, dict[int, list[str]]]:
    """Load a file, and list by layer index the operators that onnxruntime made of each layer."""
    operators: dict[int, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        session = load(path, 1, options)
        graph = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
    for node in _all_nodes(graph):
        for index in layer_indices(node.name):
            operators.setdefault(index, []).append(node.op_type)
    return session, operators


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def as_float32(x: Tensor) -> Tensor:
    """Convert floats to float32, and leave other tensors as they are."""
    if x.is_floating_point():
        return x.float()
    return x


def input_arrays(session: ort.InferenceSession, inputs: Inputs) -> dict[str, Array]:
    """Match a batch to the session's inputs: by name if it has all the names, else in order."""
    names = [entry.name for entry in session.get_inputs()]
    if isinstance(inputs, Mapping):
        if all(name in inputs for name in names):
            inputs = [inputs[name] for name in names]
        else:
            inputs = list(inputs.values())
    arrays = [as_float32(x).numpy(force=True) for x in tensors(inputs)]
    return dict(zip(names, arrays, strict=True))
