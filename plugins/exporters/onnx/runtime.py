"""Running a file in onnxruntime, with the default settings that a user gets."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import onnx
import onnxruntime as ort
import torch
from torch import Tensor

from runner.plugin_api import Inputs, tensors

from .graph import Array, marks


def load(
    model: bytes | Path, threads: int, options: ort.SessionOptions | None = None
) -> ort.InferenceSession:
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors are raised as well.
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def inspect(path: Path) -> tuple[ort.InferenceSession, dict[int, list[str]]]:
    """Load a file, and list by mark the operators that onnxruntime made of the marked nodes."""
    operators: dict[int, list[str]] = {}
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
        session = load(path, 1, options)
        graph = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
    for node in graph.node:
        for mark in marks(node.name):
            operators.setdefault(mark, []).append(node.op_type)
    return session, operators


def as_float32(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def feed(session: ort.InferenceSession, inputs: Inputs) -> dict[str, Array]:
    names = [entry.name for entry in session.get_inputs()]
    if isinstance(inputs, Mapping):
        by_name = all(name in inputs for name in names)
        inputs = [inputs[name] for name in (names if by_name else inputs)]
    return {
        name: as_float32(x).numpy(force=True)
        for name, x in zip(names, tensors(inputs), strict=True)
    }


def run(session: ort.InferenceSession, inputs: Inputs) -> list[Tensor]:
    return [torch.from_numpy(array) for array in session.run(None, feed(session, inputs))]
