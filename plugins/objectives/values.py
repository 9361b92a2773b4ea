"""Tasks whose answers are numbers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.plugin_api import Agreement, Kept, Objective, main_output, sum_and_count, tensors

# A channel under this share of its output's largest is as good as zero, and has no relative error.
_LEAST_CHANNEL = 1e-4


class Outputs(Objective):
    """Any outputs. Agreement is 1 minus the largest relative error of any of their channels."""

    def keep(self, outputs: Any, counted: Tensor | None) -> Kept:
        """Keep each output as [samples, positions, channels], with zeros at padding."""
        kept = []
        for output in self._compared(outputs):
            values = torch.atleast_1d(output).float()
            if counted is not None and values.shape[:2] == counted.shape and values.ndim == 3:
                values = values.masked_fill(~counted[..., None], 0.0)
            if values.ndim == 1:
                values = values[:, None]
            values = values.movedim(self.form.axis if values.ndim > 2 else -1, -1)
            kept.append(values.reshape(len(values), -1, values.shape[-1]).cpu().clone())
        return kept

    def agreement(self, ours: list[Kept], theirs: list[Kept]) -> Agreement:
        channel_errors = []
        sample_errors = []
        for index in range(len(theirs[0])):
            errors, sizes = _squares([kept[index] for kept in ours], [k[index] for k in theirs])
            channel_errors.append(_relative(errors.sum(dim=0), sizes.sum(dim=0)).max())
            # Against the size of a usual sample, because one near zero has no relative error.
            sample_errors.append(_relative(errors, sizes.mean(dim=0)).amax(dim=1))

        mean = max(1 - float(max(channel_errors)), 0.0)
        worst = max(1 - float(torch.cat(sample_errors).max()), 0.0)
        by_sample = (1 - sample_errors[0]).clamp(min=0)
        terms = torch.stack([by_sample, torch.ones_like(by_sample)], dim=1)
        return Agreement(mean=mean, worst=min(worst, mean), terms=terms, is_share=False)

    def distance(
        self, outputs: Any, float_outputs: Any, counted: Tensor | None, temperature: float
    ) -> Tensor:
        pairs = zip(self._compared(outputs), self._compared(float_outputs), strict=True)
        losses = [F.mse_loss(ours.float(), theirs.float()) for ours, theirs in pairs]
        return torch.stack(losses).sum()

    def _compared(self, outputs: Any) -> list[Tensor]:
        return tensors(outputs)


class Regression(Outputs):
    """One output, which labels may give the right values of."""

    metric = "mse"
    mode = "min"

    def batch_means(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(outputs, targets.reshape(outputs.shape).to(outputs.dtype))}

    def score_terms(self, outputs: Tensor, targets: Tensor) -> Tensor:
        targets = targets.float()
        return sum_and_count((outputs.float() - targets.reshape(outputs.shape)).square(), targets)

    def _compared(self, outputs: Any) -> list[Tensor]:
        return [main_output(outputs)]


def _squares(ours: list[Tensor], theirs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the summed squares of the errors and of the values, as [samples, channels]."""
    # An axis that varies in size holds no channels.
    has_channels = len({batch.shape[-1] for batch in theirs}) == 1
    errors = []
    sizes = []
    for actual, expected in zip(ours, theirs, strict=True):
        if not has_channels:
            actual = actual.flatten(1)[..., None]
            expected = expected.flatten(1)[..., None]
        # Equal infinities, as at masked positions, are no error.
        error = torch.where(actual == expected, 0.0, actual - expected).double()
        errors.append(error.square().sum(dim=1).nan_to_num(torch.inf))
        sizes.append(expected.nan_to_num(0, 0, 0).double().square().sum(dim=1))
    return torch.cat(errors), torch.cat(sizes)


def _relative(squared_errors: Tensor, squared_sizes: Tensor) -> Tensor:
    floor = max(_LEAST_CHANNEL**2 * float(squared_sizes.max()), 1e-60)
    return (squared_errors / squared_sizes.clamp(min=floor)).sqrt()
