"""Find the metric that judges a model, and measure it on a split."""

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
from runner.training.supervised import NetworkSteps, Supervised
from runner.workload.lightning.hooks import connect_datamodule, in_trainer
from runner.workload.lightning.quiet import probe_trainer
from runner.workload.lightning.transfer import lent_transfer_hooks
from runner.workload.workload import Workload

_HIGHER_IS_BETTER = re.compile(
    r"acc|f1|auc|auroc|r2|iou|dice|precision|recall|psnr|ssim|bleu", re.I
)
_LOWER_IS_BETTER = re.compile(r"loss|err|mse|mae|nll|perplexity|ppl", re.I)
_SPLIT_PREFIX = re.compile(r"^(val|valid|validation|test)[_/]")
_RECORD_NAMES = ("{}_best", "best_{}", "{}_max", "max_{}", "{}_min", "min_{}")
_STEP_OF_LOOP = {"validate": "validation_step", "test": "test_step"}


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
        """Return this metric's value among all that were logged; None if it is not there."""
        for key, value in metrics.items():
            is_from_training = key.startswith("train")
            if not is_from_training and _without_split(key) == self.name:
                return float(value)
        return None

    def signed(self, value: float) -> float:
        """Turn the value so that higher is better."""
        if self.mode == "max":
            return value
        return -value

    def drop(self, before: float, after: float | None) -> float:
        """Return how much worse `after` is, without the last digits that subtraction leaves."""
        if after is None or not math.isfinite(after):
            return math.inf
        return float(f"{self.signed(before) - self.signed(after):.12g}")


def as_lightning(model: nn.Module, workload: Workload) -> LightningModule:
    """Wrap a plain module in our own steps. A LightningModule stays as it is."""
    if isinstance(model, LightningModule):
        return model
    if not workload.task.learns_from_labels:
        return NetworkSteps(model, workload)
    return Supervised(model, workload)


def evaluate(
    trainer: Trainer,
    module: LightningModule,
    batches: Batches | FirstBatches,
    loop: str,
    datamodule: Any,
) -> dict[str, float]:
    """Run the Trainer's `loop`, "validate" or "test", and return what the module logs."""
    connect_datamodule(trainer, datamodule)
    with in_trainer(module), lent_transfer_hooks(module, datamodule):
        results = getattr(trainer, loop)(module, dataloaders=batches, verbose=False)
    if not results:
        return {}
    return dict(results[0])


def find_score(model: nn.Module, workload: Workload) -> Score:
    """Read `objective`, and prove on one batch that the model gives that score."""
    objective = workload.objective
    module = as_lightning(model, workload)
    keys_by_loop = {}
    for loop, step in _STEP_OF_LOOP.items():
        if is_overridden(step, module):
            keys_by_loop[loop] = list(_evaluate_one_batch(module, workload, loop))

    loop_by_name = _loop_by_name(keys_by_loop)
    if not loop_by_name:
        raise UserError(
            f"model: {type(model).__name__} logs nothing in a validation_step or test_step, so it "
            'can\'t be scored. Call self.log("val_loss", loss) in one.'
        )

    name = _choose_name(module, workload, list(loop_by_name))
    if name is None:
        raise UserError(f"objective.score: name the metric that counts.{suggest('', loop_by_name)}")
    if name not in loop_by_name:
        raise UserError(
            f'objective.score: "{objective.score}" is not logged.{suggest(name, loop_by_name)}'
        )
    mode = objective.mode
    if mode is None and isinstance(module, Supervised) and module.computes(name):
        mode = workload.task.objective.mode
    mode = mode or _direction(name, module)
    monitors = tuple(keys_by_loop.get("validate", ()))
    return Score(name, mode, loop_by_name[name], monitors)


def _without_split(key: str) -> str:
    return _SPLIT_PREFIX.sub("", key)


def _loop_by_name(keys_by_loop: dict[str, list[str]]) -> dict[str, str | None]:
    """Map each metric's name to the one loop that logs it, or to None if both do."""
    loop_by_name: dict[str, str | None] = {}
    for loop, keys in keys_by_loop.items():
        names = dict.fromkeys(_without_split(key) for key in keys)
        for name in names:
            if name in loop_by_name:
                loop_by_name[name] = None
            else:
                loop_by_name[name] = loop
    return loop_by_name


def _choose_name(module: LightningModule, workload: Workload, logged: list[str]) -> str | None:
    """Take the configured score, else the one that is plainly meant. None if there is doubt."""
    objective = workload.objective
    configured = _without_split(objective.score or "")
    if configured:
        return configured

    if isinstance(module, Supervised):
        if objective.metrics:
            return next(iter(objective.metrics))
        built_in = workload.task.objective.metric
        if built_in is not None and built_in in logged:
            return built_in
        return "loss"

    candidates = [name for name in logged if _HIGHER_IS_BETTER.search(name)]
    if not candidates:
        candidates = [name for name in logged if _LOWER_IS_BETTER.search(name)]
    # A record over the epochs, as `acc_best` beside `acc`, is no score of one model.
    records = {pattern.format(name) for name in candidates for pattern in _RECORD_NAMES}
    candidates = [name for name in candidates if name not in records]
    if len(candidates) == 1:
        return candidates[0]
    return None


def _evaluate_one_batch(module: LightningModule, workload: Workload, loop: str) -> dict[str, float]:
    batch = FirstBatches([workload.data.first_loaded_batch()], 1)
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
    """Ask the torchmetric which way is better, else go by the metric's name."""
    if isinstance(module, Supervised) and name in module.metrics:
        higher_is_better = getattr(module.metrics[name], "higher_is_better", None)
        if higher_is_better is not None:
            return "max" if higher_is_better else "min"

    sounds_higher = _HIGHER_IS_BETTER.search(name)
    sounds_lower = _LOWER_IS_BETTER.search(name)
    if sounds_higher and not sounds_lower:
        return "max"
    if sounds_lower and not sounds_higher:
        return "min"
    raise UserError(f'objective.mode: is a higher "{name}" better? Set it to max or min.')
