"""The contract of an exporter: write a deployment file, and run it again for checks and timing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path

import attrs
from torch import Tensor, nn

from runner.compression.tensor.calls import Inputs

# Runs a loaded file on one batch. It returns the outputs in the order of `tensors(outputs)`.
Session = Callable[[Inputs], list[Tensor]]


@attrs.frozen(kw_only=True)
class ExportReport:
    """What the file's runtime does with each compressed module, by module name.

    Attributes:
        kernels: the operator that serves the module.
        unfused: why the module computes in float.
        notes: what else the user should hear, such as codes stored wider than their bits.
        error: the file's `output_error` against the torch model, on the example.
    """

    kernels: dict[str, str]
    unfused: dict[str, str]
    notes: list[str]
    error: float


class Exporter(ABC):
    """Writes and loads one deployment format.

    One instance serves one run, so it may keep work that two exports of a model share.

    Attributes:
        suffix: the file name's ending, such as `.onnx`.
        backend: the name under which results list the file's runtime.
    """

    suffix: str
    backend: str

    @abstractmethod
    def export(
        self, model: nn.Module, example: Inputs, calibration: Iterable[Inputs], path: Path
    ) -> ExportReport:
        """Write a float or compressed model atomically. Raise if the file disagrees with it."""

    @abstractmethod
    def open(self, path: Path, threads: int) -> Session:
        """Load a file that `export` wrote."""
