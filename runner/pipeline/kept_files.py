"""What a run's folder keeps beside its packed file, so that it needs no hub and no data."""

from pathlib import Path
from typing import Any

import attrs

from runner.config.settings import Node, Settings
from runner.data.source import DataInfo
from runner.errors import UserError
from runner.parsing.schema import structure
from runner.pipeline.built_in import is_built_in_data, is_built_in_model
from runner.runs import json_files
from runner.runs.directory import RunDirectory

# The keys of `DataInfo.preprocessing` that hold the value of `data.pretrained`.
_PRETRAINED_KEYS = ("tokenizer", "feature_extractor")


@attrs.frozen(kw_only=True)
class ModelInfo:
    """The content of model_info.json.

    Attributes:
        data: None for batches that only a LightningModule understands.
        labels: the name of each of the model's classes.
        float32: the tensors that a 16-bit model keeps in float32.
    """

    data: DataInfo | None = None
    labels: tuple[str, ...] | None = None
    float32: tuple[str, ...] = ()


def write_info(run: RunDirectory, info: ModelInfo) -> None:
    json_files.write(run.model_info, attrs.asdict(info))


def read_info(run: RunDirectory, packed_metadata: dict[str, Any]) -> ModelInfo:
    """Read model_info.json. The first release wrote none, so the packed file stands in for it."""
    try:
        content = json_files.read(run.model_info)
    except FileNotFoundError:
        return structure({"data": packed_metadata.get("data")}, ModelInfo, str(run.packed))
    except json_files.NewerFormatError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"{run.model_info} can't be read: {error}. Copy it again.") from error
    known = {key: content[key] for key in attrs.fields_dict(ModelInfo) if key in content}
    return structure(known, ModelInfo, str(run.model_info))


def pretrained_model(node: Node) -> str | None:
    """Return the hub name or folder that a built-in model is loaded from, if it has one."""
    if not is_built_in_model(node):
        return None
    return node.get("name")


def pretrained_data(node: Node) -> str | None:
    """Return the hub name or folder whose tokenizer or processor a built-in data source uses."""
    if not is_built_in_data(node):
        return None
    return node.get("pretrained")


def data_folder(run: RunDirectory, data: Node) -> Path | None:
    """Find the kept files of `data.pretrained`. They are the model's, unless it names another."""
    if pretrained_data(data) is None:
        return None
    return next((folder for folder in (run.data_files, run.model_files) if folder.is_dir()), None)


def with_kept_model(run: RunDirectory, model: Node) -> Node:
    """Let the model's node name the kept files, if the run has them."""
    if pretrained_model(model) is None or not run.model_files.is_dir():
        return model
    return {**model, "name": str(run.model_files.absolute()), "revision": None}


def with_kept_data(
    run: RunDirectory, settings: Settings, info: DataInfo | None
) -> tuple[Settings, DataInfo | None]:
    """Let the data's node and its stored description name the kept files, if the run has them."""
    folder = data_folder(run, settings.data)
    if folder is None or info is None:
        return settings, info
    name = str(folder.absolute())
    moved = {key: name for key in _PRETRAINED_KEYS if info.preprocessing.get(key)}
    info = attrs.evolve(info, preprocessing=info.preprocessing | moved)
    return attrs.evolve(settings, data={**settings.data, "pretrained": name}), info
