"""Score the float model, the packed file and each backend, and hold them against each other."""

import math
from pathlib import Path
from typing import Any, Self

import attrs
from torch import nn

from runner.pipeline.stages.backends import Backend, NotScorableError
from runner.runs.baselines import shared_scores
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.directory import RunDirectory
from runner.training.scorer import Evaluation, Scorer
from runner.workload.answers import Answers, compare, least_disagreement


@attrs.frozen(kw_only=True)
class Quality:
    """How good one backend's answers are. The fields are those of `FileFigures`."""

    score: float | None = None
    drop_error: float | None = None
    agreement: float | None = None
    worst_agreement: float | None = None
    rejected: str | None = None


@attrs.frozen(kw_only=True)
class Scores:
    """The float model and the reloaded packed file, on the test and the validation split."""

    scorer: Scorer
    float_test: Evaluation
    float_val: float | None
    packed_test: Evaluation
    packed_val: float | None

    @classmethod
    def take(
        cls,
        run: RunDirectory,
        output_root: Path,
        checkpoint: CheckpointInfo | None,
        models: tuple[nn.Module, nn.Module],
        scorer: Scorer,
    ) -> Self:
        """Score both `models`: the float one, unless another run has done so, and the packed."""
        float_model, packed_model = models
        scorer.remember_float(float_model)

        def score_float() -> dict[str, Any]:
            test = _evaluate(float_model, scorer)
            return {**attrs.asdict(test), "val_score": scorer.validation_score(float_model)}

        known = shared_scores(run, output_root, checkpoint, score_float)
        return cls(
            scorer=scorer,
            float_test=Evaluation(
                known["score"], Answers(**known["answers"]), known["has_objectives_terms"]
            ),
            float_val=known["val_score"],
            packed_test=_evaluate(packed_model, scorer),
            packed_val=scorer.validation_score(packed_model),
        )

    def of_packed(self) -> Quality:
        return self._against_float(self.packed_test)

    def of_backend(self, backend: Backend, tolerance: float) -> Quality:
        """Score a backend of the packed model, and say if it can't stand for that model."""
        try:
            with backend.as_module() as module:
                evaluation = self.scorer.evaluate(module, on_cpu=not backend.on_gpu)
        except NotScorableError as error:
            return Quality(rejected=str(error))
        rejected = self._rejection(evaluation, tolerance)
        return attrs.evolve(self._against_float(evaluation), rejected=rejected)

    def _against_float(self, evaluation: Evaluation) -> Quality:
        quality = Quality(
            score=evaluation.score, drop_error=self.scorer.drop_error(evaluation, self.float_test)
        )
        agreement = compare(evaluation.answers, self.float_test.answers, self.scorer.objective)
        if agreement is None:
            return quality
        return attrs.evolve(quality, agreement=agreement.mean, worst_agreement=agreement.worst)

    def _rejection(self, evaluation: Evaluation, tolerance: float) -> str | None:
        """Reject a backend that scores worse, unless a few changed answers can explain that."""
        score = self.scorer.score
        packed = self.packed_test
        assert packed.score is not None
        # Scores that grow are mostly shares of 1, where a small value deserves no tighter bound.
        scale = abs(packed.score)
        if score.mode == "max":
            scale = max(scale, 1.0)
        drop = score.drop(packed.score, evaluation.score)
        if drop <= tolerance * scale:
            return None
        if evaluation.score is None or math.isinf(drop):
            return f"it gives no finite {score.name}"
        agreement = compare(evaluation.answers, packed.answers, self.scorer.objective)
        if agreement is None:
            return "its outputs have other shapes than the packed file's"
        if least_disagreement(agreement) <= tolerance:
            return None
        return (
            f"it scores {evaluation.score:.4g} against the packed file's {packed.score:.4g}, and "
            f"their agreement is {agreement.mean:.3f} on {packed.answers.samples:,} samples"
        )


def _evaluate(model: nn.Module, scorer: Scorer) -> Evaluation:
    evaluation = scorer.evaluate(model)
    if evaluation.score is None or math.isnan(evaluation.score):
        what = "no" if evaluation.score is None else "a NaN"
        raise ArithmeticError(
            f"The test split gives {what} {scorer.score.name}. "
            "Check the weights, and that trainer.limit_test_batches leaves a batch."
        )
    return evaluation
