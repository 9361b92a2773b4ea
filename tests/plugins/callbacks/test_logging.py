import itertools
import logging
import re
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils._python_dispatch import TorchDispatchMode

from runner.errors import UserError
from runner.training import position
from runner_plugins.callbacks import logging as module
from runner_plugins.callbacks.logging import LoggingCallback
from runner_plugins.callbacks.progress import TerminalBar

pytestmark = pytest.mark.filterwarnings("ignore")


class Counting(L.LightningModule):
    """Its loss is the batch's number; a training step takes 2 s and an evaluation step 100 s."""

    def __init__(self, clock):
        super().__init__()
        self.weight, self.clock = torch.nn.Parameter(torch.zeros(())), clock

    def training_step(self, batch, batch_idx):
        self.clock.now += 2
        self.log_dict({"a/acc": 0.25, "b/acc": 0.75})
        return self.weight * 0 + batch

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.clock.now += 100

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def model(monkeypatch, caplog):
    caplog.set_level(logging.INFO, module.__name__)
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return Counting(clock)


def trainer(*callbacks, **args):
    bar = any(isinstance(callback, TerminalBar) for callback in callbacks)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    return L.Trainer(callbacks=list(callbacks), enable_progress_bar=bar, **{**quiet, **args})


def lines(caplog, start=""):
    found = [record.message for record in caplog.records if record.name == module.__name__]
    return [line for line in found if line.startswith(start)]


def test_epoch_lines_hold_means_and_the_tail(model, caplog, tmp_path):
    logger = CSVLogger(tmp_path)
    trainer(LoggingCallback(3), max_epochs=2, logger=logger).fit(model, range(5))
    assert lines(caplog)[2:] == [
        "Epoch 2: 3/5, ETA: 0:00:04, 0.5it/s, a/acc: 0.2500, b/acc: 0.7500, loss: 1.0000",
        "Epoch 2: 5/5, ETA: 0:00:00, 0.5it/s, a/acc: 0.2500, b/acc: 0.7500, loss: 3.5000",
    ]
    assert "0.25,0.75,3.5" in next(tmp_path.rglob("metrics.csv")).read_text()


def test_an_epoch_shorter_than_the_rate_is_printed(model, caplog):
    trainer(LoggingCallback(), max_epochs=1).fit(model, range(2))
    assert [line.split(",")[0] for line in lines(caplog)] == ["Epoch 1: 2/2"]


def test_step_mode_prints_a_step_once_and_stops_its_clock_for_evaluation(model, caplog):
    callback = LoggingCallback(1, epoch_based=False)
    trainer(callback, max_epochs=2, accumulate_grad_batches=2).fit(model, range(4), range(3))
    assert [line.split(", a/")[0] for line in lines(caplog, "Iter")] == [
        f"Iter: {step}/4, ETA: 0:00:{4 * (4 - step):02d}, 0.2it/s" for step in (1, 2, 3, 4)
    ]
    assert lines(caplog, "Iter")[1].endswith("loss: 2.5000")


@pytest.mark.parametrize(
    ("epoch_based", "first"),
    [(True, "Epoch 2: 8/10, ETA: 0:00:04, 0.5it/s"), (False, "Iter: 18/20, ETA: 0:00:04, 0.5it/s")],
)
def test_rate_and_eta_are_true_after_a_resume(model, caplog, epoch_based, first):
    resumed = trainer(LoggingCallback(2, epoch_based), max_epochs=2)
    position.place(resumed, epoch=2, batch=6, step=16, batches_per_epoch=10)
    resumed.fit(model, range(10))
    assert lines(caplog)[0].startswith(first)


def test_an_unknown_length_has_no_eta(model, caplog):
    trainer(LoggingCallback(2), max_epochs=1).fit(model, itertools.islice(itertools.count(), 3))
    assert [line.split(", a/")[0] for line in lines(caplog)] == [
        "Epoch 1: 2, 0.5it/s",
        "Epoch 1: 3, 0.5it/s",
    ]


def test_two_evaluations_in_a_row_with_two_loaders(model, caplog):
    tester = trainer(LoggingCallback(2))
    for _ in range(2):
        tester.test(model, [range(3), range(1)], verbose=False)
    expected = ["Testing: 2/3", "Testing: 3/3", "Testing: 1/1"]
    assert [line.split(",")[0] for line in lines(caplog)] == 2 * expected


def test_a_refresh_rate_of_zero_is_refused():
    with pytest.raises(UserError, match="refresh_rate: 0"):
        LoggingCallback(refresh_rate=0)


def test_values_are_not_fetched_from_the_device_between_lines():
    class Fetches(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += "local_scalar" in str(function)
            return function(*args, **(kwargs or {}))

    callback, outputs = LoggingCallback(5), {"loss": torch.ones(())}
    fake = SimpleNamespace(_results=None, is_last_batch=False, global_step=1, max_steps=-1)
    with Fetches() as fetches:
        for index in range(4):
            manual = SimpleNamespace(automatic_optimization=False)
            callback.on_train_batch_end(fake, manual, outputs, None, index)
        assert fetches.count == 0
        assert callback.state_dict()["sums"] == {"loss": 4.0}
    assert fetches.count == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_the_bar_shows_only_on_a_terminal_and_then_lines_go_to_the_log_alone(
    model, caplog, capsys, monkeypatch, terminal
):
    monkeypatch.setattr("sys.stdout.isatty", lambda: terminal)
    trainer(LoggingCallback(), TerminalBar(), max_epochs=1).fit(model, range(2))
    (record,) = (record for record in caplog.records if record.name == module.__name__)
    assert getattr(record, "file_only", False) is terminal
    assert bool(re.search("Epoch 1, a/acc", capsys.readouterr().out)) is terminal
