"""How far a changed model's outputs are from the float model's.

Unlike a score this needs no labels, never improves by luck, and nearly adds up over modules.
For logits it is the mean Kullback-Leibler divergence; for other outputs, half the mean squared
error as a share of their variance.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Literal

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import Inputs, call, main_output
from runner.compression.tensor.packed import to_matrix
from runner.workload.logits import as_logits, one_per_class

Outputs = Literal["logits", "probabilities", "values"]
# With more classes than this, the divergence is estimated on this many sampled ones.
_CLASSES = 128
# Stands for outputs that are no longer finite.
BROKEN = 1e6


@attrs.frozen(eq=False)
class Curvature:
    """The diagonal of a weight's Fisher information, summed over its columns and over its rows."""

    rows: Tensor
    columns: Tensor


class Reference:
    """The float model's answers to some batches, in far less memory than a vocabulary's logits."""

    def __init__(self, model: nn.Module, batches: Sequence[Inputs], kind: Outputs) -> None:
        self._model, self._batches, self._kind = model, batches, kind
        self._logits = kind != "values"
        self._generator = torch.Generator().manual_seed(0)
        self._kept: list[tuple[Tensor, ...]] = []
        self._variance = 1.0
        with torch.no_grad():
            for batch in batches:
                self._kept.append(self._summary(self._outputs(batch)))
        if not self._logits:
            values = torch.cat([kept[0].flatten() for kept in self._kept])
            self._variance = float(values.var(correction=0)) or 1.0

    def divergence(self) -> float:
        """Of the model as it is now."""
        with torch.no_grad():
            parts = [
                self._distances(self._outputs(batch), kept)
                for batch, kept in zip(self._batches, self._kept, strict=True)
            ]
        mean = float(torch.cat(parts).mean())
        return min(mean, BROKEN) if math.isfinite(mean) else BROKEN

    def curvatures(self, weights: Iterable[tuple[nn.Parameter, int]]) -> dict[Tensor, Curvature]:
        """For each (parameter, output axis) that gradients reach, one gradient at a time."""
        found: dict[Tensor, Curvature] = {}
        axes: dict[Tensor, int] = dict(weights)

        def take(parameter: Tensor) -> None:
            assert parameter.grad is not None
            squares = to_matrix(parameter.grad.to_dense(), axes[parameter]).float().square_()
            parameter.grad = None
            rows, columns = squares.sum(dim=1), squares.sum(dim=0)
            if earlier := found.get(parameter):
                rows, columns = rows + earlier.rows, columns + earlier.columns
            found[parameter] = Curvature(rows, columns)

        count = 0
        with ExitStack() as undo, torch.enable_grad():
            for parameter in self._model.parameters():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                if parameter.requires_grad_(parameter in axes).requires_grad:
                    undo.enter_context(parameter.register_post_accumulate_grad_hook(take))
            for batch in self._batches:
                outputs = self._outputs(batch)
                count += len(outputs)
                try:
                    outputs.backward(self._direction(outputs.detach()))
                except RuntimeError:  # The model need not be differentiable: probes still tell.
                    return {}
        return {
            parameter: Curvature(sums.rows / count, sums.columns / count)
            for parameter, sums in found.items()
            if 0 < float(sums.rows.sum()) < math.inf
        }

    def _outputs(self, batch: Inputs) -> Tensor:
        """[positions, classes], or [values, 1]."""
        # A model that samples must draw the same numbers each time.
        torch.default_generator.manual_seed(0)
        outputs = main_output(call(self._model, batch)).float()
        if not self._logits:
            return outputs.reshape(-1, 1)
        outputs = outputs[:, None] if outputs.ndim == 1 else outputs
        outputs = (outputs if outputs.ndim <= 3 else outputs.movedim(1, -1)).flatten(0, -2)
        if self._kind == "probabilities":
            outputs = as_logits(outputs)
        return one_per_class(outputs)

    def _summary(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """The values; for logits some classes, their log-probabilities and how much each counts."""
        if not self._logits:
            return (outputs,)
        logs = outputs.log_softmax(dim=1)
        if logs.shape[1] <= _CLASSES:
            return torch.arange(logs.shape[1]).expand_as(logs), logs, logs.exp()
        offsets = torch.rand(len(logs), 1, generator=self._generator)
        marks = (torch.arange(_CLASSES) + offsets) / _CLASSES
        classes = torch.searchsorted(logs.exp().cumsum_(dim=1), marks).clamp(max=logs.shape[1] - 1)
        return classes, logs.gather(1, classes), torch.full_like(marks, 1 / _CLASSES)

    def _distances(self, outputs: Tensor, kept: tuple[Tensor, ...]) -> Tensor:
        if not self._logits:
            if outputs.shape != kept[0].shape:
                return outputs.new_full((1,), BROKEN)
            return (outputs - kept[0]).square().flatten() / (2 * self._variance)
        classes, before, shares = kept
        change = (outputs.log_softmax(dim=1).gather(1, classes) - before).double().clamp(-200, 200)
        # Each term is positive, and their expectation is the divergence (Schulman, 2020).
        return (shares * (change.expm1() - change)).masked_fill(shares == 0, 0.0).sum(dim=1)

    def _direction(self, outputs: Tensor) -> Tensor:
        """Random, with the divergence's Hessian in the outputs as its covariance."""
        signs = torch.randint(2, outputs.shape, generator=self._generator, dtype=torch.int8)
        signs = signs.mul_(2).sub_(1)
        if not self._logits:
            return signs / math.sqrt(self._variance)
        chances = outputs.softmax(dim=1)
        noise = chances.sqrt().mul_(signs)
        return noise.sub_(chances.mul_(noise.sum(dim=1, keepdim=True)))
