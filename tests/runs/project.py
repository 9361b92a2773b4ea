"""A user's project whose inputs stand only in its code, and what tests ask about its runs."""

import os

from tests.command import run

# The label is the second column in `SAME`, and its opposite in `FLIPPED`.
SAME = "1 0 0\n0 1 1\n" * 16
FLIPPED = "1 0 1\n0 1 0\n" * 16
SOURCE = """
import glob, importlib, os, pathlib, signal, subprocess

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

def table(lines):
    rows = torch.tensor(np.loadtxt(lines)).float()
    return TensorDataset(rows[:, :2], rows[:, 2].long())

class Lazy(Dataset):
    '''A file for each sample. Only the training loader asks for those after the first 32.'''
    def __init__(self, count):
        self.count = count
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        label = int(pathlib.Path(f"samples/{index}.txt").read_text())
        return torch.eye(2)[index % 2], label

class Data(L.LightningDataModule):
    def __init__(self, how="path", workers=0, root=None):
        super().__init__()
        self.how, self.workers, self.root = how, workers, root

    def prepare_data(self):
        if self.how == "download" and not os.path.exists(f"{self.root}/rows.txt"):
            os.makedirs(self.root, exist_ok=True)
            subprocess.run(["cp", "shards/0.txt", f"{self.root}/rows.txt"], check=True)

    def rows(self):
        if self.how == "unseen":
            return table(subprocess.check_output(["cat", "shards/0.txt"], text=True).splitlines())
        if self.how == "noisy":
            return TensorDataset(torch.tensor(np.random.default_rng().random((32, 2))).float(),
                                 torch.arange(32) % 2)
        if self.how == "saved":
            torch.save(table(open("shards/0.txt")).tensors, "cache.pt")
            return TensorDataset(*torch.load("cache.pt"))
        if self.how == "tried":
            try:
                return table(open("fixed.txt"))
            except FileNotFoundError:
                return table(open("shards/0.txt"))
        fixed = pathlib.Path("fixed.txt")
        paths = {
            "given": lambda: [os.environ["ROWS"]],
            "beside": lambda: [pathlib.Path(__file__).parent / "shards/0.txt"],
            "exists": lambda: ["fixed.txt" if os.path.exists("fixed.txt") else "shards/0.txt"],
            "is_file": lambda: [fixed if fixed.is_file() else "shards/0.txt"],
            "path": lambda: ["shards/0.txt"],
            "copy": lambda: glob.glob(os.environ["COPY"] + "/*.txt"),
            "glob": lambda: glob.glob("shards/*.txt"),
            "pathlib": lambda: pathlib.Path("shards").rglob("*.txt"),
            "listdir": lambda: [f"shards/{name}" for name in os.listdir("shards") if "txt" in name],
            "download": lambda: [f"{self.root}/rows.txt"],
        }[self.how]()
        return table([line for path in sorted(paths) for line in open(path)])

    def train_dataloader(self):
        if self.how == "lazy":
            return DataLoader(Lazy(96), 8, num_workers=self.workers)
        return self.val_dataloader()

    def val_dataloader(self):
        if self.how == "noisy":
            return DataLoader(range(32), 8, collate_fn=lambda _: self.rows()[:8])
        return DataLoader(Lazy(32) if self.how == "lazy" else self.rows(), 8)

class Net(nn.Module):
    def __init__(self, helper=None):
        super().__init__()
        self.act = importlib.import_module(helper + "s").act if helper else nn.Identity()
        self.first, self.last = nn.Linear(2, 32), nn.Linear(32, 2)
    def forward(self, x):
        return self.last(self.act(self.first(x)))

class Events(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        if "LOG" in os.environ:
            with open(os.environ["LOG"], "a") as file:
                file.write("epoch ")
        if trainer.current_epoch == 1 and "KILL" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        if "EDIT" in os.environ:
            subprocess.run(["cp", os.environ["EDIT"], "shards/0.txt"], check=True)
        if "CACHE" in os.environ:
            pathlib.Path(os.environ["CACHE"]).write_text(str(os.getpid()))
            pathlib.Path(os.environ["CACHE"]).read_text()
"""
EXPERIMENT = """# @package _global_
defaults:
  - override /model: mine
  - override /data: mine
  - override /exporter: none
trainer: {max_epochs: 3}
optimizer: {lr: 0.1}
runtime: {mode: default}
observers: [logging, progress, events]
callbacks: {events: {_target_: mine.Events}}
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.write("mine.py", SOURCE)
        self.write("shards/0.txt", SAME)
        self.write("conf_/experiment/mine.yaml", EXPERIMENT)
        self.write("conf_/model/mine.yaml", "_target_: mine.Net\nhelper: null\n")
        self.write("conf_/data/mine.yaml", "_target_: mine.Data\n")

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        before = path.stat().st_mtime if path.exists() else None
        path.write_text(text)
        if before is not None and path.suffix == ".py":
            # Python keeps the bytecode of a source of the same size and the same second.
            os.utime(path, (before + 2, before + 2))

    def run(self, *arguments, code=0, **environment):
        words = ("--config-dir", "conf_", "experiment=mine", *arguments)
        return run(self.folder, *words, code=code, environment=environment)

    def directories(self):
        return sorted(self.folder.glob("outputs/run-*"))


def is_repeat(ended):
    return "This run is finished" in ended.output


def stages(ended):
    assert not is_repeat(ended), ended.output
    return ended.result["stages"]["train"], ended.result["stages"]["optimize"]
