"""Build a run's model from its folder alone: on the meta device, and only if it is one of ours."""

from pathlib import Path

import attrs
import torch
from torch import nn

from runner.compression.format import manifest as container
from runner.compression.format.filling import fill
from runner.compression.tensor.precision import take_float32
from runner.config.settings import Node
from runner.config.targets import locate, refuse_unknown_arguments
from runner.data.source import DataInfo
from runner.errors import UserError
from runner.parsing.yaml import load_yaml
from runner.pipeline.built_in import is_built_in_model
from runner.pipeline.kept_files import ModelInfo, read_info, with_kept_model
from runner.runs.directory import RunDirectory


def load_run(folder: Path) -> nn.Module:
    """Load the packed model of a run, as its config.yaml describes it."""
    run = RunDirectory(folder)
    config = load_yaml(run.config)
    if not isinstance(config, dict) or not isinstance(config.get("model"), dict):
        raise UserError(f"{run.config} is damaged: it names no model. Copy it again.")
    return rebuild(run, config["model"])


def rebuild(run: RunDirectory, node: Node, *, with_weights: bool = True) -> nn.Module:
    """Build the model of `node`, fill it from the run's packed file, and put it in eval mode."""
    if not is_built_in_model(node):
        raise UserError(
            f"{run.path} holds a model of your own, {node.get('_target_')!r:.100}, and load runs "
            "no code that a folder names. Give a fresh instance: "
            f"runner.load({str(run.path)!r}, MyNet())."
        )
    manifest, tensors = container.read(run.packed, on_demand=not with_weights)
    info = read_info(run, manifest.metadata)
    model = _build_empty(run, with_kept_model(run, node), info)
    if not with_weights:
        return model
    take_float32(model)
    _follow_ties_and_types(model, manifest.ties, info.float32)
    fill(run.packed, model.eval(), manifest, tensors)
    return model


def _build_empty(run: RunDirectory, node: Node, info: ModelInfo) -> nn.Module:
    """Call the model's class with plain values. Hydra would also run any `_target_` among them."""
    refuse_unknown_arguments(node, "model")
    arguments = {key: value for key, value in node.items() if not str(key).startswith("_")}
    unset = [key for key in attrs.fields_dict(DataInfo) if key in node and node[key] is None]
    for key in unset:
        if info.data is None:
            raise UserError(
                f"{run.path} does not record model.{key}, which came from a data module. Give a "
                f"fresh instance: runner.load({str(run.path)!r}, MyNet())."
            )
        arguments[key] = getattr(info.data, key)
    with torch.device("meta"):
        model: nn.Module = locate(node, "model")(**arguments)
    return model


def _follow_ties_and_types(
    model: nn.Module, ties: dict[str, str], float32: tuple[str, ...]
) -> None:
    """Loading pretrained weights can untie tensors and widen some, which building does not."""
    made = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        stored_key = ties.get(key, key)
        if stored_key not in made:
            own = tensor.detach()
            if key in float32:
                own = own.float()
            if isinstance(tensor, nn.Parameter):
                own = nn.Parameter(own, requires_grad=tensor.requires_grad)
            made[stored_key] = own
        module_name, _, name = key.rpartition(".")
        setattr(model.get_submodule(module_name), name, made[stored_key])
