"""Real inputs of the model, for calibrating, exporting and timing it."""

from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import CPU, Inputs, call, map_tensors, tensors
from runner.data.batches import FirstBatches
from runner.errors import UserError
from runner.workload.batch_layout import BatchLayout
from runner.workload.run_data import RunData


@attrs.frozen
class Samples:
    """Gives the same inputs each time it is asked."""

    _data: RunData
    _layout: BatchLayout
    _calibration_batches: int

    def inputs(self, batch: Any, device: torch.device) -> Inputs:
        """Turn a batch, as its loader gives it, into the model's inputs on `device`."""
        return self._layout.inputs(self._data.transfer(batch, device), device)

    def calibration(self, device: torch.device = CPU) -> FirstBatches | None:
        """Return the inputs of the first training batches; None without a training split."""
        train = self._data.loaders.train
        if train is None:
            return None
        batches = train.head(self._calibration_batches)
        return attrs.evolve(batches, pick=partial(self.inputs, device=device))

    def example(self, batch_size: int) -> Inputs:
        """Return the inputs of the first test batch, cut or repeated to `batch_size` samples."""

        def resized(tensor: Tensor) -> Tensor:
            if tensor.ndim == 0:
                return tensor
            return tensor[torch.arange(batch_size) % len(tensor)]

        example: Inputs = map_tensors(resized, self._layout.inputs(self._data.first_batch))
        return example

    def try_model(self, model: nn.Module) -> Any:
        """Put the model in eval mode and return its outputs for two samples, or say why not."""
        example = self.example(2)
        try:
            with torch.no_grad():
                return call(model.eval(), example)
        except UserError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{list(t.shape)} {t.dtype}" for t in tensors(example))
            raise UserError(
                f"model: {type(model).__name__} can't run on a batch of the data ({shapes}): "
                f"{type(error).__name__}: {error}"
            ) from error
