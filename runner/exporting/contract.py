"""The contract of an exporter: write a deployment file, and run it again for checks and timing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

import attrs
from torch import Tensor, nn

from runner.compression.tensor.calls import Axis, Inputs, tensors

# Runs a loaded file on one batch. It returns the outputs in the order of `tensors(outputs)`.
Session = Callable[[Inputs], list[Tensor]]


@attrs.frozen(kw_only=True, eq=False)
class Signature:
    """Which sizes of its inputs a file must take. Tensors are in the order of `tensors(example)`.

    Attributes:
        batch: each tensor's batch axis, which is free, or None if it has none.
        required: other axes that must be free, as they vary in the data or the user names them.
        optional: axes that the model takes at other sizes, and the file should if it can.
        checks: batches to check the file on, besides the example. They show each of these axes at
            a second size.
    """

    batch: tuple[int | None, ...]
    required: frozenset[Axis] = frozenset()
    optional: frozenset[Axis] = frozenset()
    checks: tuple[Inputs, ...] = ()

    @classmethod
    def batch_first(cls, example: Inputs) -> Self:
        """Describe inputs whose samples lie along axis 0, and whose tokens may have any length."""
        inputs = tensors(example)
        batch = tuple(0 if tensor.ndim > 0 else None for tensor in inputs)
        return cls(batch=batch, optional=frozenset(token_axes(inputs)))


def token_axes(inputs: list[Tensor]) -> list[Axis]:
    """List axis 1 of each integer matrix, which is usually the length of a sequence."""
    return [
        (index, 1) for index, x in enumerate(inputs) if x.ndim == 2 and not x.is_floating_point()
    ]


@attrs.frozen(kw_only=True)
class ExportReport:
    """What the file's runtime does with each compressed module, by module name.

    Attributes:
        kernels: the operator that serves the module.
        unfused: why the module computes in float.
        notes: what else the user should hear, such as codes stored wider than their bits.
        error: the file's largest relative error against the torch model, from `check_outputs`.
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
        self,
        model: nn.Module,
        example: Inputs,
        calibration: Iterable[Inputs],
        path: Path,
        signature: Signature | None = None,
    ) -> ExportReport:
        """Write a float or compressed model atomically. Raise if the file disagrees with it.

        Without a `signature`, the caller vouches for `Signature.batch_first(example)`.
        """

    @abstractmethod
    def open(self, path: Path, threads: int) -> Session:
        """Load a file that `export` wrote."""
