"""A compressed weight after training: its packed form is the truth."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.packed import PackedWeight, straight_through, to_matrix


class FrozenWeight(nn.Module):
    """Answers for a parameter that holds the dequantized weight, so reading it costs nothing.

    If the parameter is trained or overwritten later, it is rounded to the same scales, tables
    and mask: what runs is always what `save` would write.
    """

    def __init__(self, packed: PackedWeight, parameter: nn.Parameter) -> None:
        super().__init__()
        self._source: PackedWeight | Callable[[], PackedWeight] = packed
        self._fill(packed, parameter)

    def _fill(self, packed: PackedWeight, parameter: nn.Parameter) -> None:
        with torch.inference_mode():
            parameter.data.copy_(packed.dequantize())
        self._stamp: tuple[int, int] | None = _stamp(parameter)
        self._moved = False

    @property
    def released(self) -> bool:
        return callable(self._source)

    def release(self, parameter: nn.Parameter, source: Callable[[], PackedWeight]) -> None:
        """Keep neither floats nor codes: `source` rebuilds them when they are asked for."""
        self._source = source
        _resize(parameter, (0,))
        parameter.grad = None

    def restore(self, parameter: nn.Parameter) -> None:
        if self.released:
            self._source = packed = self.packed(parameter)
            _resize(parameter, packed.shape)
            self._fill(packed, parameter)

    def packed(self, parameter: Tensor) -> PackedWeight:
        """The packed weight, on the parameter's device and for its type."""
        packed = self._placed(parameter)
        if self.released or torch.equal(packed.dequantize(), parameter):
            return packed
        return packed.nearest(to_matrix(parameter.detach(), packed.axis).float())

    def weight(self, parameter: Tensor) -> Tensor:
        if self.released:
            return self._placed(parameter).dequantize()
        if torch.compiler.is_compiling():
            moved = self._moved or self.training
        else:
            # Comparing values is slow, so a counter of in-place changes says when to. Fused
            # optimizers do not count theirs, so a read in training is never trusted later.
            if _stamp(parameter) != self._stamp:
                self._moved = not torch.equal(self._placed(parameter).dequantize(), parameter)
            self._stamp = None if self.training and torch.is_grad_enabled() else _stamp(parameter)
            moved = self._moved
        if not moved:
            return parameter
        packed = self._placed(parameter)
        rounded = packed.nearest(to_matrix(parameter.detach(), packed.axis).float())
        return straight_through(parameter, rounded.dequantize())

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._stamp = None  # A change of type rounds the parameter, and is not counted.
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _placed(self, parameter: Tensor) -> PackedWeight:
        packed = self._source() if callable(self._source) else self._source
        held = packed.values if packed.codes is None else packed.codes
        assert held is not None
        if held.device != parameter.device or packed.dtype != parameter.dtype:
            packed = attrs.evolve(packed.to(parameter.device), dtype=parameter.dtype)
            if not self.released:
                self._source = packed
        return packed


def _resize(parameter: nn.Parameter, shape: tuple[int, ...]) -> None:
    # Memory from the caller's inference mode, or from outside it, would leave it unusable.
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = parameter.new_empty(shape)


def _stamp(parameter: Tensor) -> tuple[int, int]:
    return id(parameter), 0 if parameter.is_inference() else parameter._version
