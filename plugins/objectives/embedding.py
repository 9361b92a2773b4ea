"""Models that turn a sample into a vector, to be compared with other samples' vectors."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from runner.plugin_api import Agreement, Kept, Objective, main_output

_NEIGHBOURS = 10
_QUERIES_AT_ONCE = 512
# Copies of one sample are equally near, up to the order of a sum.
_TIE = 1e-6


class Embedding(Objective):
    """Agreement is the share of each sample's 10 nearest neighbours, by cosine, that stay so.

    The cosine to the float model's own vector would hide the damage: at 0.99, a sixth of the
    neighbours can be others.
    """

    least_samples = 10 * _NEIGHBOURS

    def keep(self, outputs: Any, counted: Tensor | None) -> Kept:
        return [F.normalize(_vectors(outputs, counted), dim=1).cpu()]

    def agreement(self, ours: list[Kept], theirs: list[Kept]) -> Agreement:
        our_vectors = torch.cat([vectors for (vectors,) in ours])
        their_vectors = torch.cat([vectors for (vectors,) in theirs])
        samples = len(their_vectors)
        neighbours = min(_NEIGHBOURS, samples - 1)
        if neighbours == 0:
            return Agreement.of_counts(torch.zeros(1), torch.zeros(1))

        kept = []
        for queries in torch.arange(samples).split(_QUERIES_AT_ONCE):
            found = _cosines(our_vectors, queries).topk(neighbours).indices
            their_cosines = _cosines(their_vectors, queries)
            farthest = their_cosines.topk(neighbours).values[:, -1:]
            kept.append((their_cosines.gather(1, found) >= farthest - _TIE).sum(dim=1))
        agreed = torch.cat(kept) * our_vectors.isfinite().all(dim=1)
        return Agreement.of_counts(agreed, torch.full((samples,), neighbours))

    def distance(
        self, outputs: Any, float_outputs: Any, counted: Tensor | None, temperature: float
    ) -> Tensor:
        """Return the squared error as a share of the vectors' own size."""
        theirs = _vectors(float_outputs, counted)
        size = theirs.square().mean().clamp(min=1e-30)
        return F.mse_loss(_vectors(outputs, counted), theirs) / size

    def columns(self, predictions: Tensor) -> dict[str, Any]:
        return {"embedding": predictions.float().numpy()}


def _vectors(outputs: Any, counted: Tensor | None) -> Tensor:
    """Return [samples, width]. A sequence of vectors or a feature map is averaged."""
    values = main_output(outputs).float()
    if values.ndim > 3:
        return values.flatten(2).mean(dim=2)
    if values.ndim < 3:
        return values.reshape(len(values), -1)
    if counted is None or counted.shape != values.shape[:2]:
        return values.mean(dim=1)
    weights = counted[..., None].float()
    return (values * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=1)


def _cosines(vectors: Tensor, queries: Tensor) -> Tensor:
    """Return [queries, samples], in which no sample is its own neighbour."""
    cosines = vectors[queries] @ vectors.T
    cosines[torch.arange(len(queries)), queries] = -torch.inf
    return cosines
