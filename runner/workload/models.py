"""Build the user's model from the config, and fill it from a checkpoint or a weights file."""

import logging
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import nn

from runner.compression.tensor.calls import call
from runner.compression.tensor.precision import HALF_TYPES, take_float32
from runner.config.settings import Node, Settings
from runner.config.targets import instantiate
from runner.data.batches import seed_everything, seed_from
from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.workload.batch_layout import BatchLayout
from runner.workload.origin import WeightsOrigin, set_weights_origin
from runner.workload.placement import Placement, placing
from runner.workload.run_data import RunData
from runner.workload.weights import load_weights

log = logging.getLogger(__name__)

# A model's config may leave these null, to have them filled from the data.
_SIZED_BY_DATA = ("input_shape", "num_outputs", "target_scale")


def is_lightning(model: object) -> bool:
    """Whether `model` is a LightningModule. This does not import Lightning."""
    lightning = sys.modules.get("lightning.pytorch")
    return lightning is not None and isinstance(model, lightning.LightningModule)


def load_checkpoint_state(
    model: nn.Module, state: Mapping[str, Any], checkpoint: CheckpointInfo
) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"{checkpoint.path} does not fit the model. {error}") from error


def _origin_if_16_bit(state: Mapping[str, Any], checkpoint: CheckpointInfo) -> WeightsOrigin | None:
    """Describe weights that were trained in 16 bits, so that sizes are compared with those."""
    dtypes = {key: value.dtype for key, value in state.items() if torch.is_tensor(value)}
    if set(dtypes.values()).isdisjoint(HALF_TYPES):
        return None
    return WeightsOrigin(source=str(checkpoint.path), dtypes=dtypes)


@attrs.frozen
class ModelFactory:
    """Every call makes a new instance, so no stage sees what another did to its model."""

    _settings: Settings
    _data: RunData
    _layout: BatchLayout
    placement: Placement | None = None

    def new_model(self, overrides: Node | None = None) -> nn.Module:
        """Build a newly initialised model, the same for the same seed. This reseeds torch.

        `overrides` replace arguments of the model, for a pretraining stage.
        """
        model = self._instantiate(overrides or {})
        if is_lightning(model) and self._layout.route is None:
            self._data.use_hooks_of(model)
            self._layout.learn_route(model, self._data.first_batch)
            model = self._instantiate(overrides or {})
        if self._layout.route is not None:
            forward = self._layout.route.forward_override(model)
            if forward is not None:
                model.forward = forward

        if any(map(nn.parameter.is_lazy, model.parameters())):
            with torch.no_grad():
                call(model.eval(), self._layout.inputs(self._data.first_batch))
            model.train()
        return model

    def as_saved(self, checkpoint: CheckpointInfo | None) -> nn.Module:
        """Build the network that a checkpoint holds; without one, the one with `weights`."""
        if checkpoint is None:
            model = self.new_model()
            if self._settings.weights:
                load_weights(model, self._settings.weights)
            self._layout.follow(model)
            return model

        model = self.new_model(checkpoint.model)
        content = files.read(checkpoint.path)
        if files.KEY in content:
            load_checkpoint_state(model, content["state_dict"], checkpoint)
            set_weights_origin(model, _origin_if_16_bit(content["state_dict"], checkpoint))
        else:
            load_weights(model, checkpoint.path)
        self._layout.follow(model)
        return model

    def load(self, checkpoint: CheckpointInfo | None, overrides: Node | None = None) -> nn.Module:
        """Build the whole network, or a pretraining stage's, with the saved weights that fit."""
        saved = self.as_saved(checkpoint)
        saved_overrides = {} if checkpoint is None else checkpoint.model
        if (overrides or {}) == saved_overrides:
            return saved

        model = self.new_model(overrides)
        if checkpoint is not None or self._settings.weights:
            wanted = model.state_dict()
            fitting = {
                key: tensor
                for key, tensor in saved.state_dict().items()
                if key in wanted and wanted[key].shape == tensor.shape
            }
            model.load_state_dict(fitting, strict=False)
            log.info("The network takes over %d of its %d tensors", len(fitting), len(wanted))
        return model

    def _instantiate(self, overrides: Node) -> nn.Module:
        node = {**self._settings.model, **overrides}
        unset = [key for key in _SIZED_BY_DATA if key in node and node[key] is None]
        sizes = {key: getattr(self._data.info, key) for key in unset}
        # Before the seed is set, because loading a data module draws random numbers.
        datamodule = self._data.datamodule

        # On a GPU, transformers would download code and run it in place of the model's layers.
        os.environ.setdefault("USE_HUB_KERNELS", "NO")
        seed_everything(seed_from(self._settings.seed, "model", overrides))
        with warnings.catch_warnings(), placing(self.placement):
            # Our checkpoints leave such arguments out, and Lightning would repeat it at each build.
            warnings.filterwarnings("ignore", ".*is already saved during checkpointing")
            model = instantiate(node, "model", **sizes)
        if any(base.__module__.startswith("pytorch_lightning.") for base in type(model).__mro__):
            raise UserError(
                f"model: {type(model).__name__} is built on pytorch_lightning, which was imported "
                "before the runner could stand in for it. Import lightning.pytorch instead."
            )
        if not isinstance(model, nn.Module):
            raise UserError(f"model._target_: {node['_target_']} does not make a torch.nn.Module.")

        self._layout.learn_forward(model)
        if is_lightning(model):
            from runner.workload.lightning.hooks import build_layers

            build_layers(model, datamodule)
        take_float32(model)
        return model
