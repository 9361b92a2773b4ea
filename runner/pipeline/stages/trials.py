"""Build the whole recipes that a search tries, and score them on the validation split."""

import math
import shutil
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from runner.compression.fitting import BlockStore
from runner.compression.format.file import load
from runner.compression.lifecycle import compress_measured
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.widths import has_slimmer
from runner.compression.slimming.statistics import ChannelStats
from runner.compression.tensor.calls import map_tensors
from runner.pipeline.saved_models import save_packed
from runner.pipeline.stages.finetune import finetune, is_finetuned
from runner.pipeline.stages.search_sizes import FormatSizes
from runner.runs import digests
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.search.cache import MeasurementCache
from runner.training.fitter import Fitter
from runner.training.scorer import Evaluation, Scorer
from runner.workload.workload import Workload


def compress_float(
    model: nn.Module,
    recipe: OptimizationConfig,
    workload: Workload,
    device: torch.device,
    stats: ChannelStats | None = None,
    store: BlockStore | None = None,
) -> None:
    """Compress a newly loaded model in place, on `device`. A run and its trials both do this."""
    samples = workload.samples
    example = map_tensors(lambda x: x.to(device), samples.example(2))
    compress_measured(
        model.to(device).eval(),
        recipe,
        samples.calibration(device),
        stats,
        example=example,
        store=store,
    )


@attrs.frozen
class TrialFinetuning:
    """Fine-tunes each recipe in a folder of its own below `folder`, so that each can resume."""

    fitter: Fitter
    folder: Path

    def run(self, baseline: CheckpointInfo | None, recipe: OptimizationConfig) -> nn.Module:
        return finetune(self.folder / _name_of(recipe), baseline, recipe, self.fitter)[0]

    def keep_only(self, recipe: OptimizationConfig) -> None:
        """Delete the checkpoints of all other recipes."""
        for folder in self.folder.glob("recipe-*"):
            if folder.name != _name_of(recipe):
                shutil.rmtree(folder)


@attrs.frozen
class Checked:
    """A recipe's file. `noise` is the standard error of its drop, or None if that can't be told."""

    bytes: int
    val_score: float
    noise: float | None


@attrs.frozen
class Trials:
    """Each recipe starts from a newly loaded float model, so only one model is held at a time.

    Their packed files go into `folder`. All that remove channels share `channel_stats`.
    """

    _workload: Workload
    _scorer: Scorer
    _baseline: CheckpointInfo | None
    _cache: MeasurementCache
    _folder: Path
    _channel_stats: Callable[[], ChannelStats] | None = None
    _finetuning: TrialFinetuning | None = None
    _sizes: FormatSizes | None = None

    def float_score(self) -> float:
        return float(self._cache.get_or_measure("float score", lambda: _score_of(self._float)))

    def check(self, recipe: OptimizationConfig) -> Checked:
        """Build the recipe's file, and score it on the validation split."""

        def measure() -> dict[str, Any]:
            reference = self._float  # First, so that one model is held at a time.
            is_built = self._path(recipe).exists()
            model = self.reloaded(recipe) if is_built else self._build(recipe)
            evaluation = self._scorer.validate(model)
            noise = self._noise(evaluation, reference) if list(recipe.all_rules()) else 0.0
            size = self._path(recipe).stat().st_size
            if self._sizes:
                size = self._sizes.of_file(model, self._folder)
            return attrs.asdict(Checked(size, _score_of(evaluation), noise))

        key = ["checked", recipe.as_dict()]
        if self._sizes:
            key.append(self._sizes.exporter.file_name)
        return Checked(**self._cache.get_or_measure(key, measure))

    def size(self, recipe: OptimizationConfig) -> int:
        """Return the size of the recipe's file, without scoring it."""
        key = ["size", recipe.as_dict()]
        return int(self._cache.get_or_measure(key, lambda: self.file(recipe).stat().st_size))

    def reloaded(self, recipe: OptimizationConfig) -> nn.Module:
        """Load the model from the recipe's file."""
        return load(self.file(recipe), self._workload.models.new_model()).eval()

    def file(self, recipe: OptimizationConfig) -> Path:
        """Return the recipe's packed file: the very one that was checked, if this job did that."""
        if not self._path(recipe).exists():
            self._build(recipe)
        return self._path(recipe)

    def resolution(self, scores: Iterable[float]) -> float:
        """Return what one validation sample is worth, if `scores` look like shares; else 0."""
        if self._scorer.score.mode != "max" or not all(0 <= score <= 1 for score in scores):
            return 0.0
        count = self._cache.get_or_measure("samples", partial(self._scorer.count_targets, "val"))
        return 1 / int(count)

    def _float_model(self) -> nn.Module:
        return self._workload.models.load(self._baseline).eval()

    @cached_property
    def _float(self) -> Evaluation:
        model = self._float_model()
        self._scorer.remember_float(model)
        return self._scorer.validate(model)

    def _noise(self, evaluation: Evaluation, reference: Evaluation) -> float | None:
        error = self._scorer.drop_error(evaluation, reference)
        if error is None:
            return None
        # The rule of three: no change in n samples still allows a share of 3 / n.
        return max(error, 1.5 * self.resolution([_score_of(reference)]))

    def _path(self, recipe: OptimizationConfig) -> Path:
        return self._folder / f"{_name_of(recipe)}.safetensors"

    def _build(self, recipe: OptimizationConfig) -> nn.Module:
        if is_finetuned(recipe):
            assert self._finetuning is not None
            model = self._finetuning.run(self._baseline, recipe)
        else:
            stats = None
            if self._channel_stats and has_slimmer(recipe):
                stats = self._channel_stats()
            model = self._float_model()
            compress_float(model, recipe, self._workload, self._scorer.device, stats)
        save_packed(model, self._path(recipe), self._workload.data)
        return model


def _score_of(evaluation: Evaluation) -> float:
    return math.nan if evaluation.score is None else evaluation.score


def _name_of(recipe: OptimizationConfig) -> str:
    return f"recipe-{digests.of_value(recipe.as_dict())[:16]}"
