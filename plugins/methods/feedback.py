"""From a Hessian, choose the order in which `rate` rounds columns, and who takes on each error.

An input's *energy* is its mean square, as a multiple of the typical input's. Its *own* energy is
that of the part which the inputs after it in the order can't stand in for.

GPTQ rounds the largest inputs first, so that small ones make up for them. That suits a fine grid.
On a coarse one it spends bits on inputs that others could replace outright. So those go first
here: they are mostly rounded to zero, and the rest take over their work.
"""

import math

import torch
from scipy.linalg import lapack
from torch import Tensor

# An energy. A feedback that is large against the weights costs more bits than it saves.
DAMPING = 0.05
# A column goes first if losing it whole costs less than this many times a usual rounding error.
_SPARE_BELOW = 0.6
# Below this step, hardly any column is spare.
_FINEST_STEP = 0.25
# The diagonal is raised by these factors in turn, to cover the rounding errors of huge inputs.
_GAINS = (1.001, 1.1)


def input_relevance(hessian: Tensor) -> Tensor:
    """Return [groups, columns]: 1 for an input of typical energy or more, down to 0 for none."""
    return (hessian.diagonal(dim1=1, dim2=2) / _typical_energy(hessian)).clamp(max=1)


def for_step(
    hessian: Tensor, step: float, memo: dict[str, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the live columns in the order of rounding, and in that order shares and own energies.

    `shares[group, i, j]` is the share of column i's error that a later column j takes on.
    """
    # Powers of two, so that a search factors a Hessian only a few times.
    octave = round(math.log2(max(step, _FINEST_STEP)))
    if "feedback.octave" not in memo or int(memo["feedback.octave"]) != octave:
        memo.pop("feedback.shares", None)  # It can take gigabytes.
        order = _order(hessian, 2.0**octave, memo)
        upper = _upper_factor(hessian, order).to(hessian.device)
        roots = upper.diagonal(dim1=1, dim2=2).clone()
        memo["feedback.order"] = order.to(hessian.device)
        memo["feedback.shares"] = upper.div_(roots[:, None]).triu_(1)
        memo["feedback.energy"] = (roots.square() - DAMPING).clamp(min=0)
        memo["feedback.octave"] = torch.tensor(octave)
    return memo["feedback.order"], memo["feedback.shares"], memo["feedback.energy"]


def _typical_energy(hessian: Tensor) -> float:
    """Return the median of the live inputs' diagonal. A few huge ones would decide the mean."""
    energies = hessian.diagonal(dim1=1, dim2=2).flatten().cpu()
    live = energies[energies > 1e-3 * energies.mean()]
    return float(live.median()) if len(live) else 1.0


def _damped(hessian: Tensor, columns: Tensor, gain: float) -> Tensor:
    """Copy these rows and columns to the CPU, in energies, with a heavier diagonal."""
    damped = hessian.cpu()[:, columns[:, None], columns].div_(_typical_energy(hessian))
    damped.diagonal(dim1=1, dim2=2).mul_(gain).add_(DAMPING)
    return damped


def _order(hessian: Tensor, step: float, memo: dict[str, Tensor]) -> Tensor:
    """Return the spare columns, the least useful first, and then the others."""
    if len(hessian) > 1:
        hessian = hessian.mean(dim=0, keepdim=True)
    if "feedback.ranking" not in memo:
        memo["feedback.ranking"], memo["feedback.pivots"] = _ranking(hessian)
    ranking = memo["feedback.ranking"]
    pivots = memo["feedback.pivots"]

    # In squared steps, a weight's mean square is 1 / step², and a rounding error's is 1 / 12.
    usual_error = pivots.log().mean().exp() / 12
    is_needed = (pivots - DAMPING) / step**2 >= _SPARE_BELOW * usual_error
    count = max(int(is_needed.sum()), 1)
    needed = ranking[:count]

    # Among the needed ones, those with the most own energy go first. The transpose lets LAPACK
    # work in place.
    matrix = _damped(hessian, needed, _GAINS[0])[0].numpy().T
    factor, failed = lapack.spotrf(matrix, lower=True, overwrite_a=True)
    if not failed:
        inverse, _ = lapack.strtri(factor, lower=True, overwrite_c=True)
        replaceability = torch.linalg.vector_norm(torch.from_numpy(inverse), dim=0)
        needed = needed[replaceability.argsort(stable=True)]
    return torch.cat([ranking[count:].flip(0), needed])


def _ranking(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """Rank the live columns of one group by what each adds to those before it, and return that.

    This is Cholesky with pivoting, which torch lacks.
    """
    is_live = hessian[0].diagonal().cpu() > 0
    live = (is_live | ~is_live.any()).nonzero()[:, 0]
    matrix = _damped(hessian, live, _GAINS[0])[0].numpy().T
    factor, places, rank, _ = lapack.spstrf(matrix, tol=0, overwrite_a=True)
    pivots = torch.from_numpy(factor.diagonal() ** 2)
    pivots[rank:] = 0
    return live[torch.from_numpy(places).long() - 1], pivots.clamp(min=DAMPING)


def _upper_factor(hessian: Tensor, order: Tensor) -> Tensor:
    """Return the upper triangular U for which `U @ U.mT` is the damped Hessian in this order."""
    # With the last gain the diagonal dominates, so that one never fails.
    for gain in (*_GAINS, 2.0 * len(order)):
        lower, failures = torch.linalg.cholesky_ex(_damped(hessian, order.flip(0), gain))
        if not failures.any():
            break
    upper: Tensor = lower.flip(1, 2)
    return upper
