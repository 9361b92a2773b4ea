"""Score any model of a run on its validation or test split."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import CPU, call, tensors
from runner.console.progress import track
from runner.data.batches import Batches, FirstBatches
from runner.training.scoring import Score, as_lightning, evaluate, find_score
from runner.training.supervised import Supervised
from runner.training.trainers import Trainers, only_device
from runner.workload.answers import Answers, paired_error, real_positions
from runner.workload.lightning.quiet import probe_trainer
from runner.workload.objective import Objective, has_target, ratio
from runner.workload.workload import Workload

Split = Literal["val", "test"]

_FOLDS = 8


@attrs.frozen
class Evaluation:
    """One model on one split: its score, and the answers that others are compared with.

    Attributes:
        has_objectives_terms: the answers' terms are the objective's, and not those of a mean.
    """

    score: float | None
    answers: Answers
    has_objectives_terms: bool = False


class Scorer:
    """Every score goes through Lightning's loops, so a module's own steps and hooks apply."""

    def __init__(self, workload: Workload, trainers: Trainers) -> None:
        self._workload = workload
        self._trainers = trainers
        self._score: Score | None = None
        self._limited_counts: dict[Split, int] = {}

    def learn(self, model: nn.Module) -> None:
        """Find the metric that judges the run, and prove that `model` gives it."""
        if self._score is None:
            self._score = find_score(model, self._workload)

    @property
    def score(self) -> Score:
        """The metric that judges the model."""
        if self._score is None:
            self.learn(self._workload.models.new_model())
        assert self._score is not None
        return self._score

    @property
    def objective(self) -> Objective:
        return self._workload.task.objective

    def compare_with(self, load_float_model: Callable[[], nn.Module]) -> None:
        """Say how to get the float model. A score from labels does not need it."""

    def remember_float(self, model: nn.Module) -> None:
        """Say that `model` is the float one, which saves loading it again."""

    @property
    def device(self) -> torch.device:
        """Where scores are computed. Every model is back on the CPU after it has been scored."""
        return self._trainers.device()

    def metrics(self, model: nn.Module, split: Split, *, on_cpu: bool = False) -> dict[str, float]:
        """Return the model's metrics, with the one that judges it also under "score"."""
        return self._run_loop(as_lightning(model, self._workload), split, on_cpu=on_cpu)

    def validation_score(self, model: nn.Module) -> float | None:
        return self.metrics(model, "val").get("score")

    def evaluate(self, model: nn.Module, *, on_cpu: bool = False) -> Evaluation:
        """Score the model on the test split, and keep its answers."""
        answers = Answers()

        def keep(outputs: Any, targets: Any) -> None:
            answers.add(outputs, self.objective, has_target(tensors(targets)[0]))

        scored = self._score_in_terms(model, "test", keep, on_cpu=on_cpu)
        if not answers.samples:  # A module's own step does not show its outputs.
            answers = self._collect_answers(model, "test", CPU if on_cpu else self.device)
        answers.terms = scored.answers.terms
        return attrs.evolve(scored, answers=answers)

    def validate(self, model: nn.Module) -> Evaluation:
        """Score the model on the validation split, and keep only what `drop_error` needs."""
        return self._score_in_terms(model, "val", None, on_cpu=False)

    def drop_error(self, evaluation: Evaluation, reference: Evaluation) -> float | None:
        """Return the standard error of the difference between two scores on one split."""
        score = self.objective.score if evaluation.has_objectives_terms else ratio
        return paired_error(evaluation.answers, reference.answers, score)

    def count_targets(self, split: Split) -> int:
        """Count samples; or class labels, where each sample has several, as in segmentation."""
        count = 0
        for batch in self._scored_batches(split):
            parts = tensors(self._workload.data.transfer(batch, CPU))
            if not parts:
                continue
            if parts[-1].is_floating_point() and parts[-1].ndim:
                count += len(parts[-1])
            else:
                count += parts[-1].numel()
        return max(count, 1)

    def batch_count(self, split: Split) -> int:
        """Count the batches that a score is made from, under the Trainer's limit."""
        batches: Batches | None = getattr(self._workload.data.loaders, split)
        if batches is None:
            return 0
        uses_test_limit = split == "test" or self.score.loop == "test"
        key = "limit_test_batches" if uses_test_limit else "limit_val_batches"
        limit = self._trainers.argument(key)
        if limit is None:
            return batches.count
        if isinstance(limit, int):
            if split not in self._limited_counts:
                self._limited_counts[split] = batches.count_up_to(limit)
            return self._limited_counts[split]
        return int(batches.count * limit)

    def _score_in_terms(
        self,
        model: nn.Module,
        split: Split,
        keep: Callable[[Any, Any], None] | None,
        *,
        on_cpu: bool,
    ) -> Evaluation:
        """Score by sample if the score is our own, else by fold too. `keep` sees our steps."""
        module = as_lightning(model, self._workload)
        by_sample = isinstance(module, Supervised) and module.computes(self.score.name)
        parts = []

        def observe(outputs: Any, targets: Any, terms: Tensor | None) -> None:
            if keep:
                keep(outputs, targets)
            if by_sample and terms is not None:
                parts.append(terms)

        if isinstance(module, Supervised):
            module.observer = observe
        score = self._run_loop(module, split, on_cpu=on_cpu).get("score")
        if not by_sample and self.batch_count(split) > 1:
            scores = self._fold_scores(model, split, CPU if on_cpu else self.device)
            parts.append(torch.tensor([[fold_score, 1.0] for fold_score in scores]))
        return Evaluation(score, Answers(terms=parts), by_sample)

    def _folds(self, split: Split) -> Iterator[list[Any]]:
        """Divide the scored batches into a few parts of about equal length."""
        count = self.batch_count(split)
        parts = min(_FOLDS, count)
        batches = self._scored_batches(split)
        for part in range(parts):
            length = (part + 1) * count // parts - part * count // parts
            yield list(islice(batches, length))

    def _fold_scores(self, model: nn.Module, split: Split, device: torch.device) -> list[float]:
        """Score each fold alone. Their spread gives a standard error for any metric."""
        trainer = probe_trainer(device.type, only_device(device))
        module = as_lightning(model.eval(), self._workload)
        datamodule = self._workload.data.loaders.module
        scores = []
        for fold in self._folds(split):
            batches = FirstBatches(fold, len(fold))
            score = self.score.pick(
                evaluate(trainer, module, batches, self._loop(split), datamodule)
            )
            scores.append(math.nan if score is None else score)
        return scores

    def _collect_answers(self, model: nn.Module, split: Split, device: torch.device) -> Answers:
        """Call the model on each scored batch, outside Lightning."""
        answers = Answers()
        model.to(device).eval()
        batches = track(self._scored_batches(split), "Comparing", self.batch_count(split))
        with torch.no_grad():
            for batch in batches:
                inputs = self._workload.samples.inputs(batch, device)
                answers.add(call(model, inputs), self.objective, real_positions(inputs))
        model.cpu()
        return answers

    def _batches(self, split: Split) -> Batches | None:
        batches: Batches | None = getattr(self._workload.data.loaders, split)
        if batches is None:
            return None
        return batches.by_length(self.batch_count(split))

    def _scored_batches(self, split: Split) -> Iterator[Any]:
        batches = self._batches(split)
        if batches is None:
            return iter(())
        return islice(batches, self.batch_count(split))

    def _loop(self, split: Split) -> str:
        """Name the Trainer's method that logs the score; a module may have only one of the two."""
        return self.score.loop or {"val": "validate", "test": "test"}[split]

    def _run_loop(self, module: Any, split: Split, *, on_cpu: bool) -> dict[str, float]:
        batches = self._batches(split)
        if batches is None:
            return {}
        loop = self._loop(split)
        as_test = loop == "validate" and split == "test"
        trainer = self._trainers.for_scoring(on_cpu=on_cpu, as_test=as_test)
        metrics = evaluate(trainer, module, batches, loop, self._workload.data.loaders.module)
        if as_test:
            metrics = {re.sub("^val_", "test_", name): value for name, value in metrics.items()}
        score = self.score.pick(metrics)
        if score is not None:
            metrics["score"] = score
        return metrics
