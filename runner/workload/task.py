"""Find out what kind of task a model solves, and whether labels can judge it."""

from typing import Any

from torch import Tensor, nn

from runner import registry
from runner.compression.tensor.calls import main_output, tensors
from runner.config.settings import ObjectiveSettings
from runner.errors import UserError, suggest
from runner.workload.batch_layout import BatchLayout
from runner.workload.logits import OutputFormat, class_axis
from runner.workload.model_task import model_task
from runner.workload.models import ModelFactory
from runner.workload.objective import Objective
from runner.workload.run_data import RunData
from runner.workload.samples import Samples

AGREEMENT = "agreement"

# The objective for each kind of data, where the model does not name one.
_KIND_OF_DATA = {
    "classification": "classification",
    "regression": "regression",
    "segmentation": "segmentation",
    "language_model": "generation",
    "unlabelled": "outputs",
    "transcripts": "outputs",
}


class TaskFinder:
    """Chooses the run's objective, from the first model that it is shown."""

    def __init__(
        self,
        settings: ObjectiveSettings,
        data: RunData,
        layout: BatchLayout,
        samples: Samples,
        models: ModelFactory,
    ) -> None:
        known = registry.objectives.names()
        if settings.kind is not None and settings.kind not in known:
            raise UserError(
                f'objective.kind: "{settings.kind}" is unknown.{suggest(settings.kind, known)}'
            )
        self._settings = settings
        self._data = data
        self._layout = layout
        self._samples = samples
        self._models = models
        self._is_dense = False
        self._found: tuple[str, Objective] | None = None

    def learn(self, model: nn.Module, outputs: Any = None) -> None:
        """Find the objective from a model's `outputs`. Without them, run it, in eval mode."""
        if self._found is not None:
            return
        if outputs is None:
            outputs = self._samples.try_model(model)
        kind = self._find_kind(model, outputs)
        cls = registry.objectives.get(kind)
        if cls.metric is not None and self._settings.score != AGREEMENT:
            self._refuse_running_text(model)
        holds = self._settings.outputs if cls.has_classes else "values"
        form = OutputFormat(holds, self._find_axis(main_output(outputs)))
        objective = cls(form, self._find_labels(model))
        objective.prediction(outputs)  # It refuses outputs that it can't read.
        self._is_dense = model_task(model) is not None and main_output(outputs).ndim > 2
        self._found = (kind, objective)

    @property
    def kind(self) -> str:
        """The objective's name, as `objective.kind` would give it."""
        return self._kind_and_objective()[0]

    @property
    def objective(self) -> Objective:
        return self._kind_and_objective()[1]

    @property
    def learns_from_labels(self) -> bool:
        """Whether the data has labels that a loss can use. A LightningModule has its own loss."""
        objective = self.objective
        if self._layout.route is not None:
            return True
        if self._data.info.kind in ("unlabelled", "transcripts"):
            return False
        if self._settings.loss is not None:
            return True
        # A class for the whole sample, such as its folder's name, judges no pixel and no token.
        labels_whole_samples = self._data.source is not None and self._data.info.class_names
        if labels_whole_samples and self._data.info.kind == "classification" and self._is_dense:
            return False
        return objective.metric is not None

    @property
    def is_scored_by_transcripts(self) -> bool:
        info = self._data.info_if_known
        has_transcripts = info is not None and info.kind == "transcripts"
        return has_transcripts and self._settings.score != AGREEMENT

    @property
    def is_scored_by_agreement(self) -> bool:
        return self._settings.score == AGREEMENT or not self.learns_from_labels

    def _kind_and_objective(self) -> tuple[str, Objective]:
        if self._found is None:
            self.learn(self._models.new_model())
        assert self._found is not None
        return self._found

    def _find_kind(self, model: nn.Module, outputs: Any) -> str:
        if self._settings.kind is not None:
            return self._settings.kind
        task = model_task(model)
        if task is not None:
            return task.kind
        for name in registry.objectives.names():
            if registry.objectives.get(name).recognizes(outputs):
                return name
        info = self._data.info_if_known
        return _KIND_OF_DATA["unlabelled" if info is None else info.kind]

    def _refuse_running_text(self, model: nn.Module) -> None:
        """The labels of a text are its next tokens, which only a causal model predicts."""
        task = model_task(model)
        if task is None or (task.kind == "generation" and task.complete_inputs is None):
            return
        info = self._data.info_if_known
        # Arrays of this kind have no tokenizer, and may hold a tag for each token.
        if info is not None and info.kind == "language_model" and "tokenizer" in info.preprocessing:
            raise UserError(
                f"data=text: its labels are the next tokens, which {type(model).__name__} does not "
                "predict. Use data=lines, which needs no labels, or a causal language model."
            )

    def _find_labels(self, model: nn.Module) -> tuple[str, ...] | None:
        info = self._data.info_if_known
        task = model_task(model)
        if task is not None and task.kind != "classification":
            return task.labels
        if info is not None and info.class_names:
            return info.class_names
        return None if task is None else task.labels

    def _find_axis(self, outputs: Tensor) -> int:
        """A data source knows the number of classes. A data module's targets show their axis."""
        info = self._data.info_if_known
        without_classes = ("regression", "unlabelled", "transcripts")
        if outputs.ndim < 3 or info is None or info.kind in without_classes:
            return class_axis(outputs)
        if self._data.source is None:
            targets = tensors(self._layout.split(self._data.first_batch)[1])[0]
            return class_axis(outputs, targets.shape[1:])
        fitting = [axis for axis in (-1, 1) if outputs.shape[axis] == info.num_outputs]
        if len(fitting) == 1:
            return fitting[0]
        return class_axis(outputs)
