"""A compressed weight that stays on disk, as the float weight before it did."""

from collections.abc import Callable
from typing import Self

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.frozen import FrozenWeight
from runner.compression.tensor.on_demand import OnDemand, Spool
from runner.compression.tensor.packed import PackedWeight
from runner.errors import UserError


@attrs.frozen(eq=False)
class _Spooled:
    """A packed weight whose tensors are all in a spool."""

    weight: PackedWeight

    @classmethod
    def of(cls, packed: PackedWeight, spool: Spool) -> Self:
        return cls(packed.with_tensors(spool.keep))

    def __call__(self) -> PackedWeight:
        return self.weight.with_tensors(OnDemand.load)


class WeightOnDisk(FrozenWeight):
    """Its parameter is an `OnDemand` tensor, which decodes the weight for each use."""

    def __init__(self, packed: PackedWeight, spool: Spool) -> None:
        nn.Module.__init__(self)
        self._source = self._read = _Spooled.of(packed, spool)

    @property
    def released(self) -> bool:
        return False

    def values(self) -> Tensor:
        return self._read().dequantize()

    def packed(self, parameter: Tensor) -> PackedWeight:
        return attrs.evolve(self._read().to(parameter.device), dtype=parameter.dtype)

    def weight(self, parameter: Tensor) -> Tensor:
        return parameter

    def move_codes(self, device: torch.device) -> None:
        pass

    def release(self, parameter: nn.Parameter, source: Callable[[], PackedWeight]) -> None:
        raise UserError(
            "This model's weights are read from disk as needed, so they get no kernels. "
            "Load its packed file with runner.load."
        )
