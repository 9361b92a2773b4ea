"""Run calibration batches through a model, in memory that does not grow with their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.compression.attached.shadow import input_of, transform_of
from runner.compression.attached.weights import AttachedWeight
from runner.compression.methods import CalibrationStats
from runner.compression.shared_hessians import SharedHessians
from runner.compression.tensor.batches import evaluating, refuse_single_batch, run_batch
from runner.compression.tensor.calls import Inputs, main_output
from runner.compression.tensor.packed import to_matrix
from runner.compression.tensor.padding import Padding
from runner.compression.tensor.recurrent import step_inputs
from runner.console.progress import track
from runner.errors import UserError

T = TypeVar("T")
Loss = Callable[[Any], Tensor]
# A convolution's input is unfolded into about this many values at a time.
_PATCH_VALUES = 2**22


class _SeenEnoughError(Exception):
    """Ends a forward pass once the layers that are being measured have run."""


def layer_groups(
    layers: Iterable[T], hessian_bytes: Callable[[T], int], max_bytes: float
) -> list[list[T]]:
    """Split `layers`, in order, into groups whose Hessians fit into `max_bytes` together.

    A layer that is larger by itself gets its own group. Without layers, there is one empty group.
    """
    groups: list[list[T]] = [[]]
    group_bytes = 0
    for layer in layers:
        size = hessian_bytes(layer)
        if groups[-1] and group_bytes + size > max_bytes:
            groups.append([])
            group_bytes = 0
        groups[-1].append(layer)
        group_bytes += size
    return groups


class Calibrator:
    """Collects statistics in passes over the batches. Only the first must run the whole model."""

    def __init__(self, model: nn.Module, batches: Iterable[Inputs], loss: Loss | None) -> None:
        refuse_single_batch(batches)
        self._model = model
        self._batches = batches
        self._loss = loss
        self.repeatable = not isinstance(batches, Iterator)
        self._padding = Padding()
        self._hessians: dict[AttachedWeight, Tensor] = {}
        # What methods derive from a Hessian that several weights share.
        self._memos: dict[AttachedWeight, dict[str, Tensor]] = {}
        self._sensitivities: dict[AttachedWeight, Tensor] = {}
        # How often each weight was used in this batch, and at most in a batch of the first pass.
        self._calls: dict[AttachedWeight, int] = {}
        self._most_calls: dict[AttachedWeight, int] = {}

    def first_pass(
        self, weights: Sequence[AttachedWeight], layer_group: Sequence[AttachedWeight]
    ) -> None:
        """Measure all input ranges and sensitivities, and the Hessians of `layer_group`.

        Call it while the model is still float.
        """

        def observe(weight: AttachedWeight, module: nn.Module, x: Tensor) -> None:
            transform = transform_of(module)
            if transform:
                transform.observe(x)
            if weight in layer_group:
                self._add_hessian(weight, module, x)

        sensitive = [weight for weight in weights if "sensitivity" in weight.stack.needs()]
        generator = torch.Generator().manual_seed(0)
        with self._observing_inputs(weights, observe), requiring_gradients(sensitive):
            for batch in self._each_batch("Calibrating"):
                with torch.set_grad_enabled(bool(sensitive)):
                    outputs = run_batch(self._model, batch)
                    if sensitive:
                        self._add_sensitivities(sensitive, outputs, generator)
                del outputs
                for weight, calls in self._calls.items():
                    self._most_calls[weight] = max(calls, self._most_calls.get(weight, 0))

    def measure_hessians(self, layer_group: Sequence[AttachedWeight]) -> None:
        """Measure a later group's Hessians, on inputs that the groups before it have changed."""

        def has_run(weight: AttachedWeight) -> bool:
            if not self._most_calls:  # There was no first pass to count them.
                return False
            return self._calls.get(weight, 0) >= self._most_calls.get(weight, 0)

        def observe(weight: AttachedWeight, module: nn.Module, x: Tensor) -> None:
            self._add_hessian(weight, module, x)
            if all(has_run(member) for member in layer_group):
                raise _SeenEnoughError

        first_name, _, _ = layer_group[0].sites[0]
        with self._observing_inputs(layer_group, observe), torch.no_grad():
            for batch in self._each_batch(f"Calibrating {first_name}"):
                with suppress(_SeenEnoughError):
                    run_batch(self._model, batch)

    def measure_block(
        self,
        weights: Sequence[AttachedWeight],
        calls: Iterable[tuple[Padding, Callable[[], None]]],
    ) -> None:
        """Measure the Hessians of one block's weights. Layers with one input share theirs."""
        shared = SharedHessians()

        def observe(weight: AttachedWeight, module: nn.Module, x: Tensor) -> None:
            if weight.stack.layer.kind == "linear":
                shared.observe(weight, x)
            else:
                self._add_hessian(weight, module, x)

        with self._observing_inputs(weights, observe), torch.no_grad():
            for padding, run in calls:
                self._padding.adopt(padding)
                run()
                shared.end_batch()
        for readers, hessian in shared.take():
            self._share(readers, hessian)

    def _share(self, readers: Sequence[AttachedWeight], hessian: Tensor) -> None:
        memo: dict[str, Tensor] = {}
        for weight in readers:
            if weight in self._hessians:  # It has other inputs too.
                self._hessians[weight] = self._hessians[weight] + hessian
                self._memos.pop(weight, None)
            else:
                self._hessians[weight] = hessian
                self._memos[weight] = memo

    def pop_stats(self, weight: AttachedWeight) -> CalibrationStats:
        """Return what was measured for `weight` and forget it, so that its memory can be freed."""
        hessian = self._hessians.pop(weight, None)
        sensitivity = self._sensitivities.pop(weight, None)
        return CalibrationStats(hessian, sensitivity, self._memos.pop(weight, {}))

    def _each_batch(self, description: str) -> Iterator[Inputs]:
        count = 0
        for batch in track(self._batches, description):
            count += 1
            self._calls.clear()
            yield batch
        if not count:
            raise UserError("calibration: there are no batches in it. Pass at least one.")

    @contextmanager
    def _observing_inputs(
        self,
        weights: Sequence[AttachedWeight],
        observe: Callable[[AttachedWeight, nn.Module, Tensor], None],
    ) -> Iterator[None]:
        """Put the model in eval mode, and pass each input of these weights to `observe`."""
        padding = self._padding

        def hook(
            weight: AttachedWeight,
            name: str,
            parameter: str,
            module: nn.Module,
            args: Any,
            kwargs: Any,
        ) -> None:
            self._calls[weight] = self._calls.get(weight, 0) + 1
            if weight.stack.layer.kind == "recurrent":
                x = step_inputs(module, parameter, args, kwargs)
            else:
                x = input_of(args, kwargs).detach()
            if x is None:
                return
            if x.is_nested:
                x = torch.cat(x.unbind())
            elif (
                weight.stack.layer.kind != "recurrent"
                and "convolution" not in weight.stack.layer.kind
            ):
                x = padding.strip(x)
            if not x.is_floating_point() or not x.numel():
                return
            if not torch.stack(x.aminmax()).isfinite().all():
                raise UserError(
                    f'calibration: the input of "{name}" holds NaN or infinity. '
                    "Check the batches and the weights."
                )
            with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
                observe(weight, module, x)

        with evaluating(self._model), ExitStack() as undo:
            undo.enter_context(padding.watching(self._model))
            for weight in weights:
                for name, module, parameter in weight.sites:
                    if transform_of(module) or "hessian" in weight.stack.needs():
                        site_hook = partial(hook, weight, name, parameter)
                        handle = module.register_forward_pre_hook(site_hook, with_kwargs=True)
                        undo.enter_context(handle)
            yield

    def _add_hessian(self, weight: AttachedWeight, module: nn.Module, x: Tensor) -> None:
        """Add the input's X^T X to the weight's Hessian, which is [groups, columns, columns]."""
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
        """Add this batch's squared gradients to each weight's sensitivity."""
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
                axis = weight.stack.layer.axis
                squares = to_matrix(gradient.to_dense(), axis).float().square()
                self._sensitivities[weight] = squares.add_(self._sensitivities.get(weight, 0.0))


@contextmanager
def requiring_gradients(weights: Sequence[AttachedWeight]) -> Iterator[None]:
    """Let gradients reach these weights, even if the user froze them."""
    if weights and torch.is_inference_mode_enabled():
        raise UserError(
            "Tuning and weighing by sensitivity need gradients. "
            "Compress outside torch.inference_mode()."
        )
    with ExitStack() as undo:
        for weight in weights:
            undo.callback(weight.parameter.requires_grad_, weight.parameter.requires_grad)
            weight.parameter.requires_grad_(True)
        if any(weight.stack.layer.kind == "recurrent" for weight in weights):
            # cuDNN has no gradient for a recurrent layer in eval mode.
            undo.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
        yield


def _patches(conv: nn.Conv1d | nn.Conv2d | nn.Conv3d, x: Tensor) -> Iterator[Tensor]:
    """Yield each output pixel's inputs as [groups, pixels, columns], a few samples at a time."""
    dims = len(conv.kernel_size)
    if x.dim() != dims + 2:  # One sample, without a batch axis.
        x = x[None]
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    per_sample = x[0].numel() * torch.Size(conv.kernel_size).numel()
    for part in x.split(max(1, _PATCH_VALUES // per_sample)):
        part = functional.pad(part, conv._reversed_padding_repeated_twice, mode)
        geometry = zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(geometry, start=2):
            window = (size - 1) * dilation + 1
            part = part.unfold(axis, window, stride)[..., ::dilation]
        part = part.movedim(1, dims + 1).flatten(0, dims)
        yield part.reshape(len(part), conv.groups, -1).transpose(0, 1)
