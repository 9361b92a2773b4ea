"""The contract of an exporter: write a deployment file, and run it again for checks and timing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import attrs
from torch import Tensor, nn

from runner.compression.tensor.calls import Axis, Inputs, OpenDecoder, tensors
from runner.compression.tensor.layers import Layer
from runner.compression.tensor.packed import PackedInput, PackedWeight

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

    One instance serves one run, so it may keep work that two exports of a model share. It is made
    before any training, so `__init__` is the place to say that a library is missing.

    Attributes:
        suffix: the file name's ending, such as `.onnx`.
        backend: the name under which results list the file's runtime. With None the file is
            neither scored nor timed, and `open` is never called.
        packages: what `pip install` has to get for `snippet` to run.
        traces: whether it runs the model to learn its graph. One that does not goes by the
            model's own config, gets no `signature`, and must take the weights one at a time.
        candidates: the rules that give the format's own types. If this is the first exporter, a
            search for size chooses among them, and counts this file's bytes.
    """

    suffix: str
    backend: str | None
    packages: tuple[str, ...] = ()
    traces: bool = True
    candidates: Sequence[dict[str, Any]] = ()

    @cached_property
    def name(self) -> str:
        """The file's key in results, unless `exporters` gives it one."""
        return self.suffix.removeprefix(".")

    @cached_property
    def file_name(self) -> str:
        """Where the file or folder lies in a run. It may be in a folder of its own."""
        return f"model{self.suffix}"

    @abstractmethod
    def export(
        self,
        model: nn.Module,
        example: Inputs,
        calibration: Iterable[Inputs],
        path: Path,
        signature: Signature | None = None,
    ) -> ExportReport:
        """Write a float or compressed model to `path`. Raise if the file disagrees with it.

        `path` is in an empty folder. All that is left there belongs to the file, and moves into
        place only if this returns.

        Without a `signature`, the caller vouches for `Signature.batch_first(example)`.
        """

    def open(self, path: Path, threads: int) -> Session:
        """Load a file that `export` wrote. The session gets batches of any size."""
        raise NotImplementedError(f"{type(self).__name__} names a backend, but defines no open.")

    def bind(self, session: Session, inputs: Inputs) -> Callable[[], object]:
        """Return the call that is timed. Converting tensors beforehand keeps that out of it."""
        return partial(session, inputs)

    def decoder(self, session: Session) -> OpenDecoder | None:
        """Return what generates with the file's cache of keys and values, if it has one."""
        return None

    def unsupported_reason(
        self, model: nn.Module, weights: Mapping[str, tuple[Layer, PackedWeight]]
    ) -> str | None:
        """Say why the format can't hold this model at all, or return None. A plan is then refused.

        `weights` has the compressed ones by module, as stand-ins: see `inexact_reason`.
        """
        return None

    def weight_bytes(self, layer: Layer, weight: PackedWeight) -> int:
        """Count a layer's bytes in the file, for a search. `weight` may have fewer rows."""
        raise NotImplementedError(f"{type(self).__name__} has candidates, but no weight_bytes.")

    def inexact_reason(
        self, layer: Layer, weight: PackedWeight, packed_input: PackedInput | None
    ) -> str | None:
        """Say why the format can't hold this layer as the packed file has it, or return None.

        A plan asks before any work. Its `weight` and `packed_input` have the form that the recipe
        will give, on stand-in values and fewer rows.
        """
        return None

    def no_kernel_reason(
        self, layer: Layer, weight: PackedWeight, packed_input: PackedInput | None
    ) -> str | None:
        """Say why the runtime will decode a layer that the file holds exactly, or return None.

        A plan asks as it does `inexact_reason`.
        """
        return None

    def snippet(self, file: str) -> str | None:
        """Return Python code that runs `file` without this package, or None if there is none.

        The code reads `inputs`, a dict of numpy arrays with a batch of 1, in the order and with
        the names of `input_names`. It leaves `outputs`, a list of numpy arrays.
        """
        return None
