"""Score a model without labels, by its agreement with the float model."""

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from runner.compression.tensor.calls import CPU
from runner.errors import UserError
from runner.training.scorer import Evaluation, Scorer, Split
from runner.training.scoring import Score
from runner.training.trainers import Trainers
from runner.workload.answers import Answers, compare
from runner.workload.objective import Agreement
from runner.workload.task import AGREEMENT
from runner.workload.workload import Workload


class AgreementScorer(Scorer):
    """The float model answers each split once, and scores 1."""

    def __init__(self, workload: Workload, trainers: Trainers) -> None:
        super().__init__(workload, trainers)
        wanted = workload.objective.score
        if wanted not in (None, AGREEMENT):
            raise UserError(
                f'objective.score: "{wanted}" needs labels that the objective '
                f'"{workload.task.kind}" can use, and the data has none. Leave the key out, to '
                "score by agreement with the float model."
            )
        self._score = Score(AGREEMENT, "max")
        self._load_float_model: Callable[[], nn.Module] = partial(workload.models.load, None)
        self._float_model: Callable[[], nn.Module | None] = lambda: None
        self._references: dict[Split, Answers] = {}

    def compare_with(self, load_float_model: Callable[[], nn.Module]) -> None:
        self._load_float_model = load_float_model
        self._float_model = lambda: None
        self._references.clear()

    def remember_float(self, model: nn.Module) -> None:
        self._float_model = weakref.ref(model)

    def metrics(self, model: nn.Module, split: Split, *, on_cpu: bool = False) -> dict[str, float]:
        if self.batch_count(split) == 0:
            return {}
        agreement = self._answer(model, split, CPU if on_cpu else self.device)[1]
        return {
            f"{split}_agreement": agreement.mean,
            f"{split}_worst_agreement": agreement.worst,
            "score": agreement.mean,
        }

    def evaluate(self, model: nn.Module, *, on_cpu: bool = False) -> Evaluation:
        if self.batch_count("test") == 0:
            return Evaluation(None, Answers())
        answers, agreement = self._answer(model, "test", CPU if on_cpu else self.device)
        answers.terms = [agreement.terms]
        return Evaluation(agreement.mean, answers)

    def validate(self, model: nn.Module) -> Evaluation:
        agreement = self._answer(model, "val", self.device)[1]
        return Evaluation(agreement.mean, Answers(terms=[agreement.terms]))

    def count_targets(self, split: Split) -> int:
        reference = self._reference(split)
        return max(int(self._agreement(reference, reference).terms[:, 1].sum()), 1)

    def _answer(
        self, model: nn.Module, split: Split, device: torch.device
    ) -> tuple[Answers, Agreement]:
        reference = self._reference(split)
        answers = reference
        if model is not self._float_model():
            answers = self._collect_answers(model, split, device)
        return answers, self._agreement(answers, reference)

    def _agreement(self, answers: Answers, reference: Answers) -> Agreement:
        agreement = compare(answers, reference, self.objective)
        if agreement is None:
            raise ArithmeticError(
                "The compressed model's outputs have other shapes than the float model's, so "
                "they can't be compared. Set objective.kind to the model's kind of task."
            )
        return agreement

    def _reference(self, split: Split) -> Answers:
        if split not in self._references:
            model = self._float_model()
            if model is None:
                model = self._load_float_model()
            self._references[split] = self._collect_answers(model, split, self.device)
        return self._references[split]
