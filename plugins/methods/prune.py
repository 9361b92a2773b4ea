"""Pruning by magnitude, in several patterns and on a schedule, or in one shot by SparseGPT."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from runner.plugin_api import CalibrationStats, Layer, Need, Positive, Pruner, Range, UserError

from . import compensation

Fraction = Annotated[float, Range(0, 1)]
_SLACK = 1e-9


@attrs.frozen(kw_only=True)
class Prune(Pruner):
    """Zeroes the smallest weights, blocks, kernels or channels, or `n` of every `m` weights."""

    sparsity: Annotated[float, Range(0, below=1)] = 0.5
    pattern: Literal["unstructured", "block", "n_m", "kernel", "channel"] = "unstructured"
    block: tuple[Positive, ...] = (1, 4)
    m: Annotated[int, Range(2, 1024)] = 4
    scope: Literal["module", "global"] = "module"
    algorithm: Literal["magnitude", "sparsegpt"] = "magnitude"
    schedule: Literal["constant", "polynomial"] = "constant"
    begin: Fraction = 0.0
    end: Fraction = 0.6
    updates: Annotated[int, Range(2)] = 30
    power: Annotated[float, Range(above=0)] = 3.0

    def __attrs_post_init__(self) -> None:
        changed = {f.name for f in attrs.fields(Prune) if getattr(self, f.name) != f.default}
        for keys, needed, met in (
            ({"block"}, "pattern: block", self.pattern == "block"),
            ({"m"}, "pattern: n_m", self.pattern == "n_m"),
            ({"end", "updates", "power"}, "schedule: polynomial", self.schedule == "polynomial"),
        ):
            if not met and (idle := sorted(keys & changed)):
                raise UserError(f"{idle[0]} has no effect without {needed}. Add that, or drop it.")
        if len(self.block) != 2:
            raise UserError(f"block is {list(self.block)}. Give [rows, columns], such as [1,4].")
        if self.schedule == "polynomial" and self.begin >= self.end:
            raise UserError(f"begin ({self.begin}) must come before end ({self.end}).")
        if self.pattern == "n_m" and abs((n := self.sparsity * self.m) - round(n)) > 1e-6:
            raise UserError(f"sparsity {self.sparsity} is not a whole number of every {self.m}.")
        if self.pattern == "n_m" and self.scope == "global":
            raise UserError("pattern: n_m is the same everywhere. Use scope: module.")
        if self.algorithm == "sparsegpt" and (
            self.pattern not in ("unstructured", "n_m") or changed & {"schedule", "begin"}
        ):
            raise UserError(
                "sparsegpt prunes in one shot, unstructured or n_m. "
                "Drop the schedule or the pattern, or use algorithm: magnitude."
            )

    def needs(self) -> set[Need]:
        return {"hessian"} if self.algorithm == "sparsegpt" else set()

    def objection(self, layer: Layer) -> str | None:
        if self.pattern == "kernel" and len(layer.shape) < 3:
            return "only convolutions have kernels"
        if self.algorithm == "sparsegpt":
            return compensation.objection(layer, "sparsegpt")
        return None

    def substitute(self, layer: Layer) -> Self | None:
        if self.algorithm == "sparsegpt" and self.scope == "module":
            return attrs.evolve(self, algorithm="magnitude")
        return None

    def shared(self) -> dict[str, Any]:
        return attrs.asdict(self) if self.scope == "global" else {}

    def sparsity_at(self, progress: float) -> float:
        if progress < self.begin:
            return 0.0
        if self.schedule == "constant":
            return self.sparsity
        # Zhu and Gupta, 2017.
        passed = min((progress - self.begin) / (self.end - self.begin), 1.0)
        done = math.floor(passed * (self.updates - 1) + _SLACK) / (self.updates - 1)
        return self.sparsity * (1 - math.pow(1 - done, self.power))

    def share_out(
        self, sparsity: float, matrices: Sequence[Tensor], layers: Sequence[Layer]
    ) -> list[float]:
        if self.scope == "module" or sparsity == 0:
            return [sparsity] * len(layers)
        units = [self._units(m, layer) for m, layer in zip(matrices, layers, strict=True)]
        scores, sizes = (torch.cat([unit[i].flatten().cpu() for unit in units]) for i in (0, 1))
        totals = [layer.rows * layer.columns for layer in layers]
        gone = sizes * _smallest(scores, sizes, sparsity)
        parts = gone.split([score.numel() for score, _ in units])
        return [int(part.sum()) / total for part, total in zip(parts, totals, strict=True)]

    def mask(self, matrix: Tensor, sparsity: float, layer: Layer) -> Tensor:
        if self.pattern == "n_m":
            return _n_of_m(matrix.abs(), sparsity, self.m)
        scores, sizes = self._units(matrix, layer)
        keep = ~_smallest(scores.flatten(), sizes.flatten(), sparsity).view_as(scores)
        height, width = self._unit_shape(layer)
        if (height, width) == (1, 1):
            return keep
        keep = keep.repeat_interleave(height, dim=0).repeat_interleave(width, dim=1)
        return keep[: layer.rows, : layer.columns]

    def prune(
        self, matrix: Tensor, sparsity: float, layer: Layer, evidence: CalibrationStats
    ) -> tuple[Tensor, Tensor]:
        if self.algorithm == "sparsegpt" and evidence.hessian is not None:
            if "sparsegpt" not in evidence.memo:
                evidence.memo["sparsegpt"] = compensation.inverse_factor(evidence.hessian)
            return self._sparsegpt(matrix, sparsity, evidence.memo["sparsegpt"])
        return matrix, self.mask(matrix, sparsity, layer)

    def _unit_shape(self, layer: Layer) -> tuple[int, int]:
        return {
            "block": (min(self.block[0], layer.rows), min(self.block[1], layer.columns)),
            "kernel": (1, layer.kernel_size),
            "channel": (1, layer.columns),
        }.get(self.pattern, (1, 1))

    def _units(self, matrix: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        """The root mean square of each unit that is pruned as a whole, and its size."""
        height, width = self._unit_shape(layer)
        if (height, width) == (1, 1):
            return matrix.abs(), torch.ones_like(matrix, dtype=torch.uint8)

        def sums(values: Tensor) -> Tensor:
            padded = functional.pad(values, (0, -layer.columns % width, 0, -layer.rows % height))
            return padded.reshape(len(padded) // height, height, -1, width).sum(dim=(1, 3))

        sizes = sums(torch.ones_like(matrix, dtype=torch.uint8))
        return (sums(matrix.square()) / sizes).sqrt(), sizes

    def _sparsegpt(self, matrix: Tensor, sparsity: float, factor: Tensor) -> tuple[Tensor, Tensor]:
        """Chooses among a few columns at a time, once the earlier ones have been made up for."""
        rows, columns = matrix.shape
        cost = factor.diagonal(dim1=1, dim2=2).repeat_interleave(rows // len(factor), dim=0).T
        width = self.m if self.pattern == "n_m" else compensation.BLOCK
        keep_CR = torch.ones(columns, rows, dtype=torch.bool, device=matrix.device)

        def settle(column: int, block: Tensor) -> Tensor:
            if column % width == 0:
                chosen = slice(column, column + width)
                scores = (block[:width] / cost[chosen]).abs()
                if self.pattern == "n_m":
                    keep_CR[chosen] = _n_of_m(scores.T, sparsity, self.m).T
                else:
                    sizes = torch.ones(scores.numel(), dtype=torch.uint8, device=scores.device)
                    keep_CR[chosen] = ~_smallest(scores.flatten(), sizes, sparsity).view_as(scores)
            return block[0] * keep_CR[column]

        block_size = max(1, compensation.BLOCK // width) * width
        return compensation.compensate(matrix, factor, settle, block_size), keep_CR.T


def _smallest(scores: Tensor, sizes: Tensor, sparsity: float) -> Tensor:
    """The fewest lowest-scoring units that hold this share of all weights. Ties go by position."""
    total = int(sizes.sum())
    count = math.ceil(sparsity * total * (1 - 1e-14))
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    if total == len(scores):
        # Selecting is several times faster and smaller than sorting.
        limit = scores.cpu().kthvalue(count).values.item()
        chosen = scores < limit
        ties = (scores == limit).nonzero()[: count - int(chosen.count_nonzero()), 0]
        return chosen.index_fill_(0, ties, True)
    order = scores.argsort(stable=True)
    before = sizes[order].cumsum(dim=0) - sizes[order]
    return torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, order[before < count], True)


def _n_of_m(scores: Tensor, sparsity: float, m: int) -> Tensor:
    """A short group at the end of a row loses its share, rounded up."""
    rows, columns = scores.shape
    whole = columns - columns % m
    kept = []
    for part, size in ((scores[:, :whole], m), (scores[:, whole:], columns - whole)):
        if part.numel():
            order = part.reshape(rows, -1, size).argsort(dim=2, stable=True)
            gone = order[..., : math.ceil(sparsity * size - 1e-6)]
            kept.append(
                torch.ones_like(order, dtype=torch.bool).scatter_(2, gone, False).flatten(1)
            )
    return torch.cat(kept, dim=1)
