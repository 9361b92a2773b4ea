"""The parts that describe the user's model and data, built from one config."""

from typing import Self

import attrs
from torch import nn

from runner.compression.tensor.calls import tensors
from runner.config.settings import ObjectiveSettings, Settings
from runner.workload.batch_layout import BatchLayout
from runner.workload.logits import OutputFormat, class_axis
from runner.workload.models import ModelFactory
from runner.workload.run_data import RunData
from runner.workload.samples import Samples


@attrs.frozen
class Workload:
    """Code that needs only one of these parts takes that part."""

    layout: BatchLayout
    data: RunData
    samples: Samples
    models: ModelFactory
    objective: ObjectiveSettings

    @classmethod
    def of(cls, settings: Settings) -> Self:
        layout = BatchLayout(settings.objective.target)
        data = RunData(settings, layout)
        samples = Samples(data, layout, settings.calibration.batches)
        return cls(layout, data, samples, ModelFactory(settings, data, layout), settings.objective)

    def with_weights_of(self, settings: Settings) -> Self:
        """Follow a change of `weights`, without loading the data again."""
        return attrs.evolve(self, models=ModelFactory(settings, self.data, self.layout))

    def output_format(self, model: nn.Module) -> OutputFormat:
        """Find what the model's main output holds. This puts the model in eval mode."""
        outputs = self.samples.try_model(model)
        info = self.data.info_if_known
        if info is None or info.kind == "regression":
            return OutputFormat("values", class_axis(outputs))
        targets = tensors(self.layout.split(self.data.first_batch)[1])[0]
        return OutputFormat(self.objective.outputs, class_axis(outputs, targets.shape[1:]))
