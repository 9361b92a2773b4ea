"""Make a data set's `StopIteration` an error. A loader would take it for the end of the epoch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

_END = object()


def guarded_read(dataset: Any, read: Callable[[Any], Any], indices: Any) -> Any:
    """Call `read(indices)`, which reads from a map-style data set."""
    try:
        return read(indices)
    except StopIteration as error:
        raise RuntimeError(
            f"data: {type(dataset).__name__} raised StopIteration while a batch was read. That "
            "would end the epoch early, so the run stops here. Look for a bare next() in it."
        ) from error


def guarded_batches(loader: Any) -> Iterator[Any]:
    """Iterate over a loader that reads its own samples, with its data sets guarded.

    They are guarded only while a batch is read, so that the user's hooks see their own objects.
    """
    data_loaders = _map_style_loaders(loader)
    with _guarding(data_loaders):
        batches = iter(loader)
    while True:
        with _guarding(data_loaders):
            batch = next(batches, _END)
        if batch is _END:
            return
        yield batch


def _map_style_loaders(loader: Any) -> list[DataLoader[Any]]:
    """Find the loader itself, and the DataLoaders that a wrapper holds as attributes."""
    attributes = dict(getattr(loader, "__dict__", {}))
    attributes.pop("dataset", None)  # It may be a long list of samples.
    found = list(_data_loaders_in(attributes))
    if isinstance(loader, DataLoader):
        found.append(loader)
    return [
        data_loader
        for data_loader in found
        if "dataset" in vars(data_loader) and not isinstance(data_loader.dataset, IterableDataset)
    ]


def _data_loaders_in(value: Any) -> Iterator[DataLoader[Any]]:
    if isinstance(value, DataLoader):
        yield value
    elif isinstance(value, dict):
        yield from _data_loaders_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _data_loaders_in(item)


@contextmanager
def _guarding(loaders: list[DataLoader[Any]]) -> Iterator[None]:
    datasets = [loader.dataset for loader in loaders]
    # A DataLoader refuses an assignment to `dataset`.
    for loader, dataset in zip(loaders, datasets, strict=True):
        vars(loader)["dataset"] = _GuardedDataset(dataset)
    try:
        yield
    finally:
        for loader, dataset in zip(loaders, datasets, strict=True):
            vars(loader)["dataset"] = dataset


class _GuardedDataset:
    """Reads samples under the guard, and passes all else on to the data set."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return guarded_read(self._dataset, self._dataset.__getitem__, index)

    def __getitems__(self, indices: Any) -> Any:
        return guarded_read(self._dataset, partial(read_samples, self._dataset), indices)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _GuardedDataset, (self._dataset,)


def read_samples(dataset: Any, indices: Any) -> Any:
    """Read the samples of one batch, as a DataLoader does."""
    read_many = getattr(dataset, "__getitems__", None)
    if read_many:
        return read_many(indices)
    return [dataset[index] for index in indices]
