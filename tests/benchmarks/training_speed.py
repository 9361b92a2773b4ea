"""Training `cnn` on Fashion-MNIST: the runner against plain Lightning and a bare torch loop.

python -m tests.benchmarks.training_speed

The contestants take turns, each with one epoch in a process of its own. The fastest turn counts.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time

import torch
from torch.nn import functional as F

from runner_plugins.data.fashion_mnist import FashionMNIST
from runner_plugins.models.cnn import CNN

BATCH, STEPS, TURNS = 128, 430, 5


def parts():
    train = FashionMNIST().load().train
    return CNN((1, 28, 28), 10), train


def optimizers(model):
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    return optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)


def stopwatch():
    import lightning as L

    class Stopwatch(L.Callback):
        def on_train_start(self, *_):
            self.started = time.perf_counter()

        def on_train_end(self, *_):
            self.seconds = time.perf_counter() - self.started

    return Stopwatch()


def bare():
    model, train = parts()
    x, y = train.fetch(torch.arange(len(train)))
    optimizer, schedule = optimizers(model)
    started = time.perf_counter()
    for indices in torch.randperm(len(x)).split(BATCH):
        optimizer.zero_grad()
        F.cross_entropy(model(x[indices]), y[indices]).backward()
        optimizer.step()
        schedule.step()
    return {"seconds": time.perf_counter() - started}


def lightning():
    import lightning as L

    model, train = parts()

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer, schedule = optimizers(self)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    samples = torch.utils.data.TensorDataset(*train.fetch(torch.arange(len(train))))
    watch = stopwatch()
    trainer = L.Trainer(max_epochs=1, callbacks=[watch])
    trainer.fit(Module(), torch.utils.data.DataLoader(samples, BATCH, shuffle=True))
    return {"seconds": watch.seconds}


def ours():
    import runner
    from runner.training.resumable import Resumable

    saving, save = [], Resumable._save

    def timed_save(*arguments):
        started = time.perf_counter()
        save(*arguments)
        saving.append(time.perf_counter() - started)

    Resumable._save = timed_save
    watch = stopwatch()
    job = runner.Runner(runner.compose(["data=fashion_mnist"]))
    job.train(max_epochs=1, limit_val_batches=0, callbacks=[watch])
    return {"seconds": watch.seconds, "saving": sum(saving)}


CONTESTANTS = {"bare torch loop": bare, "plain Lightning": lightning, "runner": ours}


def measure(name):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, name]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__" and sys.argv[1:]:
    figures = CONTESTANTS[sys.argv[1]]()
    print("\n" + json.dumps({**figures, "kb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}))
elif __name__ == "__main__":
    turns = [{name: measure(name) for name in CONTESTANTS} for _ in range(TURNS)]
    measured = {
        name: min((turn[name] for turn in turns), key=lambda it: it["seconds"])
        for name in CONTESTANTS
    }
    mine = measured["runner"]
    print("| | Samples/s | Runner's speed against it | Peak memory | Runner's against it |")
    print("|---|---|---|---|---|")
    for name, it in measured.items():
        print(
            f"| {name} | {55000 / it['seconds']:.0f} | {it['seconds'] / mine['seconds']:.2f} "
            f"| {it['kb'] / 1000:.0f} MB | {mine['kb'] / it['kb']:.2f} |"
        )
    print(f"\nCheckpoints take {mine['saving'] / mine['seconds']:.2%} of the runner's time.")
