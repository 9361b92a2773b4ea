"""Load the models that a run directory holds."""

from pathlib import Path

import attrs
from torch import nn

from runner.compression.format import file as packed_file
from runner.compression.runtime.modes import RuntimeMode, change_mode
from runner.config.settings import ResumeSettings, Settings, in_directory
from runner.data.source import DataInfo
from runner.parsing.schema import structure
from runner.pipeline.kept_files import with_kept_data
from runner.pipeline.rebuilding import rebuild
from runner.runs.checkpoints import files, start
from runner.runs.directory import RunDirectory
from runner.workload.run_data import RunData
from runner.workload.workload import Workload


@attrs.frozen
class ModelInUse:
    """A model in eval mode, and its file: None if it has the weights that training begins with."""

    model: nn.Module
    path: Path | None


def save_packed(model: nn.Module, path: Path, data: RunData) -> None:
    """Write the packed file, with what it needs to read new inputs and to name its answers."""
    metadata = {}
    if data.loaders.info is not None:
        metadata["data"] = attrs.asdict(data.for_packed_file(data.loaders.info))
    packed_file.save(model, path, metadata=metadata)


@attrs.frozen
class SavedModels:
    """Every call builds a fresh model and fills it from a file."""

    _run: RunDirectory
    _workload: Workload

    def packed(self) -> nn.Module:
        """Load model.safetensors, in eval mode and without kernels."""
        with change_mode(RuntimeMode.DEFAULT):
            model = packed_file.load(self._run.packed, self._workload.models.new_model()).eval()
        self._workload.layout.follow(model)
        return model

    def float_model(self, settings: Settings) -> nn.Module:
        """Load the newest checkpoint; without one, the weights that the run was given."""
        checkpoint = None
        if settings.resume.load or files.scan(self._run.checkpoints):
            checkpoint = start.for_evaluation(self._run, settings, settings.resume).checkpoint
        return self._workload.models.load(checkpoint)

    def for_prediction(
        self,
        settings: Settings,
        resume: ResumeSettings,
        mode: RuntimeMode | None = RuntimeMode.DEFAULT,
    ) -> tuple[nn.Module, Workload]:
        """Load the model in use, and a workload that takes the run's kept files for the hub's.

        A model that the folder alone can build comes in `mode`; with None, without its weights.
        """
        run = self._run
        has_kept_files = run.model_files.is_dir() or run.data_files.is_dir()
        if not (has_kept_files and self._uses_packed(resume)):
            return self.in_use(settings, resume).model, self._workload

        settings, info = with_kept_data(run, in_directory(settings, run.path), self._stored_info())
        workload = Workload.of(settings)
        workload.data.stored_info = info
        if not run.model_files.is_dir():
            return SavedModels(run, workload).packed(), workload
        with change_mode(mode or RuntimeMode.DEFAULT):
            model = rebuild(run, settings.model, with_weights=mode is not None)
        workload.layout.learn_forward(model)
        return model, workload

    def _uses_packed(self, resume: ResumeSettings) -> bool:
        state = self._run.state()
        return bool(state and state.packed and self._run.packed.exists() and not resume.is_set)

    def _stored_info(self) -> DataInfo | None:
        info = packed_file.read_metadata(self._run.packed).get("data")
        if info is None:
            return None
        return structure(info, DataInfo, f"{self._run.packed}: data")

    def in_use(self, settings: Settings, resume: ResumeSettings) -> ModelInUse:
        """Load the packed model; or, without one or with `resume` options, a checkpoint."""
        run = self._run
        if self._uses_packed(resume):
            self._workload.data.stored_info = self._stored_info()
            return ModelInUse(self.packed(), run.packed)

        checkpoint = start.for_evaluation(run, settings, resume).checkpoint
        model = self._workload.models.as_saved(checkpoint).eval()
        if checkpoint is None:
            return ModelInUse(model, None)
        return ModelInUse(model, checkpoint.path)
