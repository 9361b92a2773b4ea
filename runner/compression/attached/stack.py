"""One weight's methods while it is calibrated and trained: `mask * codec(mask * w)`."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.compression.methods import CalibrationStats, Codec, Need, Pruner, State
from runner.compression.tensor.activations import InputTransform
from runner.compression.tensor.layers import Layer
from runner.compression.tensor.packed import PackedWeight, from_matrix, straight_through, to_matrix
from runner.errors import UserError

_UNFITTED = -1.0


class Stack(State):
    """Until `fit`, the weight reads as float."""

    clock: Tensor

    def __init__(self, layer: Layer, pruner: Pruner | None, codec: Codec | None) -> None:
        super().__init__()
        self.layer, self.pruner, self.codec = layer, pruner, codec
        # A list, because the transforms are children of their modules, not of this.
        self.transforms: list[InputTransform] = []
        self.progress = _UNFITTED
        # The bits of `progress`: an integer buffer survives `model.half()`.
        self.register_buffer("clock", _bits(_UNFITTED))
        mask = torch.ones(layer.rows, layer.columns, dtype=torch.bool) if pruner else None
        self.register_buffer("mask", mask)
        for name, tensor in (codec.allocate(layer) if codec else {}).items():
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)

    @property
    def fitted(self) -> bool:
        return self.progress != _UNFITTED

    def needs(self) -> set[Need]:
        return {need for method in (self.pruner, self.codec) if method for need in method.needs()}

    def matrix(self, parameter: Tensor) -> Tensor:
        return self._masked(to_matrix(parameter, self.layer.axis).float())

    def weight(self, parameter: Tensor) -> Tensor:
        if not self.fitted:
            return parameter
        with torch.autocast(parameter.device.type, enabled=False):
            matrix = self.matrix(parameter)
            if self.codec and not self.codec.active(self.progress):
                # DDP waits for a gradient of every parameter.
                matrix = matrix + sum(0 * own.sum() for own in self.parameters())
            elif self.codec and self.training:
                matrix = self._masked(self.codec.simulate(matrix, self))
            elif self.codec:
                encoded = self.codec.encode(matrix.detach(), self).matrix()
                matrix = self._masked(straight_through(matrix, encoded))
        weight = from_matrix(matrix, self.layer.shape, self.layer.axis)
        return weight.to(parameter.dtype).contiguous()

    @torch.no_grad()
    def fit(
        self, parameter: Tensor, progress: float, sparsity: float, evidence: CalibrationStats
    ) -> None:
        """Choose the mask and fill the codec's state. The methods may adjust the parameter."""
        self._set_progress(progress)
        matrix = self.matrix(parameter)
        if self.pruner and self.mask is not None and sparsity > 0:
            adjusted, mask = self.pruner.prune(matrix, sparsity, self.layer, evidence)
            self.mask.copy_(mask)
            self._adopt(parameter, matrix, adjusted)
            matrix = self.matrix(parameter)
        if self.codec:
            self._adopt(parameter, matrix, self.codec.fit(matrix, self, evidence))

    @torch.no_grad()
    def advance(
        self, parameter: Tensor, progress: float, sparsity: float | None, *, last: bool
    ) -> None:
        """Move along the schedules. `sparsity` is given when it changes.

        The `last` move leaves the weight as training saw it, unless a schedule was cut short.
        """
        starts = self.codec and self.codec.active(progress) and not self.codec.active(self.progress)
        self._set_progress(progress)
        if self.pruner and self.mask is not None and sparsity is not None:
            self.mask.copy_(self.pruner.mask(self.matrix(parameter), sparsity, self.layer))
        if self.codec and (starts or (last and sparsity is not None)):
            matrix = self.matrix(parameter)
            self._adopt(parameter, matrix, self.codec.fit(matrix, self, CalibrationStats()))
        elif self.codec and not last:
            self.codec.update(self.matrix(parameter), self)

    @torch.no_grad()
    def pack(self, parameter: Tensor) -> PackedWeight:
        matrix = self.matrix(parameter.detach())
        if self.codec:
            packed = self.codec.encode(matrix, self)
            if problem := packed.problem(self.layer.rows, self.layer.columns):
                raise UserError(f"{type(self.codec).__name__}.encode is at fault: {problem}.")
        else:
            bits = min(32, 8 * parameter.element_size())
            packed = PackedWeight(shape=(), bits=bits, values=matrix.contiguous())
        layer = self.layer
        packed = attrs.evolve(packed, shape=layer.shape, axis=layer.axis, dtype=parameter.dtype)
        if self.mask is not None and packed.mask is not None:
            return packed.masked(self.mask & packed.mask)
        return packed.masked(packed.mask if self.mask is None else self.mask)

    def _masked(self, matrix: Tensor) -> Tensor:
        return matrix if self.mask is None else torch.where(self.mask, matrix, 0.0)

    def _adopt(self, parameter: Tensor, before: Tensor, after: Tensor) -> None:
        if after is not before:
            parameter.copy_(from_matrix(after, self.layer.shape, self.layer.axis))

    def _set_progress(self, progress: float) -> None:
        self.clock.copy_(_bits(progress))
        self.progress = progress
        for transform in self.transforms:
            transform.progress = progress if self.fitted else None

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._set_progress(self.clock.cpu().view(torch.float64).item())

    def extra_repr(self) -> str:
        return ", ".join(repr(method) for method in (self.pruner, self.codec) if method)


def _bits(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64).view(torch.int64)


class _Matrices(Sequence[Tensor]):
    """Made on demand, because most pruners never look at them."""

    def __init__(self, weights: Sequence[tuple[Stack, Tensor]]) -> None:
        self._weights = weights

    def __len__(self) -> int:
        return len(self._weights)

    def __getitem__(self, index: Any) -> Any:
        stack, parameter = self._weights[index]
        return stack.matrix(parameter.detach())


def due_sparsities(weights: Sequence[tuple[Stack, Tensor]], progress: float) -> dict[Stack, float]:
    """The new sparsity of each stack whose schedule changes on the way to `progress`."""
    due = [
        (stack, parameter)
        for stack, parameter in weights
        if (pruner := stack.pruner)
        and (not stack.fitted or pruner.sparsity_at(stack.progress) != pruner.sparsity_at(progress))
    ]
    result: dict[Stack, float] = {}
    for first, _ in due:
        if first not in result and first.pruner:
            peers = [weight for weight in due if weight[0].pruner == first.pruner]
            stacks = [stack for stack, _ in peers]
            shares = first.pruner.share_out(
                first.pruner.sparsity_at(progress), _Matrices(peers), [s.layer for s in stacks]
            )
            result.update(zip(stacks, shares, strict=True))
    return result
