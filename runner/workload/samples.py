"""Real inputs of the model, for calibrating, exporting and timing it."""

from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice
from statistics import median_low
from typing import Any

import attrs
import torch
from torch import nn

from runner.compression.attached.shadow import stacks_of
from runner.compression.tensor.calls import CPU, Inputs, call, tensors
from runner.data.batches import Batches, FirstBatches
from runner.errors import UserError
from runner.workload.batch_axes import BatchAxes, find_batch_axes
from runner.workload.batch_layout import BatchLayout
from runner.workload.data_sizes import DataSizes, TextPlace, named_padding_masks
from runner.workload.run_data import RunData

# The batches that are read for their sizes, besides those of calibration.
_TEST_BATCHES = 256
_VALIDATION_BATCHES = 2


class Samples:
    """Gives the same inputs each time it is asked.

    It finds the batch axes with the first float model that it is shown, or else with `new_model`.
    """

    def __init__(
        self,
        data: RunData,
        layout: BatchLayout,
        calibration_batches: int,
        new_model: Callable[[], nn.Module],
    ) -> None:
        self._data = data
        self._layout = layout
        self._calibration_batches = calibration_batches
        self._new_model = new_model
        self._batch_axes: BatchAxes | None = None

    def inputs(self, batch: Any, device: torch.device) -> Inputs:
        """Turn a batch, as its loader gives it, into the model's inputs on `device`."""
        return self._layout.inputs(self._data.transfer(batch, device), device)

    def calibration(self, device: torch.device = CPU) -> FirstBatches | None:
        """Return the inputs of the first training batches; None without a training split."""
        train = self._data.loaders.train
        if train is None:
            return None
        return self._first_inputs(train, self._calibration_batches, device)

    @property
    def batch_axes(self) -> BatchAxes:
        if self._batch_axes is None:
            self._batch_axes = find_batch_axes(self._new_model().eval(), self.first())
        return self._batch_axes

    @property
    def sizes(self) -> DataSizes:
        """The sizes of the inputs in all splits. Asking reads the start of each, once."""
        return self._sizes_and_texts[0]

    def first(self) -> Inputs:
        """Return the inputs of the whole first test batch."""
        return self._layout.inputs(self._data.first_batch)

    def example(self, batch_size: int) -> Inputs:
        """Return `batch_size` samples of the first test batch; all of it, without a batch axis."""
        return self.batch_axes.take(self.first(), range(batch_size))

    def timed_example(self, batch_size: int) -> Inputs:
        """Return `example`; for texts padded to their batch, one of median length, unpadded."""
        example = self.example(batch_size)
        if not named_padding_masks(example) or not self.sizes.is_padded_to_its_batch(example):
            return example
        return self.batch_axes.take(self._typical_text, range(batch_size))

    def try_model(self, model: nn.Module) -> Any:
        """Put the model in eval mode and return its outputs for `example(2)`, or say why not."""
        model.eval()
        # With dynamic inputs, a compressed model's answer depends on the rest of its batch.
        if self._batch_axes is None and not any(map(stacks_of, model.modules())):
            self._batch_axes = find_batch_axes(model, self.first())
        example = self.example(2)
        try:
            with torch.no_grad():
                return call(model, example)
        except UserError:
            raise
        except Exception as error:
            shapes = ", ".join(f"{list(t.shape)} {t.dtype}" for t in tensors(example))
            raise UserError(
                f"model: {type(model).__name__} can't run on a batch of the data ({shapes}): "
                f"{type(error).__name__}: {error}"
            ) from error

    def _first_inputs(
        self, batches: Batches, count: int, device: torch.device = CPU
    ) -> FirstBatches:
        return attrs.evolve(batches.head(count), pick=partial(self.inputs, device=device))

    @cached_property
    def _sizes_and_texts(self) -> tuple[DataSizes, list[TextPlace]]:
        batch_axes = self.batch_axes
        loaders = self._data.loaders
        sizes = DataSizes(self.first(), batch_axes)
        texts = sizes.read(self._first_inputs(loaders.test, _TEST_BATCHES))
        if loaders.val is not None:
            sizes.read(self._first_inputs(loaders.val, _VALIDATION_BATCHES))
        # An exporter runs its file on all of these.
        sizes.read(self.calibration() or (), whole=True)
        return sizes, texts

    @cached_property
    def _typical_text(self) -> Inputs:
        sizes, texts = self._sizes_and_texts
        length = median_low(text.length for text in texts)
        place = next(text for text in texts if text.length == length)
        (batch,) = islice(self._data.loaders.test.head(place.batch + 1), place.batch, None)
        return sizes.without_padding(self.batch_axes.take(self.inputs(batch, CPU), [place.row]))
