"""Import OpenVINO without its telemetry, and run a file on the CPU."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.plugin_api import Inputs, as_float32, tensors

from ..onnx.graph import Array

# CPUs that have bfloat16 or float16 would otherwise compute in it.
PRECISION = {"INFERENCE_PRECISION_HINT": "f32"}


def import_openvino() -> Any:
    """Return the library. Its import would send an event, unless it can't import the sender."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


class CompiledFile:
    """A file, compiled for the CPU. Calling it runs one batch."""

    def __init__(self, path: Path, threads: int) -> None:
        core = import_openvino().Core()
        # A mapped file can't be moved or replaced on Windows.
        core.set_property({"ENABLE_MMAP": False})
        # With pinning, the jobs of a sweep would all take the first cores.
        settings = PRECISION | {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        self.compiled = core.compile_model(core.read_model(path), "CPU", settings)
        self._names = [entry.any_name for entry in self.compiled.inputs]
        self._request = self.compiled.create_infer_request()

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        return [torch.from_numpy(array) for array in self.run(self.arrays(inputs))]

    def arrays(self, inputs: Inputs) -> list[Array]:
        """Put a batch in the order of the file's inputs."""
        if isinstance(inputs, Mapping) and all(name in inputs for name in self._names):
            inputs = [inputs[name] for name in self._names]
        return [as_float32(x).numpy(force=True) for x in tensors(inputs)]

    def run(self, arrays: list[Array]) -> tuple[Array, ...]:
        outputs: tuple[Array, ...] = self._request.infer(arrays, share_inputs=True).to_tuple()
        return outputs
