"""Loaders whose order and randomness are functions of (seed, epoch, batch), and so can resume."""

import hashlib
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import attrs
import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, default_collate

from runner.data.stop_iteration import guarded_batches, guarded_read, read_samples
from runner.system import file_watch

Order = Callable[[int], Sequence[Any]]


def seed_from(*parts: object) -> int:
    """Hash the parts into a 32-bit seed that is the same in every process."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest)


def seed_torch(seed: int) -> None:
    """Seed the CPU and the GPUs. `torch.manual_seed` is too slow to be called for every batch."""
    torch.default_generator.manual_seed(seed)
    if torch.utils.data.get_worker_info() is not None:
        return  # A loader's worker may be forked, and must then leave the GPUs alone.
    if torch.cuda.is_initialized() or _has_cuda():
        torch.cuda.manual_seed_all(seed)
    if torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)


@cache
def _has_cuda() -> bool:
    return torch.cuda.is_available()


def seed_everything(seed: int) -> None:
    """Seed the global generators of torch, numpy and Python."""
    seed_torch(seed)
    np.random.seed(seed)
    random.seed(seed)


def _unchanged(batch: Any) -> Any:
    return batch


@attrs.define(kw_only=True, slots=False, eq=False)
class Batches:
    """Batches from any iterable. It can start an epoch anew, but not enter one in the middle.

    Attributes:
        epoch, first_batch: where the next pass begins. Epochs count from 1 and batches from 0.
        rank, world_size: this process's place among those that share the batches.
    """

    source: Any
    seed: int
    batch_size: int | None = None
    epoch: int = 1
    first_batch: int = 0
    rank: int = 0
    world_size: int = 1

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that it starts from the position at its first batch, not its creation.
        seed_everything(seed_from(self.seed, "stream", self.epoch, self.rank))
        yield from itertools.islice(guarded_batches(self.source), self.first_batch, None)

    @cached_property
    def count(self) -> int:
        """The batches in an epoch; for a source without a length that takes one pass."""
        return sum(1 for _ in guarded_batches(self.source))

    def count_up_to(self, limit: int) -> int:
        """Return `count`, or `limit` if that is less. The source may be endless."""
        return sum(1 for _ in itertools.islice(guarded_batches(self.source), limit))

    @property
    def dataset(self) -> Any:
        """Users' hooks read this from `trainer.train_dataloader`."""
        if isinstance(self.source, DataLoader):
            return self.source.dataset
        return self.source

    def head(self, count: int) -> "FirstBatches":
        """Return the first batches of the first epoch, the same on every pass."""
        from_start = attrs.evolve(self, epoch=1, first_batch=0, rank=0, world_size=1)
        return FirstBatches(from_start, count)

    def by_length(self, count: int) -> "Batches":
        """Regroup the samples of the first `count` batches so that they need less padding."""
        return self


class SizedBatches(Batches):
    """Batches from an iterable that knows its length."""

    @cached_property
    def count(self) -> int:
        return len(self.source)

    def count_up_to(self, limit: int) -> int:
        return min(limit, self.count)

    def __len__(self) -> int:
        return self.count


@attrs.frozen
class FirstBatches:
    """The first `count` batches, or the part of each that `pick` takes."""

    batches: Iterable[Any]
    count: int
    pick: Callable[[Any], Any] = _unchanged

    def __iter__(self) -> Iterator[Any]:
        for batch in itertools.islice(self.batches, self.count):
            yield self.pick(batch)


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
    _regrouped: dict[int, Batches] = attrs.field(factory=dict, init=False)

    @cached_property
    def count(self) -> int:
        return len(self.order(self.seed)) // self.world_size

    def __iter__(self) -> Iterator[Any]:
        requests = self._requests()
        maker = _BatchMaker(self.source, self.collate)
        if not self.workers:
            yield from (maker[request] for request in requests)
            return
        batches = DataLoader(
            maker,
            sampler=requests,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.workers,
            worker_init_fn=partial(_start_worker, self.worker_init),
            pin_memory=torch.cuda.is_available(),
        )
        for number, batch in enumerate(batches, start=self.first_batch):
            # Transfer hooks draw their random numbers in this process.
            seed_everything(seed_from(self.seed, "transfer", self.epoch, number, self.rank))
            yield batch

    def by_length(self, count: int) -> Batches:
        if not hasattr(self.source, "lengths_for_batching") or count < 2:
            return self
        if count not in self._regrouped:
            self._regrouped[count] = self._sorted_by_length(count)
        return self._regrouped[count]

    def _sorted_by_length(self, count: int) -> Batches:
        batches = list(self.order(self.seed))
        indices = torch.cat(batches[:count])
        ranked = indices[self.source.lengths_for_batching()[indices].argsort(stable=True)]
        regrouped = ranked.split([len(batch) for batch in batches[:count]])
        # Shuffled, so that any run of batches has short and long samples.
        batches[:count] = random.Random(0).sample(regrouped, count)
        return attrs.evolve(self, order=lambda epoch_seed: batches)

    def _requests(self) -> Iterator[tuple[int, Any]]:
        """Draw the epoch's order. Return the seed and the indices of each batch that is left."""
        order = self.order(seed_from(self.seed, "order", self.epoch))
        # Every rank gets the same number of batches, so those of a last, short round are dropped.
        usable = len(order) - len(order) % self.world_size
        own_positions = range(self.rank, usable, self.world_size)
        return (
            (seed_from(self.seed, self.epoch, position), order[position])
            for position in own_positions[self.first_batch :]
        )


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    # Ctrl-C goes to the whole process group, and a dead worker would end the run before it saves.
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    file_watch.join_parent()
    if users_init is not None:
        users_init(worker)


@attrs.frozen
class _BatchMaker(Dataset[Any]):
    """Makes a whole batch from a seed and the indices of its samples."""

    samples: Any
    collate: Callable[[Any], Any]

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        seed, indices = request
        seed_everything(seed)
        return guarded_read(self.samples, self._read_batch, indices)

    def _read_batch(self, indices: Any) -> Any:
        if isinstance(indices, torch.Tensor):
            if hasattr(self.samples, "fetch"):
                return self.samples.fetch(indices)
            indices = indices.tolist()
        if isinstance(indices, list | tuple):
            return self.collate(read_samples(self.samples, indices))
        # A DataLoader with batch_size=None takes each item for a batch.
        return self.collate(self.samples[indices])


def of_dataset(samples: Any, batch_size: int, workers: int, seed: int, *, shuffle: bool) -> Batches:
    """Batch a map-style data set. With `shuffle`, a last batch of one sample is dropped."""

    def order(epoch_seed: int) -> Any:
        if not shuffle:
            return torch.arange(len(samples)).split(batch_size)
        generator = torch.Generator().manual_seed(epoch_seed)
        batches = torch.randperm(len(samples), generator=generator).split(batch_size)
        # Batch norm can't train on a single sample.
        if batch_size > 1 and len(batches) > 1 and len(batches[-1]) == 1:
            return batches[:-1]
        return batches

    return IndexedBatches(
        source=samples, order=order, batch_size=batch_size, workers=workers, seed=seed
    )


def of_loader(loader: Any, seed: int, batch_size: int | None = None) -> Batches:
    """Wrap a user's loader. A DataLoader keeps its data set, sampler and collation."""
    if _reads_by_index(loader):
        return IndexedBatches(
            source=loader.dataset,
            order=_sampler_order(loader, batch_size),
            batch_size=batch_size or loader.batch_size,
            collate=loader.collate_fn,
            workers=loader.num_workers,
            worker_init=loader.worker_init_fn,
            seed=seed,
        )

    batches_class = SizedBatches if _has_length(loader) else Batches
    own_batch_size = getattr(loader, "batch_size", None)
    return batches_class(source=loader, seed=seed, batch_size=own_batch_size)


def _reads_by_index(loader: Any) -> bool:
    """Tell whether this is a DataLoader over a map-style data set, with no loop of its own."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return not isinstance(loader.dataset, IterableDataset)


def _has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True


def _sampler_order(loader: Any, batch_size: int | None) -> Order:
    """Return a function that seeds the loader's samplers, and draws an epoch from them."""
    if batch_size and loader.batch_size:
        sampler: Any = BatchSampler(loader.sampler, batch_size, loader.drop_last)
    elif loader.batch_sampler is not None:
        sampler = loader.batch_sampler
    else:
        sampler = loader.sampler

    def order(epoch_seed: int) -> Sequence[Any]:
        seed_everything(epoch_seed)
        for part in (sampler, loader.sampler):
            if isinstance(getattr(part, "generator", None), torch.Generator):
                part.generator.manual_seed(epoch_seed)
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch_seed)
        return list(sampler)

    return order
