"""Measure how far a changed model's outputs are from the float model's.

Unlike a score this needs no labels, never improves by luck, and nearly adds up over modules.
For logits it is the mean Kullback-Leibler divergence; for other outputs, half the mean squared
error as a share of their variance.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import Inputs, call, main_output
from runner.compression.tensor.packed import to_matrix
from runner.data.batches import seed_torch
from runner.search.saved_tensors import saving_to_disk
from runner.workload.logits import OutputFormat, as_logits, by_channel, one_per_class

# With more classes than this, the divergence is estimated on this many sampled ones.
_MAX_CLASSES = 128
# Stands for outputs that are no longer finite.
BROKEN = 1e6


@attrs.frozen(eq=False)
class Curvature:
    """The diagonal of a weight's Fisher information, summed over its columns and over its rows."""

    rows: Tensor
    columns: Tensor


class FloatReference:
    """The float model's outputs on some batches, in far less memory than a vocabulary's logits."""

    def __init__(self, model: nn.Module, batches: Sequence[Inputs], form: OutputFormat) -> None:
        self._model = model
        self._batches = batches
        self._form = form
        self._has_classes = form.kind != "values"
        self._generator = torch.Generator().manual_seed(0)
        self._summaries: list[tuple[Tensor, ...]] = []
        self._variance = 1.0
        with torch.no_grad():
            for batch in batches:
                self._summaries.append(self._summarize(self._outputs(batch)))
        if not self._has_classes:
            values = torch.cat([summary[0].flatten() for summary in self._summaries])
            self._variance = float(values.var(correction=0)) or 1.0

    def divergence(self, other: nn.Module | None = None) -> float:
        """Run the model as it is now, or `other`, and return the mean divergence from float."""
        with torch.no_grad():
            parts = [
                self._distances(self._outputs(batch, other), summary)
                for batch, summary in zip(self._batches, self._summaries, strict=True)
            ]
        mean = float(torch.cat(parts).mean())
        if not math.isfinite(mean):
            return BROKEN
        return min(mean, BROKEN)

    def curvatures(
        self, axes: Mapping[Tensor, int], scratch: Path | None
    ) -> dict[Tensor, Curvature]:
        """Measure the curvature of each parameter that gradients reach, given its output axis.

        Each gradient is summed and freed as it arrives, so only one is held at a time.
        """
        found: dict[Tensor, Curvature] = {}

        def add_gradient(parameter: Tensor) -> None:
            assert parameter.grad is not None
            squares = to_matrix(parameter.grad.to_dense(), axes[parameter]).float().square_()
            parameter.grad = None
            rows = squares.sum(dim=1)
            columns = squares.sum(dim=0)
            if parameter in found:
                rows = rows + found[parameter].rows
                columns = columns + found[parameter].columns
            found[parameter] = Curvature(rows, columns)

        count = 0
        with ExitStack() as undo, torch.enable_grad():
            for parameter in self._model.parameters():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(parameter in axes)
                if parameter in axes:
                    undo.enter_context(parameter.register_post_accumulate_grad_hook(add_gradient))
            for batch in self._batches:
                with saving_to_disk(scratch):
                    outputs = self._outputs(batch)
                count += len(outputs)
                try:
                    outputs.backward(self._random_direction(outputs.detach()))
                except RuntimeError:  # The model need not be differentiable: probes still tell.
                    return {}
        return {
            parameter: Curvature(sums.rows / count, sums.columns / count)
            for parameter, sums in found.items()
            if 0 < float(sums.rows.sum()) < math.inf
        }

    def _outputs(self, batch: Inputs, other: nn.Module | None = None) -> Tensor:
        """Run the model, and return logits as [positions, classes] or values as [values, 1]."""
        # A model that samples must draw the same numbers each time.
        seed_torch(0)
        model = self._model if other is None else other
        outputs = main_output(call(model, batch)).float()
        if not self._has_classes:
            return outputs.reshape(-1, 1)
        outputs = by_channel(outputs, self._form.axis)
        if self._form.kind == "probabilities":
            outputs = as_logits(outputs)
        return one_per_class(outputs)

    def _summarize(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Keep the values; of logits, some classes, their log-probabilities and their shares."""
        if not self._has_classes:
            return (outputs,)
        log_probs = outputs.log_softmax(dim=1)
        positions, class_count = log_probs.shape
        if class_count <= _MAX_CLASSES:
            classes = torch.arange(class_count, device=outputs.device).expand_as(log_probs)
            return classes, log_probs, log_probs.exp()
        # Draw classes by their probability, at evenly spaced quantiles with a random offset.
        offsets = torch.rand(positions, 1, generator=self._generator)
        quantiles = (torch.arange(_MAX_CLASSES) + offsets) / _MAX_CLASSES
        cumulative = log_probs.exp().cpu().cumsum_(dim=1)  # CUDA adds in no fixed order.
        classes = torch.searchsorted(cumulative, quantiles).clamp(max=class_count - 1)
        classes = classes.to(outputs.device)
        shares = torch.full_like(quantiles, 1 / _MAX_CLASSES)
        return classes, log_probs.gather(1, classes), shares

    def _distances(self, outputs: Tensor, summary: tuple[Tensor, ...]) -> Tensor:
        """Return the divergence at each position of one batch. For logits it is on the CPU."""
        if not self._has_classes:
            if outputs.shape != summary[0].shape:
                return outputs.new_full((1,), BROKEN)
            return (outputs - summary[0]).square().flatten() / (2 * self._variance)
        classes, before, shares = summary
        after = outputs.log_softmax(dim=1).gather(1, classes)
        # The few numbers that are left need float64, which MPS lacks.
        change = (after - before).cpu().double().clamp(-200, 200)
        shares = shares.cpu()
        # Each term is positive, and their expectation is the divergence (Schulman, 2020).
        terms = shares * (change.expm1() - change)
        return terms.masked_fill(shares == 0, 0.0).sum(dim=1)

    def _random_direction(self, outputs: Tensor) -> Tensor:
        """Draw a direction whose covariance is the divergence's Hessian in the outputs."""
        signs = torch.randint(2, outputs.shape, generator=self._generator, dtype=torch.int8)
        signs = signs.mul_(2).sub_(1).to(outputs.device)
        if not self._has_classes:
            return signs / math.sqrt(self._variance)
        probabilities = outputs.softmax(dim=1)
        noise = probabilities.sqrt().mul_(signs)
        return noise.sub_(probabilities.mul_(noise.sum(dim=1, keepdim=True)))
