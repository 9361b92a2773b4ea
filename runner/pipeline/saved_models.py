"""Load the models that a run directory holds."""

from pathlib import Path

import attrs
from torch import nn

from runner.compression.format import file as packed_file
from runner.compression.runtime.modes import RuntimeMode, change_mode
from runner.config.settings import ResumeSettings, Settings
from runner.data.source import DataInfo
from runner.parsing.schema import structure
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

    def in_use(self, settings: Settings, resume: ResumeSettings) -> ModelInUse:
        """Load the packed model; or, without one or with `resume` options, a checkpoint."""
        run = self._run
        state = run.state()
        if state and state.packed and run.packed.exists() and not resume.is_set:
            info = packed_file.read_metadata(run.packed).get("data")
            if info is not None:
                self._workload.data.stored_info = structure(info, DataInfo, f"{run.packed}: data")
            return ModelInUse(self.packed(), run.packed)

        checkpoint = start.for_evaluation(run, settings, resume).checkpoint
        model = self._workload.models.as_saved(checkpoint).eval()
        if checkpoint is None:
            return ModelInUse(model, None)
        return ModelInUse(model, checkpoint.path)
