"""The user's model and data, built from the config. Lightning is imported only if they need it."""

import inspect
import json
import logging
import sys
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import (
    Inputs,
    call,
    main_output,
    map_tensors,
    tensors,
)
from runner.config.settings import Node, Settings
from runner.config.targets import instantiate
from runner.data import splits as data_loading
from runner.data.batches import FirstBatches, seed_everything, seed_from
from runner.data.source import DataInfo
from runner.errors import UserError, suggest
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.workload.weights import load_weights

if TYPE_CHECKING:
    from runner.workload.lightning.forward_discovery import ForwardRoute

log = logging.getLogger(__name__)
_SIZED = ("input_shape", "num_outputs", "target_scale")
_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def is_lightning(model: object) -> bool:
    core = sys.modules.get("lightning.pytorch")
    return core is not None and isinstance(model, core.LightningModule)


class Workload:
    """Makes fresh models, and knows how a batch becomes their inputs and targets."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.source = data_loading.make_source(settings.data)
        # From a packed model. With it, a model can be built without reading the data.
        self.stored_info: DataInfo | None = None
        self._parameters: list[str] = []
        # For a LightningModule, once one has been built.
        self.feed: ForwardRoute | None = None
        self._probe: nn.Module

    @cached_property
    def data(self) -> data_loading.Loaders:
        if self.source is not None:
            data = data_loading.of_source(self.source, self.settings)
            if self.stored_info and _as_json(data.info) != _as_json(self.stored_info):
                raise UserError(
                    "data: its classes, shape or preprocessing are not those that the packed "
                    "model was made with. For new files, use task=predict predict.input=FILE."
                )
            return data
        from runner.workload.lightning.quiet import isolate_lightning, probe_trainer

        with isolate_lightning():
            trainer = probe_trainer()
        if self.settings.data["_target_"] is not None:
            return data_loading.of_datamodule(self.settings, trainer)
        model = instantiate(self.settings.model, "model")
        if not is_lightning(model):
            raise UserError("data=from_model needs a LightningModule with its own loaders.")
        model.trainer = trainer
        return data_loading.of_hooks(model, self.settings, self.settings.data.get("batch_size"))

    @cached_property
    def first_batch(self) -> Any:
        for batch in self.data.test.head(1):
            return batch
        raise UserError("data: the test split is empty.")

    @cached_property
    def info(self) -> DataInfo:
        """What the data says of itself; for a data module, what its batches show."""
        if known := self.stored_info or self.data.info:
            return known
        inputs, targets = self.split(self.first_batch)
        targets = tensors(targets)[0]
        kind: Literal["regression", "classification"] = "regression"
        outputs = targets[0].numel()
        if not targets.is_floating_point():
            kind, outputs = "classification", getattr(self.data.module, "num_classes", 0)
            if not outputs and self.settings.model.get("num_outputs", 0) is None:
                labels = (self.split(batch)[1] for batch in self.data.train or self.data.test)
                outputs = 1 + max(int(batch.max()) for batch in labels)
        shape = tuple(tensors(inputs)[0].shape[1:])
        return DataInfo(kind=kind, input_shape=shape, num_outputs=outputs)

    def blank(self, overrides: Node | None = None) -> nn.Module:
        """A newly initialised model, the same for the same seed."""
        node = {**self.settings.model, **(overrides or {})}
        sizes = {key: getattr(self.info, key) for key in _SIZED if node.get(key, 0) is None}
        module = self.data.module if self.source is None else None
        seed_everything(seed_from(self.settings.seed, "model", overrides or {}))
        model = instantiate(node, "model", **sizes)
        if any(base.__module__.startswith("pytorch_lightning.") for base in type(model).__mro__):
            raise UserError(
                f"model: {type(model).__name__} is built on pytorch_lightning, which was imported "
                "before the runner could stand in for it. Import lightning.pytorch instead."
            )
        if not isinstance(model, nn.Module):
            raise UserError(f"model._target_: {node['_target_']} does not make a torch.nn.Module.")
        self._parameters = list(inspect.signature(model.forward).parameters)
        if is_lightning(model):
            from runner.workload.lightning.forward_discovery import find_route
            from runner.workload.lightning.hooks import build_layers

            build_layers(model, module)
            if self.feed is None:
                # A step may leave traces in the instance that it ran on, so that one is set aside.
                self._probe = model.eval()
                self.feed = find_route(model, self.first_batch, self._raw_inputs)
                return self.blank(overrides)
            if stand_in := self.feed.stand_in(model):
                model.forward = stand_in
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with torch.no_grad():
                call(model.eval(), self.inputs(self.first_batch))
            model.train()
        return model

    def model(
        self, checkpoint: CheckpointInfo | None = None, overrides: Node | None = None
    ) -> nn.Module:
        """The model of a checkpoint, else the one that training begins with.

        With `overrides` it is a pretraining stage's network, which takes the weights that fit.
        """
        stage = checkpoint.model if checkpoint else {}
        model = self.blank(stage)
        if checkpoint is not None:
            content = files.read(checkpoint.path)
            if files.KEY in content:
                restore(model, content["state_dict"], checkpoint)
            else:
                load_weights(model, checkpoint.path)
        elif self.settings.weights:
            load_weights(model, self.settings.weights)
        if overrides is None or overrides == stage:
            return model
        grown, old = self.blank(overrides), model.state_dict()
        if checkpoint is not None or self.settings.weights:
            new = grown.state_dict()
            fitting = {k: v for k, v in old.items() if k in new and new[k].shape == v.shape}
            grown.load_state_dict(fitting, strict=False)
            log.info("The network takes over %d of its %d tensors", len(fitting), len(new))
        return grown

    def split(self, batch: Any) -> tuple[Inputs, Any]:
        """A batch as the model's inputs and the targets."""
        if isinstance(batch, Mapping):
            wanted = self.settings.objective.target
            key = next((k for k in ([wanted] if wanted else _TARGET_KEYS) if k in batch), None)
            if key is None:
                raise UserError(
                    f"objective.target: name the key of a batch that holds its targets."
                    f"{suggest(wanted or '', batch)}"
                )
            rest = {name: value for name, value in batch.items() if name != key}
            return self._by_name(rest), batch[key]
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise UserError(
                "data: a batch must be (inputs, targets), (input, input, ..., targets) or a dict. "
                "For anything else, write the steps in a LightningModule."
            )
        if len(batch) > 2:
            return tuple(batch[:-1]), batch[-1]
        return (self._by_name(batch[0]) if isinstance(batch[0], Mapping) else batch[0]), batch[1]

    def _by_name(self, inputs: Mapping[str, Any]) -> Inputs:
        named = {name: value for name, value in inputs.items() if name in self._parameters}
        if named or not self._parameters or "kwargs" in self._parameters:
            return named or dict(inputs)
        values = [value for value in inputs.values() if isinstance(value, Tensor)]
        return values[0] if len(values) == 1 else (dict(inputs),)

    def inputs(self, batch: Any) -> Inputs:
        """What `forward` receives for a batch."""
        if self.feed is None:
            return self._raw_inputs(batch)
        return self.feed.inputs(self._probe, batch, self._raw_inputs)

    def _raw_inputs(self, batch: Any) -> Inputs:
        return self.split(batch)[0]

    def require_forward(self, purpose: str) -> None:
        if self.feed and self.feed.route == "step":
            raise UserError(
                f"model: {purpose} needs a forward that computes what the module's step does. "
                "Write one, and call it as self(x) in the step."
            )

    def calibration(self) -> FirstBatches | None:
        """Inputs from the training split; the same ones each time it is read."""
        if self.data.train is None:
            return None
        head = self.data.train.head(self.settings.calibration.batches)
        return attrs.evolve(head, pick=self.inputs)

    def example(self, batch_size: int | None = None) -> Inputs:
        """The inputs of the first test batch, cut or repeated to `batch_size` samples."""
        inputs = self.inputs(self.first_batch)
        if batch_size is None:
            return inputs

        def resized(tensor: Tensor) -> Tensor:
            return tensor[torch.arange(batch_size) % len(tensor)] if tensor.ndim else tensor

        return map_tensors(resized, inputs)  # type: ignore[no-any-return]

    def try_out(self, model: nn.Module) -> Tensor:
        """The model's answer to two samples, or an error that says how they don't fit."""
        example = self.example(2)
        try:
            with torch.no_grad():
                return main_output(call(model.eval(), example))
        except UserError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{list(t.shape)} {t.dtype}" for t in tensors(example))
            raise UserError(
                f"model: {type(model).__name__} can't run on a batch of the data ({shapes}): "
                f"{type(error).__name__}: {error}"
            ) from error


def _as_json(info: Any) -> str:
    return json.dumps(attrs.asdict(info), sort_keys=True)


def restore(model: nn.Module, state: Mapping[str, Any], checkpoint: CheckpointInfo) -> None:
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"{checkpoint.path} does not fit the model. {error}") from error
