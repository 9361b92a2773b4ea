"""Build the whole recipes that a search tries, and score them on the validation split."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import attrs
from torch import nn

from runner.compression.format.file import load
from runner.compression.lifecycle import compress
from runner.compression.recipe.config import OptimizationConfig
from runner.pipeline.saved_models import save_packed
from runner.runs import digests
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.search.cache import MeasurementCache
from runner.training.scorer import Scorer
from runner.workload.workload import Workload


@attrs.frozen
class Trials:
    """Each recipe starts from a newly loaded float model, so only one model is held at a time.

    Their packed files go into `folder`.
    """

    _workload: Workload
    _scorer: Scorer
    _baseline: CheckpointInfo | None
    _cache: MeasurementCache
    _folder: Path

    def float_score(self) -> float:
        return float(
            self._cache.get_or_measure("float score", lambda: self._score(self._reference()))
        )

    def check(self, recipe: OptimizationConfig) -> tuple[int, float]:
        """Return the size of the recipe's file, and its validation score."""

        def measure() -> tuple[int, float]:
            score = self._score(self._build(recipe))
            return self._path(recipe).stat().st_size, score

        size, score = self._cache.get_or_measure(["trial", recipe.as_dict()], measure)
        return size, score

    def file(self, recipe: OptimizationConfig) -> Path:
        """Return the recipe's packed file: the very one that was checked, if this job did that."""
        if not self._path(recipe).exists():
            self._build(recipe)
        return self._path(recipe)

    def noise(self, recipe: OptimizationConfig) -> float | None:
        """Return the standard error of the recipe's drop; None if the split is a single batch.

        It comes from the paired scores of a few folds, which serves any metric.
        """
        if self._scorer.batch_count("val") < 2:
            return None
        if not list(recipe.all_rules()):
            return 0.0

        def reloaded() -> nn.Module:
            return load(self.file(recipe), self._workload.models.new_model())

        before = self._fold_scores("float", self._reference)
        after = self._fold_scores(recipe.as_dict(), reloaded)
        changes = [new - old for new, old in zip(after, before, strict=True)]
        changes = list(filter(math.isfinite, changes))
        if len(changes) < 2:
            return None
        error = statistics.stdev(changes) / math.sqrt(len(changes))
        if self._scorer.score.mode == "max" and all(0 <= score <= 1 for score in before):
            # The rule of three: no change in n samples still allows a share of 3 / n.
            error = max(
                error,
                1.5
                / self._cache.get_or_measure("samples", partial(self._scorer.count_targets, "val")),
            )
        return error

    def _float_model(self) -> nn.Module:
        return self._workload.models.load(self._baseline).eval()

    def _reference(self) -> nn.Module:
        """Load a float model that stays as it is, and is known to the scorer as such."""
        model = self._float_model()
        self._scorer.remember_float(model)
        return model

    def _path(self, recipe: OptimizationConfig) -> Path:
        return self._folder / f"{digests.of_value(recipe.as_dict())[:16]}.safetensors"

    def _build(self, recipe: OptimizationConfig) -> nn.Module:
        device = self._scorer.device
        model = self._float_model().to(device)
        compress(model, recipe, self._workload.samples.calibration(device))
        save_packed(model, self._path(recipe), self._workload.data)
        return model

    def _score(self, model: nn.Module) -> float:
        return self._scorer.metrics(model, "val").get("score", math.nan)

    def _fold_scores(self, key: object, make_model: Callable[[], nn.Module]) -> list[float]:
        def measure() -> list[float]:
            return self._scorer.fold_scores(make_model(), "val", self._scorer.device)

        return list(self._cache.get_or_measure(["folds", key], measure))
