"""Which number judges a model, and measuring it on a split."""

import math
import re
from typing import Any, Literal

import attrs
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from runner.data.batches import Batches, FirstBatches
from runner.errors import UserError, suggest
from runner.training.supervised import SCORES, Supervised
from runner.workload.lightning.hooks import in_trainer, join
from runner.workload.lightning.quiet import probe_trainer
from runner.workload.workload import Workload

_HIGHER = re.compile(r"acc|f1|auc|auroc|r2|iou|dice|precision|recall|psnr|ssim|bleu", re.I)
_LOWER = re.compile(r"loss|err|mse|mae|nll|perplexity|ppl", re.I)
_SPLIT = re.compile(r"^(val|valid|validation|test)[_/]")


@attrs.frozen
class Score:
    """A metric's name, without a `val_` or `test_` prefix, and its direction.

    Attributes:
        loop: the loop that logs it, if only one of the two does.
        monitors: all that validation logs.
    """

    name: str
    mode: Literal["max", "min"]
    loop: str | None = None
    monitors: tuple[str, ...] = ()

    def pick(self, metrics: dict[str, Any]) -> float | None:
        values = [value for key, value in metrics.items() if _names(key, self.name)]
        return float(values[0]) if values else None

    def signed(self, value: float) -> float:
        """The value, turned so that higher is better."""
        return value if self.mode == "max" else -value

    def drop(self, before: float, after: float | None) -> float:
        """Return how much worse `after` is, without the last digits that subtraction leaves."""
        if after is None or not math.isfinite(after):
            return math.inf
        return float(f"{self.signed(before) - self.signed(after):.12g}")


def _names(key: str, name: str) -> bool:
    return bool(_SPLIT.match(key) or not key.startswith("train")) and _SPLIT.sub("", key) == name


def as_lightning(model: nn.Module, workload: Workload) -> LightningModule:
    return model if isinstance(model, LightningModule) else Supervised(model, workload)


def evaluate(
    trainer: Trainer,
    module: LightningModule,
    batches: Batches | FirstBatches,
    loop: str,
    datamodule: Any,
) -> dict[str, float]:
    join(trainer, datamodule)
    with in_trainer(module):
        results = getattr(trainer, loop)(module, dataloaders=batches, verbose=False)
    return dict(results[0]) if results else {}


def find_score(model: nn.Module, workload: Workload) -> Score:
    """Read `objective`, and prove on one batch that the model gives that score."""
    objective, module = workload.objective, as_lightning(model, workload)
    wanted = objective.score and _SPLIT.sub("", objective.score)
    steps = {"validate": "validation_step", "test": "test_step"}
    found = {
        loop: list(_probe(module, workload, loop))
        for loop, step in steps.items()
        if is_overridden(step, module)
    }
    logged: dict[str, str | None] = {}
    for loop, names in found.items():
        for name in dict.fromkeys(_SPLIT.sub("", name) for name in names):
            logged[name] = None if name in logged else loop
    if isinstance(module, Supervised):
        own = SCORES[workload.data.info.kind][0]
        wanted = wanted or next(iter(objective.metrics), own if own in logged else "loss")
    elif not wanted:
        likely = list(filter(_HIGHER.search, logged)) or list(filter(_LOWER.search, logged))
        wanted = likely[0] if len(likely) == 1 else None
    if not logged:
        raise UserError(
            f"model: {type(model).__name__} logs nothing in a validation_step or test_step, so it "
            'can\'t be scored. Call self.log("val_loss", loss) in one.'
        )
    if wanted is None or wanted not in logged:
        problem = f'"{objective.score}" is not logged' if wanted else "name the metric that counts"
        raise UserError(f"objective.score: {problem}.{suggest(wanted or '', logged)}")
    mode = objective.mode or _direction(wanted, module)
    return Score(wanted, mode, logged[wanted], tuple(found.get("validate", ())))


def _probe(module: LightningModule, workload: Workload, loop: str) -> dict[str, float]:
    batch = FirstBatches([workload.data.first_batch], 1)
    try:
        with torch.random.fork_rng(devices=[]):
            return evaluate(probe_trainer(), module, batch, loop, workload.data.loaders.module)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"model: its outputs can't be scored against a batch of the data: "
            f"{type(error).__name__}: {error}. Check the number of outputs, and objective.loss."
        ) from error


def _direction(name: str, module: LightningModule) -> Literal["max", "min"]:
    metrics: Any = module.metrics if isinstance(module, Supervised) else {}
    higher = getattr(metrics[name], "higher_is_better", None) if name in metrics else None
    if higher is None and bool(_HIGHER.search(name)) != bool(_LOWER.search(name)):
        higher = bool(_HIGHER.search(name))
    if higher is None:
        raise UserError(f'objective.mode: is a higher "{name}" better? Set it to max or min.')
    return "max" if higher else "min"
