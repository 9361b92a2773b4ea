"""Put all that the packed model needs into the run's folder."""

from pathlib import Path

import torch
from torch import nn

from runner.compression.tensor.precision import HALF_TYPES
from runner.config.settings import Settings
from runner.config.targets import locate
from runner.pipeline.kept_files import ModelInfo, pretrained_data, pretrained_model, write_info
from runner.runs.directory import RunDirectory
from runner.system import file_watch
from runner.system.atomic import atomic_files
from runner.workload.workload import Workload

# The plugin that knows which files a value of `model.name` or `data.pretrained` stands for.
_KEEP_FILES = {"_target_": "runner_plugins.models.kept_files.keep_files"}


def keep(run: RunDirectory, model: nn.Module, settings: Settings, workload: Workload) -> None:
    """Write model_info.json, and the files of the pretrained models that the config names."""
    data_info = workload.data.info_if_known
    if data_info is not None:
        data_info = workload.data.for_packed_file(data_info)
    labels = workload.task.objective.labels
    write_info(run, ModelInfo(data=data_info, labels=labels, float32=_float32_keys(model)))

    class_names = None
    if workload.task.kind == "classification":
        class_names = labels
    name = pretrained_model(settings.model)
    revision = settings.model.get("revision")
    if name:
        _keep_pretrained(name, revision, run.model_files, class_names)
    data_name = pretrained_data(settings.data)
    model_source = f"{name}@{revision}" if revision else name
    if data_name and data_name != model_source:
        _keep_pretrained(data_name, None, run.data_files, None)


def _keep_pretrained(
    name: str, revision: str | None, folder: Path, class_names: tuple[str, ...] | None
) -> None:
    keep_files = locate(_KEEP_FILES, "model")
    # Looking for a file that a model may lack makes it no input of the run.
    with file_watch.paused(), atomic_files(folder.parent, last=folder.name) as staging:
        keep_files(name, revision, staging / folder.name, class_names)


def _float32_keys(model: nn.Module) -> tuple[str, ...]:
    dtypes = {key: tensor.dtype for key, tensor in model.state_dict().items()}
    if set(dtypes.values()).isdisjoint(HALF_TYPES):
        return ()
    return tuple(key for key, dtype in dtypes.items() if dtype == torch.float32)
