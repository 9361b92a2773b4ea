"""Weighted means and covariances of a layer's inputs, summed over batches."""

import torch
from torch import Tensor

# Wider products are taken in strips, so that only one half of a symmetric matrix is computed.
_STRIP = 512
# The ridge on a covariance, as a share of its diagonal: the least, and what each column for each
# sample adds. With few samples, a fit should stay near the weights that it starts from.
_LEAST_DAMPING = 1e-4
_DAMPING_PER_COLUMN = 0.05


class Moments:
    """Of inputs [groups, samples, columns], and of any targets [groups, samples, rows]."""

    def __init__(self) -> None:
        self.total = 0.0
        self._total_of_squares = 0.0
        self._sums: dict[str, Tensor] = {}
        self._origins: dict[str, Tensor] = {}

    def add(self, weights: Tensor, inputs: Tensor, targets: Tensor | None = None) -> None:
        """Add samples, each with its weight."""
        if not len(weights):
            return
        self.total += float(weights.sum())
        self._total_of_squares += float(weights.square().sum())
        roots = weights.sqrt()[:, None]
        x = self._scaled("x", inputs, roots)
        if "xx" not in self._sums:
            self._sums["xx"] = x.new_zeros(len(x), x.shape[2], x.shape[2])
        for start in range(0, x.shape[2], _STRIP):
            strip = slice(start, start + _STRIP)
            self._sums["xx"][:, strip, start:] += x[..., strip].mT @ x[..., start:]
        if targets is not None:
            self._accumulate("xy", x.mT @ self._scaled("y", targets, roots))

    def _scaled(self, name: str, samples: Tensor, roots: Tensor) -> Tensor:
        # Sums around a point near the mean lose less to rounding than sums around zero.
        origin = self._origins.setdefault(name, samples.mean(dim=1, keepdim=True))
        scaled = (samples - origin).mul_(roots)
        self._accumulate(name, roots.mT @ scaled)
        return scaled

    def _accumulate(self, name: str, value: Tensor) -> None:
        self._sums[name] = value.add_(self._sums.get(name, 0.0))

    def mean(self, name: str) -> Tensor:
        """Return the mean of "x" or "y", as [groups, 1, size]."""
        return self._origins[name] + self._sums[name] / self.total

    def product(self, other: str, *, centred: bool) -> Tensor:
        """Return the mean of `xT other`. If `centred`, that is the covariance."""
        sums = self._sums["x" + other]
        if other == "x":
            sums = sums.triu() + sums.triu(1).mT
        drift = self._sums["x"].mT / self.total
        product = torch.baddbmm(sums / self.total, drift, self._sums[other] / self.total, alpha=-1)
        if not centred:
            product.baddbmm_(self.mean("x").mT, self.mean(other))
        return product

    def ridge(self, hessian: Tensor) -> Tensor:
        """Return what to add to the diagonal of `product("x")`, as [groups, columns]."""
        samples = self.total**2 / self._total_of_squares
        damping = _LEAST_DAMPING + _DAMPING_PER_COLUMN * hessian.shape[2] / samples
        diagonal = hessian.diagonal(dim1=1, dim2=2).clamp(min=0)
        typical = diagonal.mean(dim=1, keepdim=True)
        typical = torch.where(typical > 0, typical, 1.0)
        return damping * (diagonal + typical) / 2
