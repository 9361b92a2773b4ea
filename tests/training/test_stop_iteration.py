"""A data set's StopIteration must fail the run. A loader would take it for the end of the data."""

import json

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from runner.data import batches
from runner.data.splits import _single_loader
from runner.workload.lightning.transfer import lent_transfer_hooks
from tests.command import TOY, run


class Stopping(Dataset):
    def __init__(self, stop_at=5):
        self.stop_at = stop_at

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == self.stop_at:
            raise StopIteration
        return torch.tensor(index)


class Fetching(Stopping):
    def fetch(self, indices):
        return torch.stack([self[int(index)] for index in indices])


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[index] for index in range(8))


class OwnLoop(DataLoader):
    def __iter__(self):
        assert self.dataset.stop_at
        yield from super().__iter__()


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def wrapped(loader):
    return batches.of_loader(loader, 0)


LOADERS = {
    "data set": lambda data: batches.of_dataset(data, 2, 0, 0, shuffle=True),
    "fetch": lambda data: batches.of_dataset(Fetching(data.stop_at), 2, 0, 0, shuffle=False),
    "DataLoader": lambda data: wrapped(DataLoader(data, 2)),
    "workers": lambda data: wrapped(DataLoader(data, 2, num_workers=1)),
    "iterable": lambda data: wrapped(DataLoader(Stream(data), 2)),
    "subclass": lambda data: wrapped(OwnLoop(data, 2)),
    "subclass with workers": lambda data: wrapped(OwnLoop(data, 2, num_workers=1)),
    "wrapper": lambda data: wrapped(Wrapper(DataLoader(data, 2))),
    "combined": lambda data: wrapped(_single_loader({"a": DataLoader(data, 2)}, "train")),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_every_kind_of_loader_fails(kind):
    assert len(list(LOADERS[kind](Stopping(stop_at=99)))) == 4
    failing = LOADERS[kind](Stopping())
    for read in (failing, failing.head(4)):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(iter(read))


def test_hooks_see_the_users_own_data_set():
    data = Stopping(stop_at=99)
    loader = wrapped(OwnLoop(data, 2))
    assert [loader.dataset is data for _ in loader] == [True] * 4


def test_a_transfer_hook_cannot_end_the_epoch_either():
    class Data(L.LightningDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            raise StopIteration

    module = L.LightningModule()
    with lent_transfer_hooks(module, Data()), pytest.raises(RuntimeError, match="StopIteration"):
        module.on_after_batch_transfer(torch.zeros(1), 0)


STOPPING_DATA = """
import toy
from torch.utils.data import DataLoader

class Points(toy.Points):
    def __getitem__(self, index):
        if index == 40:
            raise StopIteration
        return super().__getitem__(index)

class Data(toy.Data):
    def __init__(self, split):
        super().__init__()
        setattr(self, f"{split}_dataloader", lambda: DataLoader(Points(64, 0), 16))
"""
STAGES = {
    "training": ["+data.split=train"],
    "validation": ["+data.split=val"],
    "calibration": ["+data.split=train", "trainer.max_epochs=0", "optimization=int4"],
    "scoring": ["+data.split=test", "trainer.max_epochs=0"],
}


@pytest.mark.parametrize("stage", STAGES)
def test_every_stage_fails(project, stage):
    (project / "stopping.py").write_text(STOPPING_DATA)
    failed = run(project, *TOY, "data._target_=stopping.Data", *STAGES[stage], code=1)
    assert "Points raised StopIteration" in failed.output
    (result,) = project.glob("outputs/*/result.json")
    assert json.loads(result.read_text())["status"] == "failed"
