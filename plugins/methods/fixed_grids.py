"""Grids whose levels are fixed, so that a group of weights chooses nothing but a signed scale.

These are the grids of GGUF's block types. The sign lets a group put its largest weight at
whichever end of the grid suits it, so no code is spent on symmetry.
"""

from functools import cache
from typing import Literal

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from runner.plugin_api import PackedWeight

from . import compensation

GridName = Literal["signed", "iq4_nl"]
# The levels of llama.cpp's IQ4_NL, by Iwan Kawrakow. They lie closer together near zero.
IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

# Where a 4-bit group's largest weight may land, as a share beyond either end of the grid.
_OVERSHOOTS = (0.0, -0.2, -0.13, -0.06, 0.06, 0.12, 0.2, 0.3)
# From here on, trying those gains nothing that shows in a model's outputs.
_FINE_BITS = 7
# Scales are searched for this many weights at a time, which stay in the cache.
_SEARCH_VALUES = 2**16
_SMALLEST_SCALE = 2**-24  # of float16
# GPTQ trusts what calibration shows of the inputs only so far, or it would lose on any other kind
# of text. Each input's energy is raised by this share of itself, and by this share of the median
# one's. The mean would be that of a few massive activations.
_OWN_DAMPING = 0.5
_MEDIAN_DAMPING = 1.5
_LEAST_DAMPING = 1e-5


@attrs.frozen(eq=False)
class FixedGrid:
    """`levels` are sorted integers. `by_half_step` has the nearest one to -128, -127.5 and on."""

    bits: int
    levels: Tensor
    by_half_step: Tensor | None

    def nearest_levels(self, x: Tensor) -> Tensor:
        if self.by_half_step is None:
            half = 2 ** (self.bits - 1)
            return x.round().clamp_(-half, half - 1)
        # Two integers' midpoint is a multiple of a half, so this lookup is exact.
        steps = (2 * x).add_(256).clamp_(0, 511).int().flatten()
        return self.by_half_step.to(x.device).index_select(0, steps).view(x.shape)

    def empty(self, shape: tuple[int, ...], scale: Tensor, group_size: int | None) -> PackedWeight:
        """Return a weight with these scales that has no codes yet."""
        weight = PackedWeight(shape=shape, bits=self.bits, scale=scale, group_size=group_size)
        if self.by_half_step is None:
            middle = scale.new_full((1, 1), 2 ** (self.bits - 1), dtype=torch.uint8)
            return attrs.evolve(weight, zero_point=middle)
        return attrs.evolve(weight, table=self.levels.to(scale.device, torch.int8)[None])

    def scales(self, matrix: Tensor, group_size: int | None) -> Tensor:
        """Find the scales [rows, groups] with the least squared error."""
        size = group_size or matrix.shape[1]
        found = []
        for rows in matrix.split(max(1, _SEARCH_VALUES // matrix.shape[1])):
            padded = functional.pad(rows, (0, -rows.shape[1] % size))
            counted = functional.pad(torch.ones_like(rows), (0, -rows.shape[1] % size))
            best = self._best_scales(padded.reshape(-1, size).T, counted.reshape(-1, size).T)
            found.append(best.view(len(rows), -1))
        return torch.cat(found)

    def _best_scales(self, groups: Tensor, importance: Tensor) -> Tensor:
        """Try a few roundings of each column of `groups`, each with its least-squares scale."""
        groups = groups.contiguous()
        peak = groups.gather(0, groups.abs().argmax(dim=0, keepdim=True))
        relative = groups / peak.masked_fill(peak == 0, 1.0)
        best_scale = torch.zeros_like(peak[0])
        best_gain = torch.zeros_like(best_scale)
        for target in self._peak_targets():
            levels = self.nearest_levels(relative * target)
            weighted = levels * importance
            overlap = (weighted * groups).sum(dim=0)
            scale = overlap / weighted.mul_(levels).sum(dim=0)
            gain = scale * overlap  # by how much the error is below that of all zeros
            is_better = gain > best_gain
            best_scale = torch.where(is_better, scale, best_scale)
            best_gain = torch.where(is_better, gain, best_gain)
        return self._as_stored(best_scale)

    def _peak_targets(self) -> list[float]:
        ends = self.levels[[0, -1]].tolist()
        if self.bits >= _FINE_BITS:
            return [float(ends[1])]
        spread = 2.0 ** min(4 - self.bits, 1)
        return [end * (1 + spread * overshoot) for end in ends for overshoot in _OVERSHOOTS]

    def _as_stored(self, scale: Tensor) -> Tensor:
        """Round to float16. Only a table may have a scale of zero, as it has no level of zero."""
        limit = torch.finfo(torch.float16).max
        stored = scale.clamp(-limit, limit).half().float()
        if self.by_half_step is None:
            stored.masked_fill_(stored == 0, _SMALLEST_SCALE)
        return stored

    def gptq(
        self,
        matrix: Tensor,
        group_size: int | None,
        hessian: Tensor,
        mask: Tensor | None,
        memo: dict[str, Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Round with GPTQ, a group at a time. Return the rounded matrix, and its scales.

        A group gets its scale when its turn comes, so for weights that hold the earlier groups'
        errors already. Each weight counts by what its error costs after compensation.
        """
        columns = matrix.shape[1]
        size = group_size or columns
        order = _order_by_group(hessian.diagonal(dim1=1, dim2=2).sum(dim=0), size)
        key = f"gptq by groups of {size}"
        if key not in memo:
            memo[key] = _damped_factor(hessian[:, order[:, None], order])
        factor = memo[key]
        importance = factor.diagonal(dim1=1, dim2=2).pow(-2).mean(dim=0)[:, None]
        original_columns = order.tolist()
        scale_GR = matrix.new_empty(-(-columns // size), len(matrix))
        divisor = matrix.new_empty(len(matrix))

        def round_column(position: int, block: Tensor) -> Tensor:
            column = original_columns[position]
            scale = scale_GR[column // size]
            if position % size == 0:
                scale.copy_(self._best_scales(block[:size], importance[position : position + size]))
                divisor.copy_(scale.masked_fill(scale == 0, 1.0))
            rounded = self.nearest_levels(block[0] / divisor).mul_(scale)
            if mask is not None:
                rounded *= mask[:, column]
            return rounded

        block_size = size * max(1, compensation.BLOCK // size)
        rounded = compensation.compensate(matrix[:, order], factor, round_column, block_size)
        return rounded[:, order.argsort()], scale_GR.T


@cache
def fixed_grid(name: GridName, bits: int) -> FixedGrid:
    with torch.device("cpu"), torch.inference_mode(False):
        if name == "signed":
            half = 2 ** (bits - 1)
            return FixedGrid(bits, torch.arange(-half, half).float(), None)
        levels = torch.tensor(IQ4_NL).float()
        centres = (torch.arange(512) + 0.5) / 2 - 128
        nearest = torch.bucketize(centres, (levels[1:] + levels[:-1]) / 2)
        return FixedGrid(bits, levels, levels[nearest])


def _damped_factor(hessian: Tensor) -> Tensor:
    """Damp the Hessian in place, and return the factor of its inverse."""
    energy = hessian.diagonal(dim1=1, dim2=2)
    median = energy.sort(dim=1).values[:, energy.shape[1] // 2, None]
    energy += _OWN_DAMPING * energy + _MEDIAN_DAMPING * median
    return compensation.inverse_factor(hessian, _LEAST_DAMPING)


def _order_by_group(energy: Tensor, size: int) -> Tensor:
    """Put the largest inputs first, but keep each group together. A short group stays last."""
    groups = list(torch.arange(len(energy), device=energy.device).split(size))
    groups.sort(key=lambda group: (len(group) < size, -float(energy[group].max())))
    return torch.cat(
        [group[energy[group].argsort(descending=True, stable=True)] for group in groups]
    )
