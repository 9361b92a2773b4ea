"""Digest the first batch of each split. That shows a change in data that no watch can see."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from runner.compression.tensor.calls import tensors
from runner.data.splits import Loaders
from runner.runs import digests
from runner.runs.inputs.record import BatchDigest


def of_first_batches(loaders: Loaders) -> dict[str, BatchDigest]:
    """Load one batch of each split, as it is before a data module's transfer hooks."""
    found = {}
    splits = {"train": loaders.train, "val": loaders.val, "test": loaders.test}
    for split, batches in splits.items():
        # A generator would lose its first batch for good.
        if batches is None or isinstance(batches.source, Iterator):
            continue
        for batch in batches.head(1):
            found[split] = of_batch(batch)
    return found


def of_batch(batch: Any) -> BatchDigest:
    exact = []
    floats = []
    for tensor in tensors(batch):
        values = _flat(tensor)
        exact.append([list(tensor.shape), str(tensor.dtype)])
        if values.is_floating_point():
            floats.append(_norm_and_weighted_sum(values))
        else:
            exact.append([digests.of_bytes(values.numpy().tobytes())])
    return BatchDigest(digests.of_value(exact), floats)


def _flat(tensor: Tensor) -> Tensor:
    values = tensor.detach().cpu()
    if values.is_sparse:
        values = values.coalesce()
    if values.layout != torch.strided or values.is_nested:
        values = values.values()
    if values.is_complex():
        values = torch.view_as_real(values)
    return values.reshape(-1)


def _norm_and_weighted_sum(values: Tensor) -> tuple[float, float]:
    """Weigh each place differently, so that swapped values show too."""
    finite = values.double().nan_to_num(nan=0.5, posinf=1.0, neginf=-1.0)
    weights = torch.arange(len(finite), dtype=torch.float64).square_().cos_()
    return float(finite.norm()), float(finite @ weights)
