"""See which axes of the inputs change their size from batch to batch, and how long texts are."""

from collections.abc import Iterable, Mapping

import attrs
from torch import Tensor

from runner.compression.tensor.calls import Axis, Inputs, replace_tensors, tensors
from runner.compression.tensor.padding import MASK_NAMES
from runner.workload.batch_axes import BatchAxes

# A split is read up to this many input values: about 450 images of 224 by 224 pixels.
_MOST_VALUES = 2**26


class DataSizes:
    """The sizes of all axes but the batch's, in the batches that it has read.

    Attributes:
        other_sizes: two real samples each, which together show every varying axis at a size
            other than the first batch's.
    """

    def __init__(self, first: Inputs, batch_axes: BatchAxes) -> None:
        self._batch_axes = batch_axes
        self._ranks = [tensor.ndim for tensor in tensors(first)]
        self._sizes: dict[Axis, list[int]] = {}
        for index, tensor in enumerate(tensors(first)):
            for axis, size in enumerate(tensor.shape):
                if axis != batch_axes.axes[index]:
                    self._sizes[index, axis] = [size]
        self.varying: set[Axis] = set()
        self.other_sizes: list[Inputs] = []

    def read(self, batches: Iterable[Inputs], *, whole: bool = False) -> list["TextPlace"]:
        """Note the sizes of the first batches, or of the `whole`. Return their padded texts."""
        texts = []
        values = 0
        for number, inputs in enumerate(batches):
            found = tensors(inputs)
            # No file takes another number of tensors, whichever of its axes are free.
            if [tensor.ndim for tensor in found] == self._ranks:
                self._note_sizes(inputs)
                lengths = self._text_lengths(inputs)
                texts += [TextPlace(length, number, row) for row, length in enumerate(lengths)]
            values += sum(tensor.numel() for tensor in found)
            if values > _MOST_VALUES and number > 0 and not whole:
                break
        return texts

    def without_padding(self, sample: Inputs) -> Inputs:
        """Drop the masked positions from a batch of one text, along each axis that varies."""
        trimmed = tensors(sample)
        for index, mask in self._padding_masks(sample).items():
            if (index, 1) not in self.varying or not mask.any():
                continue
            positions = mask[0].nonzero()[:, 0]
            # An axis that had the mask's size in every batch is the same axis.
            for (other, axis), sizes in self._sizes.items():
                if sizes == self._sizes[index, 1] and trimmed[other].shape[axis] == mask.shape[1]:
                    trimmed[other] = trimmed[other].index_select(axis, positions)
        inputs: Inputs = replace_tensors(sample, trimmed)
        return inputs

    def is_padded_to_its_batch(self, inputs: Inputs) -> bool:
        return any((index, 1) in self.varying for index in self._padding_masks(inputs))

    def _note_sizes(self, inputs: Inputs) -> None:
        found = tensors(inputs)
        changed = set()
        for (index, axis), sizes in self._sizes.items():
            sizes.append(found[index].shape[axis])
            if sizes[-1] != sizes[0]:
                changed.add((index, axis))
        if not changed <= self.varying:
            self.varying |= changed
            self.other_sizes.append(self._batch_axes.take(inputs, range(2)))

    def _text_lengths(self, inputs: Inputs) -> list[int]:
        masks = list(self._padding_masks(inputs).values())
        if not masks:
            return []
        return [int(length) for length in masks[0].count_nonzero(dim=1)]

    def _padding_masks(self, inputs: Inputs) -> dict[int, Tensor]:
        """Return the [batch, positions] masks, by their index among the input's tensors."""
        named = named_padding_masks(inputs)
        masks = {}
        for index, tensor in enumerate(tensors(inputs)):
            if any(tensor is mask for mask in named) and self._batch_axes.axes[index] == 0:
                masks[index] = tensor
        return masks


@attrs.frozen(order=True)
class TextPlace:
    """A text's length without padding, and where it is in its split."""

    length: int
    batch: int
    row: int


def named_padding_masks(inputs: Inputs) -> list[Tensor]:
    """List the inputs that are, by Hugging Face's convention, 1 at tokens and 0 at padding."""
    if not isinstance(inputs, Mapping):
        return []
    masks = tensors([inputs.get(name) for name in MASK_NAMES])
    return [mask for mask in masks if mask.ndim == 2]
