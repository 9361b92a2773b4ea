"""Changing a weight column by column while the later columns make up for the error.

This is the update that GPTQ (Frantar et al., 2022) and SparseGPT (Frantar and Alistarh, 2023)
share: it keeps the layer's outputs on the calibration inputs as close as it can.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from runner.plugin_api import Layer

BLOCK = 128
_DAMPING = 0.01
_MAX_COLUMNS = 2**15  # a Hessian of 4 GiB


def objection(layer: Layer, algorithm: str) -> str | None:
    if layer.kind == "transposed convolution":
        return f"{algorithm} does not serve transposed convolutions"
    if layer.columns > _MAX_COLUMNS:
        return f"{algorithm} takes at most {_MAX_COLUMNS} inputs per output, not {layer.columns}"
    return layer.hidden_input and f"{algorithm} needs the layer's inputs, and {layer.hidden_input}"


def inverse_factor(hessian: Tensor) -> Tensor:
    """Upper triangular U with `UT U` the damped inverse, for [groups, columns, columns].

    Damping keeps it finite with dead inputs, or fewer samples than columns.
    """
    mean = hessian.diagonal(dim1=1, dim2=2).mean(dim=1)[:, None, None]
    # The Cholesky factor of the reversed matrix gives U with one inversion of a triangle.
    reverse = hessian.flip(1, 2).div_(mean.masked_fill(mean == 0, 1.0))
    for damping in (_DAMPING, 10 * _DAMPING, 100 * _DAMPING):
        reverse.diagonal(dim1=1, dim2=2).add_(damping)
        lower, failed = torch.linalg.cholesky_ex(reverse)
        if not failed.any():
            break
    identity = reverse.zero_()
    identity.diagonal(dim1=1, dim2=2).fill_(1.0)
    if failed.any():
        return identity
    upper: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False, out=identity)
    return upper.flip(1, 2)


def compensate(
    matrix: Tensor,
    factor: Tensor,
    settle: Callable[[int, Tensor], Tensor],
    block_size: int = BLOCK,
) -> Tensor:
    """The matrix after `settle` has fixed every column in turn.

    Args:
        settle: takes a column's index and [columns left in its block, rows], which starts with
            that column's present values, and returns its final ones.
    """
    groups, rows = len(factor), len(matrix)
    work_CR = matrix.T.clone(memory_format=torch.contiguous_format)
    work_GCR = work_CR.view(-1, groups, rows // groups).transpose(0, 1)
    for start, end in _blocks(len(work_CR), block_size):
        errors_GBR = torch.empty_like(work_GCR[:, start:end])
        for column in range(start, end):
            final = settle(column, work_CR[column:end])
            error = (work_CR[column] - final).view(groups, -1) / factor[:, column, column, None]
            errors_GBR[:, column - start] = error
            work_CR[column] = final
            spread = factor[:, column, column + 1 : end, None]
            work_GCR[:, column + 1 : end].addcmul_(spread, error[:, None], value=-1)
        work_GCR[:, end:].baddbmm_(factor[:, start:end, end:].mT, errors_GBR, alpha=-1)
    return work_CR.T


def _blocks(columns: int, size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, columns)) for start in range(0, columns, size))
