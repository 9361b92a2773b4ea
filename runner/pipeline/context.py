"""Build the parts of one run from its config. Each stage is handed the ones that it needs."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import nn

from runner.compression.attached.edits import undone_afterwards
from runner.compression.recipe.passes import apply_passes
from runner.compression.recipe.plan import Plan, make_plan
from runner.compression.runtime.modes import RuntimeMode, single_mode
from runner.config.settings import Node, Settings, in_directory
from runner.config.targets import import_plugins
from runner.errors import UserError
from runner.exporting.contract import Exporter
from runner.exporting.inexact import layer_reasons, refuse_unsupported
from runner.pipeline import footprint
from runner.pipeline.exporters import build_exporters
from runner.pipeline.saved_models import SavedModels
from runner.runs.directory import RunDirectory
from runner.search.config import SearchConfig, read
from runner.search.units import RecipeBuilder
from runner.workload.placement import Placement
from runner.workload.workload import Workload

if TYPE_CHECKING:
    from runner.pipeline.stages.backends import Backends
    from runner.pipeline.stages.search import RecipeSearch
    from runner.training.fitter import Fitter
    from runner.training.scorer import Scorer
    from runner.training.trainers import Trainers


class Context:
    """Parts are made on first use, so a wrong config is refused before Lightning is imported.

    Attributes:
        trainer_objects: Trainer arguments from Python that a config can't hold.
        recipe: the `optimization` config; with `search_config`, only the user's own rules.
    """

    def __init__(self, settings: Settings, run: RunDirectory) -> None:
        import_plugins(settings.plugins)
        self.settings = settings
        self.run = run
        self.trainer_objects: Node = {}
        self.recipe, self._given_search = read(settings.optimization)
        self.mode = _runtime_mode(settings.runtime.mode)
        placement = Placement(
            setting=settings.runtime.weights,
            unsupported_reason=self._memory_reason,
            folder=run.path,
        )
        self.workload = Workload.of(in_directory(settings, run.path), placement)

    def _memory_reason(self) -> str | None:
        searches = self._given_search is not None
        return footprint.memory_reason(
            self.settings, self.recipe, self.exporters, searches=searches
        )

    @cached_property
    def search_config(self) -> SearchConfig | None:
        if self._given_search is None:
            return None
        return self._given_search.for_format(self._given_search.sizing_exporter(self.exporters))

    def move(self, settings: Settings, run: RunDirectory, trainer_objects: Node) -> None:
        """Take other Trainer arguments, and the directory that goes with them."""
        self.trainers.configure(settings, run.path, trainer_objects)
        self.settings = settings
        self.run = run
        self.trainer_objects = trainer_objects
        self.workload = self.workload.with_weights_of(in_directory(settings, run.path))

    @cached_property
    def probe_model(self) -> nn.Module:
        """One instance for all the checks before a run. Delete it afterwards, to free memory."""
        return self.workload.models.load(None)

    @cached_property
    def plan(self) -> Plan:
        """What the recipe does to each module. Making it checks model, data and recipe together."""
        has_calibration = self.workload.data.loaders.train is not None
        model = self.probe_model
        self.workload.task.learn(model, self.workload.samples.try_model(model))
        examples = [self.workload.samples.example(2)]
        recipe = self.recipe
        if self.search_config:
            with undone_afterwards(model):
                apply_passes(model, None, examples)
                recipe = RecipeBuilder(model, recipe).before_search()
        if isinstance(self.settings.export.free_axes, dict):
            self.backends.signature(model)  # It refuses an input or an axis that can't be free.
        plan = make_plan(model, recipe, has_calibration=has_calibration, batches=examples)

        may_slim = bool(plan.slimming or (self.search_config and self.search_config.slimmer))
        refuse_unsupported(model, plan, self.exporters, may_slim=may_slim)
        footprint.refuse_oversized(model, plan, self.settings, self.exporters, self.run.path)
        return plan

    @cached_property
    def exporters(self) -> dict[str, Exporter]:
        """Each exporter by its name in results, such as `onnx`, in the user's order."""
        return build_exporters(self.settings, self.run)

    @cached_property
    def inexact_layers(self) -> dict[str, dict[str, str]]:
        """By exported file and then by module: why the file can't hold the module exactly."""
        return layer_reasons(self.plan, self.exporters.values(), "inexact_reason")

    @cached_property
    def layers_without_kernel(self) -> dict[str, dict[str, str]]:
        """Likewise: why the file's runtime will compute the module in float."""
        return layer_reasons(self.plan, self.exporters.values(), "no_kernel_reason")

    @cached_property
    def trainers(self) -> "Trainers":
        from runner.training.trainers import Trainers

        return Trainers(self.settings, self.run.path, self.trainer_objects)

    @cached_property
    def scorer(self) -> "Scorer":
        from runner.training.agreement_scorer import AgreementScorer
        from runner.training.scorer import Scorer

        if self.workload.task.is_scored_by_transcripts:
            from runner.training.transcript_scorer import TranscriptScorer

            _ = self.workload.task.kind  # This builds a model, which declares how it writes.
            return TranscriptScorer(self.workload, self.trainers)
        if self.workload.task.is_scored_by_agreement:
            return AgreementScorer(self.workload, self.trainers)
        return Scorer(self.workload, self.trainers)

    @property
    def saved_models(self) -> SavedModels:
        return SavedModels(self.run, self.workload)

    @property
    def fitter(self) -> "Fitter":
        from runner.training.fitter import Fitter

        return Fitter(
            settings=self.settings,
            directory=self.run.path,
            workload=self.workload,
            trainers=self.trainers,
            trainer_objects=self.trainer_objects,
            score=self.scorer.score,
        )

    @property
    def backends(self) -> "Backends":
        from runner.pipeline.stages.backends import Backends

        return Backends(self.workload, self.settings.benchmark, self.mode, self.settings.export)

    @property
    def search(self) -> "RecipeSearch | None":
        from runner.pipeline.stages.search import RecipeSearch

        if self.search_config is None:
            return None
        return RecipeSearch(
            config=self.search_config,
            own_rules=self.recipe,
            run=self.run,
            fitter=self.fitter,
            scorer=self.scorer,
            exporters=self.exporters,
            backends=self.backends,
            planned_bytes=self.plan.bytes,
        )


def _runtime_mode(name: str) -> RuntimeMode:
    try:
        mode = single_mode(name)
    except ValueError as error:
        raise UserError(f"runtime.mode: {error}") from error
    if mode == RuntimeMode.GPU and not torch.cuda.is_available():
        raise UserError('runtime.mode: "gpu" needs CUDA, and torch finds none. Choose cpu.')
    return mode
