"""Loaders whose order and randomness are functions of (seed, epoch, batch), and so can resume."""

import hashlib
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import attrs
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

Order = Callable[[int], Sequence[Any]]


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def seed_everything(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    np.random.seed(seed)
    random.seed(seed)


def _unchanged(batch: Any) -> Any:
    return batch


@attrs.define(kw_only=True, slots=False, eq=False)
class Batches:
    """Batches from any iterable. It can start an epoch anew, but not enter one in the middle.

    Attributes:
        finish: applied to each batch, for a data module's transfer hooks.
        rank, ranks: this process's place among those that share the batches.
    """

    source: Any
    seed: int
    finish: Callable[[Any], Any] = _unchanged
    batch_size: int | None = None
    epoch: int = 1
    first: int = 0
    rank: int = 0
    ranks: int = 1

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that it starts from the position at its first batch, not its creation.
        seed_everything(seed_from(self.seed, "stream", self.epoch, self.rank))
        yield from map(self.finish, itertools.islice(self.source, self.first, None))

    @cached_property
    def count(self) -> int:
        """The batches in an epoch; for a source without a length that takes one pass."""
        return sum(1 for _ in self.source)

    @property
    def dataset(self) -> Any:
        """Users' hooks read this from `trainer.train_dataloader`."""
        return self.source.dataset if isinstance(self.source, DataLoader) else self.source

    def head(self, count: int) -> "FirstBatches":
        """The first batches of the first epoch, as often as they are asked for."""
        return FirstBatches(attrs.evolve(self, epoch=1, first=0, rank=0, ranks=1), count)


class SizedBatches(Batches):
    @cached_property
    def count(self) -> int:
        return len(self.source)

    def __len__(self) -> int:
        return self.count


@attrs.frozen
class FirstBatches:
    batches: Iterable[Any]
    count: int
    pick: Callable[[Any], Any] = _unchanged

    def __iter__(self) -> Iterator[Any]:
        return map(self.pick, itertools.islice(self.batches, self.count))


@attrs.define(kw_only=True, slots=False, eq=False)
class IndexedBatches(SizedBatches):
    """Batches of a map-style data set. Starting at batch n loads none before it.

    Attributes:
        order: from an epoch's seed to its lists of sample indices.
    """

    order: Order
    collate: Callable[[Any], Any] = default_collate
    workers: int = 0
    worker_init: Callable[[int], None] | None = None

    @cached_property
    def count(self) -> int:
        return len(self.order(self.seed)) // self.ranks

    def __iter__(self) -> Iterator[Any]:
        order = self.order(seed_from(self.seed, "order", self.epoch))
        positions = range(self.rank, len(order) // self.ranks * self.ranks, self.ranks)
        keys = ((seed_from(self.seed, self.epoch, at), order[at]) for at in positions[self.first :])
        maker = _BatchMaker(self.source, self.collate)
        batches: Iterable[Any] = map(maker.__getitem__, keys)
        if self.workers:
            batches = DataLoader(
                maker,
                sampler=keys,
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=self.workers,
                worker_init_fn=partial(_start_worker, self.worker_init),
                pin_memory=torch.cuda.is_available(),
            )
        yield from map(self.finish, batches)


def _start_worker(users_own: Callable[[int], None] | None, worker: int) -> None:
    # Ctrl-C goes to the whole process group, and a dead worker would end the run before it saves.
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    if users_own:
        users_own(worker)


@attrs.frozen
class _BatchMaker(Dataset[Any]):
    samples: Any
    collate: Callable[[Any], Any]

    def __getitem__(self, key: tuple[int, Any]) -> Any:
        seed, indices = key
        seed_everything(seed)
        if isinstance(indices, torch.Tensor):
            if hasattr(self.samples, "fetch"):
                return self.samples.fetch(indices)
            indices = indices.tolist()
        if not isinstance(indices, list | tuple):
            return self.collate(self.samples[indices])
        if many := getattr(self.samples, "__getitems__", None):
            return self.collate(many(indices))
        return self.collate([self.samples[index] for index in indices])


def of_dataset(samples: Any, batch_size: int, workers: int, seed: int, *, shuffle: bool) -> Batches:
    def order(epoch_seed: int) -> Any:
        if not shuffle:
            return torch.arange(len(samples)).split(batch_size)
        generator = torch.Generator().manual_seed(epoch_seed)
        batches = torch.randperm(len(samples), generator=generator).split(batch_size)
        # Batch norm can't train on a single sample.
        lonely = len(batches) > 1 and len(batches[-1]) == 1 < batch_size
        return batches[:-1] if lonely else batches

    return IndexedBatches(
        source=samples, order=order, batch_size=batch_size, workers=workers, seed=seed
    )


def _has_length(loader: Any) -> bool:
    try:
        return len(loader) >= 0
    except (TypeError, NotImplementedError):
        return False


def of_loader(
    loader: Any, seed: int, finish: Callable[[Any], Any], batch_size: int | None = None
) -> Batches:
    """A user's loader. A DataLoader keeps its data set, sampler and collation."""
    plain = isinstance(loader, DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    if not plain or isinstance(loader.dataset, IterableDataset):
        kind = SizedBatches if _has_length(loader) else Batches
        size = getattr(loader, "batch_size", None)
        return kind(source=loader, seed=seed, finish=finish, batch_size=size)
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if batch_size and loader.batch_size:
        sampler = torch.utils.data.BatchSampler(loader.sampler, batch_size, loader.drop_last)

    def order(epoch_seed: int) -> Sequence[Any]:
        seed_everything(epoch_seed)
        for part in (sampler, loader.sampler):
            if isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.manual_seed(epoch_seed)
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch_seed)
        return list(sampler)

    return IndexedBatches(
        source=loader.dataset,
        order=order,
        batch_size=batch_size or loader.batch_size,
        collate=loader.collate_fn,
        workers=loader.num_workers,
        worker_init=loader.worker_init_fn,
        seed=seed,
        finish=finish,
    )
