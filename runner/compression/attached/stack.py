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
    """One weight's pruner and codec, and their state. Until `fit`, the weight reads as float."""

    clock: Tensor

    def __init__(
        self, layer: Layer, pruner: Pruner | None, codec: Codec | None, *, deferred: bool = False
    ) -> None:
        """A `deferred` stack takes no memory until `allocate` is called."""
        super().__init__()
        self.layer = layer
        self.pruner = pruner
        self.codec = codec
        # A list, because the transforms are children of their modules, not of this.
        self.transforms: list[InputTransform] = []
        self.progress = _UNFITTED
        # Checkpoints carry `progress` as its bits: an integer buffer survives `model.half()`.
        self.register_buffer("clock", _float_bits(_UNFITTED))
        self.register_load_state_dict_post_hook(_restore_progress)  # type: ignore[no-untyped-call]
        self.register_buffer("mask", None)
        if not deferred:
            self.allocate()

    def allocate(self) -> None:
        """Create the mask and the codec's state."""
        if self.pruner:
            self.mask = torch.ones(self.layer.rows, self.layer.columns, dtype=torch.bool)
        if self.codec:
            for name, tensor in self.codec.allocate(self.layer).items():
                if isinstance(tensor, nn.Parameter):
                    self.register_parameter(name, tensor)
                else:
                    self.register_buffer(name, tensor)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Models pickled by the first release come without the hook.
        if _restore_progress not in self._load_state_dict_post_hooks.values():
            self.register_load_state_dict_post_hook(_restore_progress)  # type: ignore[no-untyped-call]

    @property
    def fitted(self) -> bool:
        return self.progress != _UNFITTED

    def needs(self) -> set[Need]:
        """Return what calibration has to measure for the pruner and the codec."""
        return {need for method in (self.pruner, self.codec) if method for need in method.needs()}

    def matrix(self, parameter: Tensor) -> Tensor:
        """Return the parameter as float32 [rows, columns], with zeros where it is pruned."""
        return self._masked(to_matrix(parameter, self.layer.axis).float())

    def weight(self, parameter: Tensor) -> Tensor:
        """Return the weight that the module computes with, in the parameter's shape and type."""
        if not self.fitted:
            return parameter
        with torch.autocast(parameter.device.type, enabled=False):
            matrix = self._apply_codec(self.matrix(parameter))
        weight = from_matrix(matrix, self.layer.shape, self.layer.axis)
        return weight.to(parameter.dtype).contiguous()

    def _apply_codec(self, matrix: Tensor) -> Tensor:
        if self.codec is None:
            return matrix
        if not self.codec.active(self.progress):
            # DDP waits for a gradient of every parameter.
            return matrix + sum(0 * own.sum() for own in self.parameters())
        if self.training:
            return self._masked(self.codec.simulate(matrix, self))
        encoded = self.codec.encode(matrix.detach(), self).matrix()
        return self._masked(straight_through(matrix, encoded))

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
            self._write_back(parameter, matrix, adjusted)
            matrix = self.matrix(parameter)
        if self.codec:
            adjusted = self.codec.fit(matrix, self, evidence)
            self._write_back(parameter, matrix, adjusted)

    @torch.no_grad()
    def advance(
        self, parameter: Tensor, progress: float, sparsity: float | None, *, last: bool
    ) -> None:
        """Move the mask and the codec's state to `progress`. `sparsity` is given when it changes.

        The `last` move leaves the weight as training saw it, unless a schedule was cut short.
        """
        previous = self.progress
        self._set_progress(progress)
        if self.pruner and self.mask is not None and sparsity is not None:
            mask = self.pruner.mask(self.matrix(parameter), sparsity, self.layer)
            self.mask.copy_(mask)
        if self.codec is None:
            return

        codec_starts = self.codec.active(progress) and not self.codec.active(previous)
        pruning_cut_short = last and sparsity is not None
        if codec_starts or pruning_cut_short:
            matrix = self.matrix(parameter)
            adjusted = self.codec.fit(matrix, self, CalibrationStats())
            self._write_back(parameter, matrix, adjusted)
        elif not last:
            self.codec.update(self.matrix(parameter), self)

    @torch.no_grad()
    def pack(self, parameter: Tensor) -> PackedWeight:
        """Encode the parameter. A place is kept only if the pruner and the codec both keep it."""
        layer = self.layer
        matrix = self.matrix(parameter.detach())
        if self.codec:
            packed = self.codec.encode(matrix, self)
            reason = packed.problem(layer.rows, layer.columns)
            if reason:
                raise UserError(f"{type(self.codec).__name__}.encode is at fault: {reason}.")
        else:
            bits = min(32, 8 * parameter.element_size())
            packed = PackedWeight(shape=(), bits=bits, values=matrix.contiguous())
        packed = attrs.evolve(packed, shape=layer.shape, axis=layer.axis, dtype=parameter.dtype)

        if self.mask is None:
            return packed.masked(packed.mask)
        if packed.mask is None:
            return packed.masked(self.mask)
        return packed.masked(self.mask & packed.mask)

    def _masked(self, matrix: Tensor) -> Tensor:
        if self.mask is None:
            return matrix
        return torch.where(self.mask, matrix, 0.0)

    def _write_back(self, parameter: Tensor, before: Tensor, after: Tensor) -> None:
        """Overwrite the parameter if a method returned another matrix than it was given."""
        if after is not before:
            parameter.copy_(from_matrix(after, self.layer.shape, self.layer.axis))

    def _set_progress(self, progress: float) -> None:
        self.clock.copy_(_float_bits(progress))
        self.progress = progress
        for transform in self.transforms:
            transform.progress = progress if self.fitted else None

    def extra_repr(self) -> str:
        return ", ".join(repr(method) for method in (self.pruner, self.codec) if method)


def _restore_progress(stack: Stack, incompatible_keys: Any) -> None:
    """Set `progress` from the `clock` buffer, after `load_state_dict` has filled that."""
    progress = stack.clock.cpu().view(torch.float64).item()
    stack._set_progress(progress)


def _float_bits(value: float) -> Tensor:
    # Lightning makes its device the default while layers are built, and MPS has no float64.
    return torch.tensor(value, dtype=torch.float64, device="cpu").view(torch.int64)


class _LazyMatrices(Sequence[Tensor]):
    """The weights' matrices, made on demand because most pruners never look at them."""

    def __init__(self, weights: Sequence[tuple[Stack, Tensor]]) -> None:
        self._weights = weights

    def __len__(self) -> int:
        return len(self._weights)

    def __getitem__(self, index: Any) -> Any:
        stack, parameter = self._weights[index]
        return stack.matrix(parameter.detach())


def due_sparsities(weights: Sequence[tuple[Stack, Tensor]], progress: float) -> dict[Stack, float]:
    """Return the new sparsity of each stack whose schedule changes on the way to `progress`.

    Weights whose pruners have equal settings share that sparsity out among them.
    """
    due = [(stack, parameter) for stack, parameter in weights if _mask_is_due(stack, progress)]
    sparsities: dict[Stack, float] = {}
    for first, _ in due:
        pruner = first.pruner
        if pruner is None or first in sparsities:
            continue
        peers = [(stack, parameter) for stack, parameter in due if stack.pruner == pruner]
        stacks = [stack for stack, _ in peers]
        layers = [stack.layer for stack in stacks]
        shares = pruner.share_out(pruner.sparsity_at(progress), _LazyMatrices(peers), layers)
        sparsities.update(zip(stacks, shares, strict=True))
    return sparsities


def _mask_is_due(stack: Stack, progress: float) -> bool:
    if stack.pruner is None:
        return False
    if not stack.fitted:
        return True
    return stack.pruner.sparsity_at(stack.progress) != stack.pruner.sparsity_at(progress)
