"""The parts that describe the user's model and data, built from one config."""

from typing import Self

import attrs

from runner.config.settings import ObjectiveSettings, Settings
from runner.workload.batch_layout import BatchLayout
from runner.workload.models import ModelFactory
from runner.workload.placement import Placement
from runner.workload.run_data import RunData
from runner.workload.samples import Samples
from runner.workload.task import TaskFinder


@attrs.frozen
class Workload:
    """Code that needs only one of these parts takes that part."""

    layout: BatchLayout
    data: RunData
    samples: Samples
    models: ModelFactory
    task: TaskFinder
    objective: ObjectiveSettings

    @classmethod
    def of(cls, settings: Settings, placement: Placement | None = None) -> Self:
        layout = BatchLayout(settings.objective.target)
        data = RunData(settings, layout)
        models = ModelFactory(settings, data, layout, placement)
        samples = Samples(data, layout, settings.calibration.batches, models.new_model)
        task = TaskFinder(settings.objective, data, layout, samples, models)
        return cls(layout, data, samples, models, task, settings.objective)

    def with_weights_of(self, settings: Settings) -> Self:
        """Follow a change of `weights`, without loading the data again."""
        return attrs.evolve(
            self, models=ModelFactory(settings, self.data, self.layout, self.models.placement)
        )
