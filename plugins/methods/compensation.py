"""Change a weight column by column while the later columns make up for the error.

This is the update that GPTQ (Frantar et al., 2022) and SparseGPT (Frantar and Alistarh, 2023)
share: it keeps the layer's outputs on the calibration inputs as close as it can.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from runner.plugin_api import Layer

BLOCK = 128
_DAMPING = 0.01
_LEAST_DAMPING = 1e-5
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


def inverse_factor(hessian: Tensor, share_of_median: float | None = None) -> Tensor:
    """Return the upper triangular U for which `U.mT @ U` is the inverse of the damped Hessian.

    Both are [groups, columns, columns]. Damping keeps the inverse finite with dead inputs, or
    with fewer samples than columns. If no damping helps, U is the identity, which compensates
    for nothing.

    The damping is a hundredth of the diagonal's mean, unless `share_of_median` is given.
    """
    mean_diagonal = hessian.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None]
    mean_diagonal = mean_diagonal.masked_fill(mean_diagonal == 0, 1.0)
    # The Cholesky factor of the reversed matrix gives U with one inversion of a triangle.
    flipped = hessian.flip(1, 2).div_(mean_diagonal)
    dampings = [_DAMPING, 10 * _DAMPING, 100 * _DAMPING]
    if share_of_median is not None:
        median = float(flipped.diagonal(dim1=1, dim2=2).flatten().sort().values.chunk(2)[0][-1])
        dampings.insert(0, max(share_of_median * median, _LEAST_DAMPING))
    for damping in dampings:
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
