"""Change a weight column by column while the later columns make up for the error.

This is the update that GPTQ (Frantar et al., 2022) and SparseGPT (Frantar and Alistarh, 2023)
share: it keeps the layer's outputs on the calibration inputs as close as it can.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from runner.plugin_api import Layer, PackedWeight

BLOCK = 128
_DAMPING = 0.01
_MAX_COLUMNS = 2**15  # a Hessian of 4 GiB


def unsupported_reason(layer: Layer, algorithm: str) -> str | None:
    """Say why `algorithm` can't get or hold this layer's Hessian, or return None if it can."""
    if layer.kind == "transposed convolution":
        return f"{algorithm} does not serve transposed convolutions"
    if layer.columns > _MAX_COLUMNS:
        return f"{algorithm} takes at most {_MAX_COLUMNS} inputs per output, not {layer.columns}"
    if layer.unseen_input:
        return f"{algorithm} needs the layer's inputs, and {layer.unseen_input}"
    return None


def inverse_factor(
    hessian: Tensor, least_damping: float = _DAMPING, order: Tensor | None = None
) -> Tensor:
    """Return the upper triangular U for which `U.mT @ U` is the inverse of the damped Hessian.

    Both are [groups, columns, columns]. Damping keeps the inverse finite with dead inputs, or
    with fewer samples than columns. If no damping helps, U is the identity, which compensates
    for nothing.

    `least_damping` is a share of the diagonal's mean. With `order`, U is for the columns in that
    order.
    """
    if order is not None:
        hessian = hessian[:, order[:, None], order]
    mean_diagonal = hessian.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None]
    mean_diagonal = mean_diagonal.masked_fill(mean_diagonal == 0, 1.0)
    # The Cholesky factor of the reversed matrix gives U with one inversion of a triangle.
    flipped = hessian.flip(1, 2).div_(mean_diagonal)
    del hessian
    for damping in sorted({least_damping, _DAMPING, 10 * _DAMPING, 100 * _DAMPING}):
        flipped.diagonal(dim1=1, dim2=2).add_(damping)
        lower, failed = torch.linalg.cholesky_ex(flipped)
        if not failed.any():
            break

    # A Hessian can take gigabytes, so the identity and then the inverse reuse this memory.
    identity = flipped.zero_()
    identity.diagonal(dim1=1, dim2=2).fill_(1.0)
    if failed.any():
        return identity
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False, out=identity)
    del lower
    return inverse.flip(1, 2)


def compensate(
    matrix: Tensor,
    factor: Tensor,
    compress_column: Callable[[int, Tensor], Tensor],
    block_size: int = BLOCK,
) -> Tensor:
    """Compress each column in turn, spread its error over the later ones, and return the result.

    The suffixes of names give shapes: G groups, C columns, B columns of a block, R rows.

    Args:
        matrix: [rows, columns]. It is not changed.
        factor: [groups, columns, columns], from `inverse_factor`.
        compress_column: takes a column's index and [columns left in its block, rows], which
            starts with that column's present values, and returns its final values, [rows].
        block_size: how many columns are done before the columns after them are updated.
    """
    groups = len(factor)
    rows, columns = matrix.shape
    work_CR = matrix.T.clone(memory_format=torch.contiguous_format)
    work_GCR = work_CR.view(-1, groups, rows // groups).transpose(0, 1)
    for start in range(0, columns, block_size):
        end = min(start + block_size, columns)
        errors_GBR = torch.empty_like(work_GCR[:, start:end])
        for column in range(start, end):
            final_R = compress_column(column, work_CR[column:end])
            change_GR = (work_CR[column] - final_R).view(groups, -1)
            error_GR = change_GR / factor[:, column, column, None]
            errors_GBR[:, column - start] = error_GR
            work_CR[column] = final_R
            # The rest of the block makes up for the error at once.
            spread = factor[:, column, column + 1 : end, None]
            work_GCR[:, column + 1 : end].addcmul_(spread, error_GR[:, None], value=-1)
        # The later blocks make up for the whole block's errors in one product.
        work_GCR[:, end:].baddbmm_(factor[:, start:end, end:].mT, errors_GBR, alpha=-1)
    return work_CR.T


def gptq(
    matrix: Tensor,
    grid: PackedWeight,
    hessian: Tensor,
    mask: Tensor | None,
    memo: dict[str, Tensor],
) -> Tensor:
    """Round `matrix` to the scales and zero points of `grid`, column by column.

    The grid is fixed beforehand, so that the columns with the largest inputs can go first.
    """
    input_energy = hessian.diagonal(dim1=1, dim2=2).sum(dim=0)
    order = input_energy.argsort(descending=True, stable=True)
    if "gptq" not in memo:
        memo["gptq"] = inverse_factor(hessian, order=order)

    # The suffix GR marks [groups in a row, rows].
    assert grid.scale is not None and grid.zero_point is not None
    scale_GR = grid.scale.T.contiguous()
    lowest_GR = -grid.zero_point.float().expand_as(grid.scale).T.contiguous()
    highest_GR = lowest_GR + (2**grid.bits - 1)
    columns = order.tolist()
    group_size = grid.group_size or len(columns)

    def round_column(position: int, block: Tensor) -> Tensor:
        column = columns[position]
        group = column // group_size
        levels = (block[0] / scale_GR[group]).round_()
        levels.clamp_(lowest_GR[group], highest_GR[group])
        if mask is not None:
            levels *= mask[:, column]
        return levels.mul_(scale_GR[group])

    rounded = compensate(matrix[:, order], memo["gptq"], round_column)
    return rounded[:, order.argsort()]
