"""Building whole recipes and scoring them on the validation split."""

import logging
import math
import statistics
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from runner.compression.format.file import load, save
from runner.compression.lifecycle import compress
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.tensor.calls import tensors
from runner.data.batches import FirstBatches
from runner.pipeline.context import Context
from runner.runs import digests
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.search.cache import MeasurementCache
from runner.training.scoring import as_lightning, evaluate
from runner.workload.lightning.quiet import probe_trainer

log = logging.getLogger(__name__)
_FOLDS = 8


def validation_batches(context: Context) -> int:
    """How many batches a validation score is made from, under the Trainer's limit."""
    if (batches := context.workload.data.val) is None:
        return 0
    key = "limit_test_batches" if context.score.loop == "test" else "limit_val_batches"
    limit = context.settings.trainer.get(key)
    if isinstance(limit, int):
        return min(limit, batches.count)
    return int(batches.count * (1.0 if limit is None else limit))


class Trials:
    """Each recipe starts from a newly loaded float model, so only one model is held at a time."""

    def __init__(
        self,
        context: Context,
        baseline: CheckpointInfo | None,
        store: MeasurementCache,
        folder: Path,
    ) -> None:
        self._context, self._baseline, self._store, self._folder = context, baseline, store, folder

    def float_score(self) -> float:
        return float(self._store.once("float score", lambda: self._score(self._float())))

    def check(self, recipe: OptimizationConfig) -> tuple[int, float]:
        """The size of the recipe's file, and its validation score."""

        def measure() -> tuple[int, float]:
            score = self._score(self._build(recipe))
            return self._path(recipe).stat().st_size, score

        size, score = self._store.once(["trial", recipe.as_dict()], measure)
        return size, score

    def file(self, recipe: OptimizationConfig) -> Path:
        """The recipe's packed file: the very one that was checked, if this job checked it."""
        if not self._path(recipe).exists():
            self._build(recipe)
        return self._path(recipe)

    def noise(self, recipe: OptimizationConfig) -> float | None:
        """The standard error of the recipe's drop; None if the split is a single batch.

        It comes from the paired scores of a few folds, which serves any metric.
        """
        if validation_batches(self._context) < 2:
            return None
        rules = (*recipe.module_type_configs.values(), *recipe.module_name_configs.values())
        if not any(rules) and recipe.global_config is None:
            return 0.0
        before = self._fold_scores("float", self._float)
        after = self._fold_scores(
            recipe.as_dict(), lambda: load(self.file(recipe), self._context.workload.blank())
        )
        drops = [a - b for a, b in zip(after, before, strict=True) if math.isfinite(a - b)]
        if len(drops) < 2:
            return None
        error = statistics.stdev(drops) / math.sqrt(len(drops))
        if self._context.score.mode == "max" and all(0 <= score <= 1 for score in before):
            # The rule of three: no change in n samples still allows a share of 3 / n.
            error = max(error, 1.5 / self._store.once("samples", self._samples))
        return error

    def _float(self) -> nn.Module:
        return self._context.workload.model(self._baseline, {}).eval()

    def _path(self, recipe: OptimizationConfig) -> Path:
        return self._folder / f"{digests.of_value(recipe.as_dict())[:16]}.safetensors"

    def _build(self, recipe: OptimizationConfig) -> nn.Module:
        model = compress(self._float(), recipe, self._context.workload.calibration())
        save(model, self._path(recipe), metadata=self._context.metadata())
        return model

    def _score(self, model: nn.Module) -> float:
        return self._context.evaluate(model, "val").get("score", math.nan)

    def _folds(self) -> Iterator[list[Any]]:
        count, batches = validation_batches(self._context), self._context.workload.data.val
        stream, folds = iter(batches or ()), min(_FOLDS, count)
        for fold in range(folds):
            yield list(islice(stream, (fold + 1) * count // folds - fold * count // folds))

    def _samples(self) -> int:
        """Labels, where each sample has several, as in segmentation."""
        batches = (tensors(batch) for fold in self._folds() for batch in fold)
        lasts = (parts[-1] for parts in batches if parts)
        return max(sum(len(t) if t.is_floating_point() and t.ndim else t.numel() for t in lasts), 1)

    def _fold_scores(self, key: object, make: Callable[[], nn.Module]) -> list[float]:
        def measure() -> list[float]:
            context, trainer = self._context, probe_trainer()
            module, loop = as_lightning(make().eval(), context.workload), context.score.loop
            data = context.workload.data.module
            metrics = (
                evaluate(trainer, module, FirstBatches(fold, len(fold)), loop or "validate", data)
                for fold in self._folds()
            )
            return [math.nan if (s := context.score.pick(m)) is None else s for m in metrics]

        return list(self._store.once(["folds", key], measure))
