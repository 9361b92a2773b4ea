"""Remove whole channels and heads, in the order in which the next layers miss them least.

This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on groups of columns, as in ZipLM (Kurtic
et al., 2023): a unit costs the error that is left once all other columns have made up for it.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Self

import attrs
import torch
from torch import Tensor

from runner.plugin_api import GroupSize, Range, Ranking, Reader, Slimmer, UserError

# A round removes this share of the units, and chooses them among twice as many.
_ROUND = 1 / 6
# No more units than this share of those that are left go without a new look at the costs.
_GRAIN = 1 / 128
# Up to this many columns, float64 costs little.
_FLOAT64_COLUMNS = 1200


@attrs.frozen(kw_only=True)
class Slim(Slimmer):
    """Keep the share `keep` of a module's outputs, a half by default, or exactly `width`."""

    keep: Annotated[float, Range(above=0, high=1)] | None = None

    def __attrs_post_init__(self) -> None:
        if self.keep is not None and self.width is not None:
            raise UserError("keep and width both set the width. Set one of them to null.")

    def kept_width(self, group: GroupSize) -> int:
        if self.width is not None:
            return self.width
        share = 0.5 if self.keep is None else self.keep
        step = group.step(self.multiple)
        widths = [group.width, *reversed(range(step, group.width, step))]
        return min(widths, key=lambda width: abs(width - share * group.width))

    def rank(self, readers: Sequence[Reader]) -> Ranking:
        if max(reader.hessian.shape[-1] for reader in readers) > _FLOAT64_COLUMNS:
            # Rounding may make a matrix indefinite.
            with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                return _rank(readers, torch.float32)
        return _rank(readers, torch.float64)


@attrs.frozen(eq=False)
class _Surgery:
    """One reader, with only the columns of the units that are left: `size` for each, in order.

    Attributes:
        weights: [groups, columns, rows].
        inverse: [groups, columns, columns], their part of the inverse Hessian.
    """

    weights: Tensor
    inverse: Tensor
    size: int

    @classmethod
    def of(cls, reader: Reader, dtype: torch.dtype) -> Self:
        # Scaling each input to the same size changes no cost, and keeps the rounding small.
        hessian = reader.hessian.to(dtype)
        scales = hessian.diagonal(dim1=1, dim2=2).sqrt()[..., None]
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian / scales / scales.mT))
        whole = cls(reader.matrix.mT * scales, inverse, reader.columns.shape[1])
        return whole._with_columns(reader.columns.flatten())

    def _columns(self, units: Tensor) -> Tensor:
        return (units[:, None] * self.size + torch.arange(self.size)).flatten()

    def _with_columns(self, columns: Tensor) -> Self:
        inverse = self.inverse.index_select(1, columns).index_select(2, columns)
        return type(self)(self.weights.index_select(1, columns), inverse, self.size)

    def among(self, units: Tensor) -> Self:
        """Look at these units only. The others stay, and still make up for what is removed."""
        return self._with_columns(self._columns(units))

    def costs(self) -> Tensor:
        """Return the error that removing each unit alone would add."""
        if self.size == 1:
            squares = self.weights.square().sum(2)
            return torch.sum(squares / self.inverse.diagonal(dim1=1, dim2=2), dim=0)
        by_unit = self.inverse.unflatten(1, (-1, self.size)).unflatten(3, (-1, self.size))
        blocks = by_unit.diagonal(dim1=1, dim2=3).movedim(-1, 1)
        weights = self.weights.unflatten(1, (-1, self.size))
        inverse_blocks = torch.cholesky_inverse(torch.linalg.cholesky(blocks))
        return torch.sum(inverse_blocks * (weights @ weights.mT), dim=(0, 2, 3))

    def without(self, removed: Tensor, kept: Tensor) -> tuple[Self, Tensor]:
        """Remove units in the given order. Return what is left, and the error that each added."""
        gone = self._columns(removed)
        rows = self.inverse.index_select(1, gone)
        root = torch.linalg.cholesky(rows.index_select(2, gone))
        both = torch.cat([self.weights[:, gone], rows.index_select(2, self._columns(kept))], dim=2)
        solved = torch.linalg.solve_triangular(root, both, upper=False)
        errors, links = solved.tensor_split([self.weights.shape[2]], dim=2)
        left = self.among(kept)
        left.weights.baddbmm_(links.mT, errors, alpha=-1)
        left.inverse.baddbmm_(links.mT, links, alpha=-1)
        return left, errors.square().sum((0, 2)).reshape(len(removed), -1).sum(1)


def _rank(readers: Sequence[Reader], dtype: torch.dtype) -> Ranking:
    width = len(readers[0].columns)
    order, costs = _remove([_Surgery.of(reader, dtype) for reader in readers], width, None)
    errors = torch.cat([costs.new_zeros(1), costs.cumsum(0)]).flip(0)
    return Ranking(order=order, errors=errors.float())


def _remove(surgeries: list[_Surgery], count: int, grain: int | None) -> tuple[Tensor, Tensor]:
    """Remove `count` units greedily. Return them in order, with the error that each added.

    Two copies of a channel are both cheap, but only until one is gone. So the units of a round are
    chosen by this same search, among the cheapest, where an update costs little.
    """
    units = torch.arange(surgeries[0].weights.shape[1] // surgeries[0].size)
    removed = []
    errors = []
    while count:
        at_once = grain or max(1, int(_GRAIN * len(units)))
        size = min(count, max(at_once, int(_ROUND * len(units))))
        costs = torch.stack([surgery.costs() for surgery in surgeries]).sum(0)
        cheapest = costs.argsort(stable=True)
        chosen = cheapest[:size]
        if size > at_once:
            candidates = cheapest[: 2 * size]
            narrowed = [surgery.among(candidates) for surgery in surgeries]
            chosen = candidates[_remove(narrowed, size, at_once)[0]]

        stays = torch.ones(len(units), dtype=torch.bool).index_fill_(0, chosen, False)
        (kept,) = stays.nonzero(as_tuple=True)
        results = [surgery.without(chosen, kept) for surgery in surgeries]
        surgeries = [left for left, _ in results]
        errors.append(torch.stack([added for _, added in results]).sum(0))
        removed.append(units[chosen])
        units = units[kept]
        count -= size
    return torch.cat(removed), torch.cat(errors)
