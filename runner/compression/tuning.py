"""Run the codecs' trials on a sample of the calibration batches, and adopt the best options."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.shadow import input_keyword, input_of, transform_of
from runner.compression.attached.weights import AttachedWeight
from runner.compression.calibration import requiring_gradients
from runner.compression.tensor.batches import evaluating, run_batch
from runner.compression.tensor.calls import Inputs, map_tensors, plain_batch, tensors
from runner.compression.tensor.packed import to_matrix
from runner.compression.tensor.padding import Padding
from runner.compression.trials import Trial, choose
from runner.console.progress import track

log = logging.getLogger(__name__)

# The layers' inputs hold about this many values in one backward pass, and this many in all.
# A 224-pixel image in ViT-B makes 2**24.
_PIECE_VALUES = 2**24
_SAMPLE_VALUES = 2**27
# With this many channels, an output's mean over them is ignored, as softmax ignores it.
_CENTRED_CHANNELS = 16
# Allows for sums in another order, also in 16 bits.
_SAME_OUTPUTS = 0.02


def tune(model: nn.Module, weights: Sequence[AttachedWeight], batches: Iterable[Inputs]) -> None:
    """Settle the options of the weights whose codecs offer some. The model must still be float."""
    trials = {}
    for weight in weights:
        stack = weight.stack
        if stack.codec and "trial" in stack.needs():
            with torch.no_grad():
                trials[weight] = stack.codec.trial(stack.matrix(weight.parameter.detach()), stack)
    if not trials:
        return

    passes = _BackwardPasses(model, trials)
    passes.run(batches)

    options = [
        [attrs.evolve(one, divergence=one.divergence / passes.count) for one in trial.options()]
        for trial in trials.values()
    ]
    allowance = next(iter(trials.values())).allowance
    float_bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
    chosen = choose(options, allowance, float_bytes)

    for trial, index in zip(trials.values(), chosen, strict=True):
        trial.adopt(index)
    divergence = sum(own[index].divergence for own, index in zip(options, chosen, strict=True))
    log.info("Tuned %d weights, to a predicted divergence of %.2g", len(trials), divergence)


@attrs.frozen(eq=False)
class _Call:
    """One call of a layer: its input, that input's real positions, and the size of its output."""

    trial: Trial
    x: Tensor
    real: Tensor | None
    outputs: int

    def report(self, gradient: Tensor) -> None:
        """Show the trial the input and its gradient, without padding."""
        x = self.x.detach()
        outputs = self.outputs
        if self.real is not None:
            outputs = outputs * int(self.real.sum()) // self.real.numel()
            x = x[self.real]
            gradient = gradient[self.real]
        self.trial.add_call(x.float(), gradient.float(), outputs)


class _BackwardPasses:
    """Shows trials the gradients of their inputs and weights, along random directions.

    Attributes:
        count: of the passes. Each gives one estimate of the divergence.
    """

    def __init__(self, model: nn.Module, trials: Mapping[AttachedWeight, Trial]) -> None:
        self._model = model
        self._trials = trials
        self._padding = Padding()
        self._generator = torch.Generator().manual_seed(0)
        self._calls: list[_Call] = []  # of this pass
        self._values = 0  # in all inputs of layers so far
        self.count = 0

    def run(self, batches: Iterable[Inputs]) -> None:
        """Go through the batches, until the sample is large enough."""
        # A model that samples draws the same numbers each time, and the caller's are left alone.
        with torch.random.fork_rng(devices=[]), self._watching():
            torch.default_generator.manual_seed(0)
            for piece in self._pieces(track(batches, "Tuning")):
                try:
                    self._backward(piece)
                except RuntimeError as error:  # A model need not be differentiable.
                    log.warning("Tuning stops early, since a backward pass failed: %s", error)
                    break
                if self._values >= _SAMPLE_VALUES:
                    break

    def _pieces(self, batches: Iterable[Inputs]) -> Iterator[Inputs]:
        """Cut the batches, if the model allows that, since a backward pass takes much memory."""
        rows = None
        for number, batch in enumerate(batches):
            if number == 0:
                rows = self._rows_per_piece(batch)
            size = _leading_size(batch)
            if rows is None or size is None:
                yield batch
                continue
            for start in range(0, size, rows):
                yield _cut(batch, start, start + rows)

    @torch.no_grad()
    def _rows_per_piece(self, batch: Inputs) -> int | None:
        """Return how many rows fit one pass, or None unless axis 0 proves to hold the samples."""
        if (_leading_size(batch) or 0) < 2:
            return None
        try:
            one = tensors(run_batch(self._model, _cut(batch, 0, 1)))
            values_per_row = self._values
            two = tensors(run_batch(self._model, _cut(batch, 0, 2)))
            is_separable = all(map(_is_first_row, one, two))
        except Exception:  # A model that can't take a part of its batch may fail in any way.
            return None
        finally:
            self._values = 0
        if not is_separable:
            return None
        return max(1, _PIECE_VALUES // max(1, values_per_row))

    @torch.enable_grad()
    def _backward(self, batch: Inputs) -> None:
        self.count += 1
        self._calls.clear()
        outputs = [x for x in tensors(run_batch(self._model, batch)) if x.requires_grad]
        if not outputs:
            return
        directions = [self._direction(x.detach()) / math.sqrt(len(outputs)) for x in outputs]
        parameters = [weight.parameter for weight in self._trials]
        sources = [*parameters, *(call.x for call in self._calls)]
        gradients = torch.autograd.grad(outputs, sources, directions, allow_unused=True)

        for (weight, trial), gradient in zip(self._trials.items(), gradients, strict=False):
            if gradient is not None:
                matrix = to_matrix(gradient.to_dense(), weight.stack.layer.axis)
                trial.add_weight_gradient(matrix.float())
        for call, gradient in zip(self._calls, gradients[len(parameters) :], strict=True):
            if gradient is not None:
                call.report(gradient)

    def _direction(self, output: Tensor) -> Tensor:
        """Draw random signs for one output, scaled so that errors count relative to its spread."""
        signs = torch.randint(2, output.shape, generator=self._generator, dtype=torch.int8)
        counted = output.isfinite()
        real = self._padding.real_positions(output)
        if real is not None:
            counted &= real[..., None]
        direction = (signs.to(output.device) * 2.0 - 1) * counted
        values = output.float().masked_fill(~counted, 0.0)
        if output.dim() > 1 and output.shape[-1] >= _CENTRED_CHANNELS:
            direction -= direction.mean(dim=-1, keepdim=True)
            values -= values.mean(dim=-1, keepdim=True)
        spread = float(values.norm()) or 1.0
        return (direction * counted / spread).to(output.dtype)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(evaluating(self._model))
            undo.enter_context(self._padding.watching(self._model))
            undo.enter_context(requiring_gradients(list(self._trials)))
            for weight, trial in self._trials.items():
                for _, module, _ in weight.sites:
                    if transform_of(module):
                        before = module.register_forward_pre_hook(_own_input, with_kwargs=True)
                        undo.enter_context(before)
                        after = partial(self._watch_call, trial, weight.stack.layer.kind)
                        undo.enter_context(module.register_forward_hook(after, with_kwargs=True))
            yield

    def _watch_call(
        self, trial: Trial, kind: str, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        x = input_of(args, kwargs)
        self._values += x.numel()
        if not x.requires_grad or not x.numel():
            return
        real = None
        if "convolution" not in kind:
            real = self._padding.real_positions(x)
        outputs = sum(tensor.numel() for tensor in tensors(output))
        self._calls.append(_Call(trial, x, real, outputs))


def _own_input(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Give a layer a view of its input, whose gradient leaves out the input's other readers."""
    x = input_of(args, kwargs)
    if not torch.is_grad_enabled() or not x.is_floating_point():
        return None
    own = x.view_as(x).requires_grad_()
    if args:
        return (own, *args[1:]), kwargs
    return args, kwargs | {input_keyword(kwargs): own}


def _is_first_row(alone: Tensor, together: Tensor) -> bool:
    """Tell whether an output for one row is the first row of the output for two."""
    if together.shape != (2, *alone.shape[1:]) or len(alone) != 1:
        return False
    first = together[:1].float()
    return bool((alone - first).norm() <= _SAME_OUTPUTS * first.norm())


def _leading_size(batch: Inputs) -> int | None:
    """Return the size of axis 0 if all tensors agree on it."""
    sizes = {x.shape[:1] for x in tensors(plain_batch(batch))}
    if len(sizes) != 1 or () in sizes:
        return None
    return int(sizes.pop()[0])


def _cut(batch: Inputs, start: int, stop: int) -> Inputs:
    # A copy, since a forward may write into its inputs.
    piece: Inputs = map_tensors(lambda x: x[start:stop].clone(), plain_batch(batch))
    return piece
