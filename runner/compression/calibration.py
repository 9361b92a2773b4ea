"""Running calibration batches through a model, in memory that does not grow with their number."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.compression.attached.shadow import input_keyword, transform_of
from runner.compression.attached.weights import AttachedWeight
from runner.compression.methods import CalibrationStats
from runner.compression.tensor.calls import (
    Inputs,
    arguments,
    main_output,
    map_tensors,
)
from runner.compression.tensor.packed import to_matrix
from runner.console.progress import track
from runner.errors import UserError

Loss = Callable[[Any], Tensor]
_PATCH_VALUES = 2**22


class _SeenEnoughError(Exception):
    """Ends a forward pass once the layers that are being measured have run."""


class Calibrator:
    """Passes over the batches. The first runs the whole model; later ones stop early."""

    def __init__(self, model: nn.Module, batches: Iterable[Inputs], loss: Loss | None) -> None:
        if isinstance(batches, Tensor | Mapping):
            raise UserError("calibration: this is one batch. Pass an iterable of them: [batch].")
        self._model, self._batches, self._loss = model, batches, loss
        self.repeatable = not isinstance(batches, Iterator)
        self._hessians: dict[AttachedWeight, Tensor] = {}
        self._sensitivities: dict[AttachedWeight, Tensor] = {}
        self._calls: dict[AttachedWeight, int] = {}
        self._most_calls: dict[AttachedWeight, int] = {}

    def survey(self, weights: Sequence[AttachedWeight], wave: Sequence[AttachedWeight]) -> None:
        """On the float model: all input ranges and sensitivities, and the Hessians of `wave`."""
        sensitive = [weight for weight in weights if "sensitivity" in weight.stack.needs()]
        generator = torch.Generator().manual_seed(0)
        with self._watching(weights, partial(self._survey_input, wave)), _gradients(sensitive):
            for batch in self._each_batch("Calibrating"):
                with torch.set_grad_enabled(bool(sensitive)):
                    outputs = self._call(batch)
                    if sensitive:
                        self._add_sensitivities(sensitive, outputs, generator)
                del outputs
                for weight, calls in self._calls.items():
                    self._most_calls[weight] = max(calls, self._most_calls.get(weight, 0))

    def measure(self, wave: Sequence[AttachedWeight]) -> None:
        """The Hessians of a later wave, on inputs that the waves before it have changed."""

        def look(weight: AttachedWeight, module: nn.Module, x: Tensor) -> None:
            self._add_hessian(weight, module, x)
            if all(self._calls.get(w, 0) >= self._most_calls.get(w, 0) for w in wave):
                raise _SeenEnoughError

        with self._watching(wave, look), torch.no_grad():
            for batch in self._each_batch(f"Calibrating {wave[0].sites[0][0]}"):
                with suppress(_SeenEnoughError):
                    self._call(batch)

    def take(self, weight: AttachedWeight) -> CalibrationStats:
        return CalibrationStats(
            self._hessians.pop(weight, None), self._sensitivities.pop(weight, None)
        )

    def _each_batch(self, description: str) -> Iterator[Inputs]:
        device = next(self._model.parameters()).device
        count = 0
        for batch in track(self._batches, description):
            count += 1
            self._calls.clear()
            if isinstance(batch, np.ndarray):
                raise UserError("calibration: a batch is a numpy array. Use torch.from_numpy.")
            batch = dict(batch) if isinstance(batch, Mapping) else batch
            yield map_tensors(lambda tensor: tensor.to(device), batch)
        if not count:
            raise UserError("calibration: there are no batches in it. Pass at least one.")

    def _call(self, batch: Inputs) -> Any:
        """A pair that `forward` can't take is taken for inputs and labels, as from a loader."""
        labelled = isinstance(batch, tuple | list) and len(batch) == 2
        for inputs in (batch, batch[0]) if labelled else (batch,):  # type: ignore[index]
            args, kwargs = arguments(inputs)
            try:
                inspect.signature(self._model.forward).bind(*args, **kwargs)
            except TypeError as error:
                misfit = str(error)
            else:
                return self._model(*args, **kwargs)
        raise UserError(
            f"calibration: a batch does not fit the model's forward ({misfit}). Give a tensor, "
            "a tuple of its arguments, or a dict of its keyword arguments."
        )

    @contextmanager
    def _watching(
        self,
        weights: Sequence[AttachedWeight],
        look: Callable[[AttachedWeight, nn.Module, Tensor], None],
    ) -> Iterator[None]:
        def hook(
            weight: AttachedWeight, name: str, module: nn.Module, args: Any, kwargs: Any
        ) -> None:
            x = (args[0] if args else kwargs[input_keyword(kwargs)]).detach()
            x = torch.cat(x.unbind()) if x.is_nested else x
            self._calls[weight] = self._calls.get(weight, 0) + 1
            if not x.is_floating_point() or not x.numel():
                return
            if not torch.stack(x.aminmax()).isfinite().all():
                raise UserError(
                    f'calibration: the input of "{name}" holds NaN or infinity. '
                    "Check the batches and the weights."
                )
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                look(weight, module, x)

        with ExitStack() as undo:
            for module in self._model.modules():
                undo.callback(setattr, module, "training", module.training)
            self._model.eval()
            for weight in weights:
                for name, module, _ in weight.sites:
                    if transform_of(module) or "hessian" in weight.stack.needs():
                        watch = partial(hook, weight, name)
                        undo.enter_context(
                            module.register_forward_pre_hook(watch, with_kwargs=True)
                        )
            yield

    def _survey_input(
        self, wave: Sequence[AttachedWeight], weight: AttachedWeight, module: nn.Module, x: Tensor
    ) -> None:
        if transform := transform_of(module):
            transform.observe(x)
        if weight in wave:
            self._add_hessian(weight, module, x)

    def _add_hessian(self, weight: AttachedWeight, module: nn.Module, x: Tensor) -> None:
        columns = weight.stack.layer.columns
        if weight not in self._hessians:
            shape = (getattr(module, "groups", 1), columns, columns)
            self._hessians[weight] = x.new_zeros(shape, dtype=torch.float32)
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            pieces = _patches(module, x.float())
        else:
            pieces = iter([x.float().reshape(1, -1, columns)])
        for piece in pieces:
            self._hessians[weight].baddbmm_(piece.mT, piece)

    def _add_sensitivities(
        self, weights: Sequence[AttachedWeight], outputs: Any, generator: torch.Generator
    ) -> None:
        if self._loss:
            loss = self._loss(outputs)
        else:
            # Squared gradients along random signs estimate the Gauss-Newton diagonal.
            output = main_output(outputs)
            signs = torch.randint(2, output.shape, generator=generator, dtype=torch.int8) * 2 - 1
            loss = (output * signs.to(output.device)).sum()
        parameters = [weight.parameter for weight in weights]
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            if gradient is not None:
                squares = to_matrix(gradient.to_dense(), weight.stack.layer.axis).float().square()
                self._sensitivities[weight] = squares.add_(self._sensitivities.get(weight, 0.0))


@contextmanager
def _gradients(weights: Sequence[AttachedWeight]) -> Iterator[None]:
    """Let gradients reach these weights, even if the user froze them."""
    if weights and torch.is_inference_mode_enabled():
        raise UserError(
            "Weighing by sensitivity needs gradients. Compress outside torch.inference_mode()."
        )
    with ExitStack() as undo:
        for weight in weights:
            undo.callback(weight.parameter.requires_grad_, weight.parameter.requires_grad)
            weight.parameter.requires_grad_(True)
        yield


def _patches(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d, x: Tensor) -> Iterator[Tensor]:
    """What each output pixel multiplies, as [groups, pixels, columns], a few samples at a time."""
    dims = len(conv.kernel_size)
    x = x if x.dim() == dims + 2 else x[None]
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    per_sample = x[0].numel() * torch.Size(conv.kernel_size).numel()
    for part in x.split(max(1, _PATCH_VALUES // per_sample)):
        part = functional.pad(part, conv._reversed_padding_repeated_twice, mode)
        geometry = zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(geometry, start=2):
            part = part.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        part = part.movedim(1, dims + 1).flatten(0, dims)
        yield part.reshape(len(part), conv.groups, -1).transpose(0, 1)
