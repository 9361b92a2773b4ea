"""The data of a run: its loaders, and what they say about the task."""

import copy
import json
from functools import cached_property
from typing import Any

import attrs
import torch

from runner.compression.tensor.calls import CPU, map_tensors, tensors
from runner.config.settings import Settings
from runner.config.targets import instantiate
from runner.data import splits
from runner.data.source import DataInfo
from runner.data.splits import Loaders
from runner.errors import UserError
from runner.workload.batch_layout import BatchLayout

_SHORT_TARGET_SCALE = 16  # outputs


class RunData:
    """Reads nothing until it is asked, and imports Lightning only for a Lightning class.

    Attributes:
        source: None if the data comes from a LightningDataModule or from the model itself.
        stored_info: from a packed model. With it, a model can be built without reading the data.
    """

    def __init__(self, settings: Settings, layout: BatchLayout) -> None:
        self._settings = settings
        self._layout = layout
        self.source = splits.make_source(settings.data)
        self.stored_info: DataInfo | None = None
        self._model_with_hooks: Any = None

    @cached_property
    def loaders(self) -> Loaders:
        if self.source is None:
            return self._lightning_loaders()
        loaders = splits.of_source(self.source, self._settings)
        if not self._matches_stored_info(loaders.info):
            raise UserError(
                "data: its classes, shape or preprocessing are not those that the packed "
                "model was made with. For new files, use task=predict predict.input=FILE."
            )
        return loaders

    def for_packed_file(self, info: DataInfo) -> DataInfo:
        """Leave out a long `target_scale`, unless the model is built from it.

        It has a pair for each output, so for an image it can outweigh the whole model.
        """
        model = self._settings.model
        is_needed = "target_scale" in model and model["target_scale"] is None
        if is_needed or len(info.target_scale or ()) <= _SHORT_TARGET_SCALE:
            return info
        return attrs.evolve(info, target_scale=None)

    def _matches_stored_info(self, info: DataInfo | None) -> bool:
        if info is None or self.stored_info is None:
            return True
        # Both sides, because a packed file may hold a long `target_scale` that it does not need.
        stored = self.for_packed_file(self.stored_info)
        return _as_json(self.for_packed_file(info)) == _as_json(stored)

    @cached_property
    def first_batch(self) -> Any:
        """The first batch of the test split, as a step on the CPU gets it."""
        return self.transfer(self.first_loaded_batch(), CPU)

    def first_loaded_batch(self) -> Any:
        """Return that batch as the loader gives it: a copy, which transfer hooks may change."""
        return copy.deepcopy(self._first_loaded_batch)

    @cached_property
    def _first_loaded_batch(self) -> Any:
        for batch in self.loaders.test.head(1):
            return batch
        raise UserError("data: the test split is empty.")

    @property
    def datamodule(self) -> Any:
        """The user's LightningDataModule, or None. Asking does not load a data source."""
        if self.source is not None:
            return None
        return self.loaders.module

    def use_hooks_of(self, model: Any) -> None:
        """Keep a spare instance of the LightningModule, if it has transfer hooks."""
        from runner.workload.lightning.transfer import own_transfer_hooks

        if own_transfer_hooks(None, model):
            self._model_with_hooks = model.eval()
            vars(self).pop("first_batch", None)

    def transfer(self, batch: Any, device: torch.device) -> Any:
        """Bring a loader's batch to `device`, through the user's transfer hooks."""
        model = self._model_with_hooks
        if model is None and self.source is not None:
            return map_tensors(lambda tensor: tensor.to(device), batch)

        from runner.workload.lightning.transfer import transfer_batch

        if model is None:
            return transfer_batch(batch, device, self.datamodule, None)
        if model.device != device:
            model.to(device)
        # The hooks may ask `self.trainer` whether it is training.
        model.trainer = self._idle_trainer
        try:
            return transfer_batch(batch, device, self.datamodule, model)
        finally:
            model.trainer = None

    @cached_property
    def _idle_trainer(self) -> Any:
        from runner.workload.lightning.quiet import isolate_lightning, probe_trainer

        with isolate_lightning():
            return probe_trainer()

    @cached_property
    def info(self) -> DataInfo:
        """What a data source says of itself; for a data module, what its batches show."""
        return self.stored_info or self.loaders.info or self._info_from_batches()

    @property
    def info_if_known(self) -> DataInfo | None:
        """`info`, or None for batches that only the user's LightningModule understands."""
        try:
            return self.info
        except UserError:
            if self.source is not None:
                raise
            return None

    def _lightning_loaders(self) -> Loaders:
        from lightning.pytorch import LightningModule

        settings = self._settings
        trainer = self._idle_trainer
        if settings.data["_target_"] is not None:
            return splits.of_datamodule(settings, trainer)
        model = instantiate(settings.model, "model")
        if not isinstance(model, LightningModule):
            raise UserError("data=from_model needs a LightningModule with its own loaders.")
        model.trainer = trainer
        return splits.of_hooks(model, settings, settings.data.get("batch_size"))

    def _info_from_batches(self) -> DataInfo:
        inputs, targets = self._layout.split(self.first_batch)
        if not tensors(inputs):
            raise UserError("data: the inputs of a batch must hold tensors.")
        shape = tuple(tensors(inputs)[0].shape[1:])
        if not tensors(targets):
            return DataInfo(kind="unlabelled", input_shape=shape, num_outputs=0)
        targets = tensors(targets)[0]
        if targets.is_floating_point():
            return DataInfo(kind="regression", input_shape=shape, num_outputs=targets[0].numel())

        classes = getattr(self.loaders.module, "num_classes", 0)
        model_needs_count = self._settings.model.get("num_outputs", 0) is None
        if not classes and model_needs_count:
            loader = self.loaders.train or self.loaders.test
            batches = (self.transfer(batch, CPU) for batch in loader)
            classes = 1 + max(int(self._layout.split(batch)[1].max()) for batch in batches)
        return DataInfo(kind="classification", input_shape=shape, num_outputs=classes)


def _as_json(info: Any) -> str:
    return json.dumps(attrs.asdict(info), sort_keys=True)
