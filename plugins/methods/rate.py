"""Round weights for the entropy coder: GPTQ with a price on each bit.

A weight takes the level with the least sum of error and price, as in OPTQ-RD and CERWU, so inputs
that hardly matter cost next to nothing. Below about one bit a weight, rounding also shrinks the
matrix along its strongest directions, and the model feels that far more than noise. So the rows
are rounded in blocks, and later blocks make up for what earlier ones lost in those directions.

The suffixes of names give shapes: G groups, R rows of a group, C columns, L live columns in the
order of rounding, B a block of those, K strong directions. All values are in steps.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from . import feedback

# Where each block of rows ends. Nothing makes up for the last, so it is small.
_ROW_BLOCKS = (0.5, 0.75, 0.875, 1.0)
# A block of rows has at most this many weights, which bounds the memory of its copies.
_BLOCK_VALUES = 2**21
_COLUMN_BLOCK = 64
_DIRECTIONS = 16
_POWER_STEPS = 4
# A direction of average strength counts this many times as much as an error in any direction.
_DIRECTION_WEIGHT = 1.0
# One bit less makes the squared error of a fine grid, 1/12, four times as large.
_ERROR_PER_BIT = math.log(4) / 12


def round_levels(
    levels: Tensor,
    hessian: Tensor,
    *,
    step: float,
    bit_price: float,
    max_level: int,
    mask: Tensor | None,
    memo: dict[str, Tensor],
) -> Tensor:
    """Round `levels`, [rows, columns], in place, to whole numbers of at most `max_level`.

    Args:
        hessian: [groups, columns, columns].
        step: as a multiple of the weights' root mean square.
        bit_price: 1 is what a bit is worth in error, if the grid is fine.
    """
    groups, columns, _ = hessian.shape
    order, shares_GLL, energy_GL = feedback.for_step(hessian, step, memo)
    levels_GRC = levels.view(groups, -1, columns)
    rows = levels_GRC.shape[1]
    kept_GRC = None if mask is None else mask.view_as(levels_GRC)

    # 1. A level further from zero costs more bits, which moves each threshold outward.
    usual_energy = (energy_GL + feedback.DAMPING).log().mean().exp()
    price = bit_price * _ERROR_PER_BIT * _bits_per_level(levels) * usual_energy
    shifts = (price / 2 / energy_GL.mean(dim=0).clamp(min=1e-12)).tolist()

    # 2. Round block after block, each toward what makes up for the blocks before it.
    strong_GRK = _strong_directions(levels_GRC, feedback.input_relevance(hessian))
    lost_GKL = levels.new_zeros(groups, strong_GRK.shape[2], len(order))
    for block in _row_blocks(rows, groups * columns):
        left_GRK = strong_GRK[:, block.start :]
        gram_GKK = left_GRK.mT @ left_GRK
        gram_GKK.diagonal(dim1=1, dim2=2).add_(1)
        exact_GRL = levels_GRC[:, block, order]
        targets_GRL = exact_GRL + strong_GRK[:, block] @ torch.linalg.solve(gram_GKK, lost_GKL)
        limits_GRL = levels.new_full((1, 1, len(order)), max_level)
        if kept_GRC is not None:
            limits_GRL = limits_GRL * kept_GRC[:, block, order]
        rounded_GRL = _round_columns(targets_GRL, shares_GLL, shifts, limits_GRL)
        lost_GKL += strong_GRK[:, block].mT @ exact_GRL.sub_(rounded_GRL)

        # 3. The weights of dead inputs are worth no bit at any price.
        if bit_price:
            levels_GRC[:, block] = 0
        levels_GRC[:, block, order] = rounded_GRL
    return levels.round_()


def _row_blocks(rows: int, row_values: int) -> list[slice]:
    most_rows = max(_BLOCK_VALUES // row_values, 1)
    ends = {math.ceil(share * rows) for share in _ROW_BLOCKS}
    bounds = sorted(ends.union(range(0, rows, most_rows)))
    return [slice(start, end) for start, end in pairwise(bounds)]


def _bits_per_level(levels: Tensor) -> float:
    """Return what one level further from zero costs, if the levels follow Laplace's law."""
    sample = levels[:: math.ceil(levels.numel() / _BLOCK_VALUES)]
    mean = max(float(sample.round().abs_().mean()), 0.01)
    return math.log2(mean / (math.sqrt(1 + mean**2) - 1))


def _strong_directions(levels_GRC: Tensor, relevance_GC: Tensor) -> Tensor:
    """Return P, [groups, rows, directions], so that an error e of a column costs |e|² + |Pᵀe|².

    These are the first left singular vectors of the matrix with its columns weighed, by power
    iteration from a seeded start.
    """
    groups, rows, columns = levels_GRC.shape
    weights_GC1 = relevance_GC.sqrt()[:, :, None]
    count = min(_DIRECTIONS, rows, columns)
    generator = torch.Generator().manual_seed(0)
    basis_GCK = torch.randn(groups, columns, count, generator=generator, device="cpu")
    for _ in range(_POWER_STEPS):
        images_GRK = levels_GRC @ (weights_GC1 * basis_GCK.to(levels_GRC))
        basis_GCK = torch.linalg.qr((weights_GC1 * (levels_GRC.mT @ images_GRK)).cpu()).Q
    squares_GC = torch.linalg.vector_norm(levels_GRC, dim=1).square()
    mean_strength = (squares_GC * relevance_GC).sum() / (groups * min(rows, columns))
    gain = (_DIRECTION_WEIGHT / mean_strength.clamp(min=1e-12)).sqrt()
    strong_GRK: Tensor = levels_GRC @ (weights_GC1 * basis_GCK.to(levels_GRC)) * gain
    return strong_GRK


def _round_columns(
    targets_GRL: Tensor, shares_GLL: Tensor, shifts: list[float], limits_GRL: Tensor
) -> Tensor:
    """Round column after column, each with its share of the errors before it.

    This is GPTQ in the form that needs no inverse (LDLQ; Chee et al., 2023). `limits_GRL` may have
    one group and one row for all.
    """
    # A column holds its targets until it is rounded, and its errors from then on.
    errors_GLR = targets_GRL.mT.clone(memory_format=torch.contiguous_format)
    rounded_GLR = torch.empty_like(errors_GLR)
    for start in range(0, len(shifts), _COLUMN_BLOCK):
        block = slice(start, start + _COLUMN_BLOCK)
        errors_GBR = errors_GLR[:, block]
        earlier_shares = shares_GLL[:, :start, block].mT
        values_GBR = torch.baddbmm(errors_GBR, earlier_shares, errors_GLR[:, :start])
        # The loop's time is mostly Python's, so it gets its views ready made.
        views = (
            values_GBR.split(1, dim=1),
            errors_GBR.split(1, dim=1),
            rounded_GLR[:, block].split(1, dim=1),
            shares_GLL[:, block, block].mT.contiguous().split(1, dim=1),
            (-limits_GRL[:, :, block].mT).split(1, dim=1),
            limits_GRL[:, :, block].mT.split(1, dim=1),
        )
        for shift, value, error, rounded, shares, low, high in zip(
            shifts[block], *views, strict=True
        ):
            value.baddbmm_(shares, errors_GBR)
            torch.clamp(functional.softshrink(value, shift).round_(), low, high, out=rounded)
            error.sub_(rounded)
    return rounded_GLR.mT
