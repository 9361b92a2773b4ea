"""Prune by magnitude, in several patterns and on a schedule, or in one shot by SparseGPT."""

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
# Added before rounding down, so that float error does not delay an update of the schedule.
_SLACK = 1e-9


@attrs.frozen(kw_only=True)
class Prune(Pruner):
    """Zero the smallest weights, blocks, kernels or channels, or `n` of every `m` weights.

    A unit is what the pattern prunes as a whole: one weight, block, kernel or channel.
    """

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
        if self.pattern != "block":
            self._refuse_unused(["block"], needs="pattern: block")
        if self.pattern != "n_m":
            self._refuse_unused(["m"], needs="pattern: n_m")
        if self.schedule != "polynomial":
            self._refuse_unused(["end", "power", "updates"], needs="schedule: polynomial")
        if len(self.block) != 2:
            raise UserError(f"block is {list(self.block)}. Give [rows, columns], such as [1,4].")
        if self.schedule == "polynomial" and self.begin >= self.end:
            raise UserError(f"begin ({self.begin}) must come before end ({self.end}).")
        if self.pattern == "n_m":
            self._check_n_of_m()
        if self.algorithm == "sparsegpt":
            self._check_sparsegpt()

    def _is_default(self, key: str) -> bool:
        default = attrs.fields_dict(Prune)[key].default
        return bool(getattr(self, key) == default)

    def _refuse_unused(self, keys: list[str], needs: str) -> None:
        """Raise if one of `keys` is set, since it means nothing without the setting `needs`."""
        for key in keys:
            if not self._is_default(key):
                raise UserError(f"{key} has no effect without {needs}. Add that, or drop it.")

    def _check_n_of_m(self) -> None:
        n = self.sparsity * self.m
        if abs(n - round(n)) > 1e-6:
            raise UserError(f"sparsity {self.sparsity} is not a whole number of every {self.m}.")
        if self.scope == "global":
            raise UserError("pattern: n_m is the same everywhere. Use scope: module.")

    def _check_sparsegpt(self) -> None:
        is_one_shot = self._is_default("schedule") and self._is_default("begin")
        if not is_one_shot or self.pattern not in ("unstructured", "n_m"):
            raise UserError(
                "sparsegpt prunes in one shot, unstructured or n_m. "
                "Drop the schedule or the pattern, or use algorithm: magnitude."
            )

    def needs(self) -> set[Need]:
        if self.algorithm == "sparsegpt":
            return {"hessian"}
        return set()

    def objection(self, layer: Layer) -> str | None:
        if self.pattern == "kernel" and not layer.kernel_shape:
            return "only convolutions have kernels"
        if self.algorithm == "sparsegpt":
            return compensation.unsupported_reason(layer, "sparsegpt")
        return None

    def substitute(self, layer: Layer) -> Self | None:
        if self.algorithm == "sparsegpt" and self.scope == "module":
            return attrs.evolve(self, algorithm="magnitude")
        return None

    def shared(self) -> dict[str, Any]:
        if self.scope == "global":
            return attrs.asdict(self)
        return {}

    def sparsity_at(self, progress: float) -> float:
        if progress < self.begin:
            return 0.0
        if self.schedule == "constant":
            return self.sparsity
        # The polynomial schedule of Zhu and Gupta (2017), which moves only at its updates.
        elapsed = min((progress - self.begin) / (self.end - self.begin), 1.0)
        intervals = self.updates - 1
        at_last_update = math.floor(elapsed * intervals + _SLACK) / intervals
        return self.sparsity * (1 - math.pow(1 - at_last_update, self.power))

    def share_out(
        self, sparsity: float, matrices: Sequence[Tensor], layers: Sequence[Layer]
    ) -> list[float]:
        """Return each layer's sparsity. With global scope, all layers' units are ranked as one."""
        if self.scope == "module" or sparsity == 0:
            return [sparsity] * len(layers)
        layer_scores = []
        layer_sizes = []
        for matrix, layer in zip(matrices, layers, strict=True):
            scores, sizes = self._score_units(matrix, layer)
            layer_scores.append(scores.flatten().cpu())
            layer_sizes.append(sizes.flatten().cpu())

        all_sizes = torch.cat(layer_sizes)
        is_pruned = _select_smallest(torch.cat(layer_scores), all_sizes, sparsity)
        unit_counts = [len(sizes) for sizes in layer_sizes]
        pruned_sizes = (all_sizes * is_pruned).split(unit_counts)
        return [
            int(pruned.sum()) / (layer.rows * layer.columns)
            for pruned, layer in zip(pruned_sizes, layers, strict=True)
        ]

    def mask(self, matrix: Tensor, sparsity: float, layer: Layer) -> Tensor:
        """Return bool [rows, columns], true for the weights that stay."""
        if self.pattern == "n_m":
            return _n_of_m_mask(matrix.abs(), sparsity, self.m)
        scores, sizes = self._score_units(matrix, layer)
        keep = _unit_mask(scores, sizes, sparsity)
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
        """Return the rows and columns that one unit covers."""
        if self.pattern == "block":
            height, width = self.block
            return min(height, layer.rows), min(width, layer.columns)
        if self.pattern == "kernel":
            return 1, layer.kernel_size
        if self.pattern == "channel":
            return 1, layer.columns
        return 1, 1

    def _score_units(self, matrix: Tensor, layer: Layer) -> tuple[Tensor, Tensor]:
        """Return each unit's root mean square and its number of weights, as two matrices."""
        height, width = self._unit_shape(layer)
        if (height, width) == (1, 1):
            return matrix.abs(), torch.ones_like(matrix, dtype=torch.uint8)

        def sum_by_unit(values: Tensor) -> Tensor:
            padded = functional.pad(values, (0, -layer.columns % width, 0, -layer.rows % height))
            units = padded.reshape(len(padded) // height, height, -1, width)
            return units.sum(dim=(1, 3))

        sizes = sum_by_unit(torch.ones_like(matrix, dtype=torch.uint8))
        mean_squares = sum_by_unit(matrix.square()) / sizes
        return mean_squares.sqrt(), sizes

    def _sparsegpt(self, matrix: Tensor, sparsity: float, factor: Tensor) -> tuple[Tensor, Tensor]:
        """Return the compensated matrix and its mask, both [rows, columns].

        The mask is chosen for a few columns at a time, once they have made up for the errors of
        the earlier ones. The suffix CR marks [columns, rows].
        """
        rows, columns = matrix.shape
        rows_per_group = rows // len(factor)
        diagonal_CR = factor.diagonal(dim1=1, dim2=2).repeat_interleave(rows_per_group, dim=0).T
        width = self.m if self.pattern == "n_m" else compensation.BLOCK
        keep_CR = torch.ones(columns, rows, dtype=torch.bool, device=matrix.device)

        def prune_column(column: int, block_CR: Tensor) -> Tensor:
            if column % width == 0:
                next_columns = slice(column, column + width)
                scores_CR = (block_CR[:width] / diagonal_CR[next_columns]).abs()
                if self.pattern == "n_m":
                    keep_CR[next_columns] = _n_of_m_mask(scores_CR.T, sparsity, self.m).T
                else:
                    sizes = torch.ones_like(scores_CR, dtype=torch.uint8)
                    keep_CR[next_columns] = _unit_mask(scores_CR, sizes, sparsity)
            return block_CR[0] * keep_CR[column]

        # A multiple of `width`, so that columns which are chosen together lie in one block.
        block_size = max(1, compensation.BLOCK // width) * width
        compensated = compensation.compensate(matrix, factor, prune_column, block_size)
        return compensated, keep_CR.T


def _unit_mask(scores: Tensor, sizes: Tensor, sparsity: float) -> Tensor:
    """Return a mask shaped like `scores`, true for the units that stay."""
    is_pruned = _select_smallest(scores.flatten(), sizes.flatten(), sparsity)
    return ~is_pruned.view_as(scores)


def _select_smallest(scores: Tensor, sizes: Tensor, sparsity: float) -> Tensor:
    """Mark the fewest lowest-scoring units that hold the share `sparsity` of all weights.

    `scores`, `sizes` and the result are [units]. Of equal scores, the earlier is marked first.
    """
    total = int(sizes.sum())
    count = math.ceil(sparsity * total * (1 - 1e-14))
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    if total == len(scores):
        # Every unit is one weight. Selecting is several times faster and smaller than sorting.
        threshold = scores.cpu().kthvalue(count).values.item()
        selected = scores < threshold
        missing = count - int(selected.count_nonzero())
        ties = (scores == threshold).nonzero()[:missing, 0]
        return selected.index_fill_(0, ties, True)
    order = scores.argsort(stable=True)
    weights_before = sizes[order].cumsum(dim=0) - sizes[order]
    selected = torch.zeros_like(scores, dtype=torch.bool)
    return selected.index_fill_(0, order[weights_before < count], True)


def _n_of_m_mask(scores: Tensor, sparsity: float, m: int) -> Tensor:
    """Return a mask [rows, columns] that drops the lowest scores in every `m` columns.

    A short group at the end of a row loses its share, rounded up.
    """
    rows, columns = scores.shape
    remainder = columns % m
    full_groups, short_group = scores.split([columns - remainder, remainder], dim=1)
    masks = []
    for part, group_size in ((full_groups, m), (short_group, remainder)):
        if not part.numel():
            continue
        order = part.reshape(rows, -1, group_size).argsort(dim=2, stable=True)
        n = math.ceil(sparsity * group_size - 1e-6)
        keep = torch.ones_like(order, dtype=torch.bool)
        keep.scatter_(2, order[..., :n], False)
        masks.append(keep.flatten(1))
    return torch.cat(masks, dim=1)
