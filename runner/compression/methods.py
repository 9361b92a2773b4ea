"""What a compression method is: a frozen attrs class whose fields are its config keys.

Methods work on a weight's float32 [rows, columns] matrix. They keep no state of their own:
whatever they learn goes into the weight's `State`, which checkpoints carry.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Self

import attrs
from torch import Tensor, nn

from runner.compression.tensor.activations import InputTransform
from runner.compression.tensor.layers import Layer
from runner.compression.tensor.packed import PackedWeight, straight_through
from runner.compression.trials import Trial
from runner.parsing.schema import Positive

Need = Literal["hessian", "sensitivity", "inputs", "trial"]


@attrs.frozen(eq=False)
class CalibrationStats:
    """What calibration measured for one weight: None unless a method needs it and it was seen.

    Attributes:
        hessian: [groups, columns, columns], the sum of `x xT` over the layer's inputs. Each
            group of a convolution serves an equal share of the rows.
        sensitivity: [rows, columns], the summed squares of the weight's gradients.
        memo: what methods derive from these, kept for a search that fits many settings.
    """

    hessian: Tensor | None = None
    sensitivity: Tensor | None = None
    memo: dict[str, Tensor] = attrs.field(factory=dict)


class State(nn.Module):
    """One weight's state. `state[name]` is a tensor that the codec's `allocate` declared.

    Attributes:
        progress: the fraction of fine-tuning that has passed; 1 after it, or without it.
        mask: bool [rows, columns], false where the weight is pruned; None without a pruner.
        transforms: those that the codec made for the inputs of the layers that use the weight.
    """

    layer: Layer
    progress: float
    mask: Tensor | None
    transforms: list[InputTransform]

    def __getitem__(self, name: str) -> Tensor:
        tensor: Tensor = getattr(self, name)
        return tensor


class Method:
    """What slimmers, pruners and codecs have in common."""

    def needs(self) -> set[Need]:
        """Return what calibration has to measure for this method."""
        return set()

    def objection(self, layer: Layer) -> str | None:
        """Say why this method can't compress the layer, or return None if it can."""
        return None

    def substitute(self, layer: Layer) -> Self | None:
        """Offer settings that avoid an objection, used if no rule singles the layer out."""
        return None

    def shared(self) -> dict[str, Any]:
        """Return the settings that have to be the same in all modules that use this method."""
        return {}


@attrs.frozen(kw_only=True, eq=False)
class GroupSize:
    """The size of a group of coupled channels, in units: channels that can only go together.

    Attributes:
        unit_channels: how many of a layer's output channels one unit is.
    """

    width: int
    unit: Literal["channels", "heads"]
    unit_channels: int

    def step(self, multiple: int = 8) -> int:
        """Return the units that make `multiple` channels, or fewer if the group is narrow."""
        if self.unit == "heads":
            return 1
        step = multiple // math.gcd(multiple, self.unit_channels)
        while step > 1 and 2 * step > self.width:
            step //= 2
        return step


@attrs.frozen(kw_only=True, eq=False)
class Reader:
    """A layer that reads a group. Changing `matrix` by D costs the model `trace(D hessian DT)`.

    Attributes:
        matrix: [groups, rows, columns], with rows weighted by their effect on the model's outputs.
        hessian: [groups, columns, columns], the damped covariance of the layer's inputs.
        columns: long [width, columns of a unit], where each unit of the group is read.
    """

    matrix: Tensor
    hessian: Tensor
    columns: Tensor


@attrs.frozen(kw_only=True, eq=False)
class Ranking:
    """The units of a group by their worth.

    Attributes:
        order: long [width], the first to go first.
        errors: [width + 1], the predicted cost by the number of units that stay.
    """

    order: Tensor
    errors: Tensor


@attrs.frozen(kw_only=True)
class Slimmer(Method, ABC):
    """Removes a module's output channels, and all that are coupled to them.

    Attributes:
        width: exactly this many units stay, if it is given. A search sets it.
        multiple: kernels like channels in multiples of this.
    """

    width: Positive | None = None
    multiple: Positive = 8

    @abstractmethod
    def kept_width(self, group: GroupSize) -> int:
        """Return how many of the group's units stay, at least 1. The data has no say in this."""

    @abstractmethod
    def rank(self, readers: Sequence[Reader]) -> Ranking:
        """Order the units of a group, given all the layers that read it."""


class Pruner(Method, ABC):
    """Chooses the weights to keep. A subclass has a `sparsity` field and defines `mask`."""

    sparsity: float

    @abstractmethod
    def mask(self, matrix: Tensor, sparsity: float, layer: Layer) -> Tensor:
        """Choose the weights to keep: bool [rows, columns], at least `sparsity` of it false."""

    def prune(
        self, matrix: Tensor, sparsity: float, layer: Layer, evidence: CalibrationStats
    ) -> tuple[Tensor, Tensor]:
        """Return the matrix, perhaps adjusted to make up for what is pruned, and its mask."""
        return matrix, self.mask(matrix, sparsity, layer)

    def sparsity_at(self, progress: float) -> float:
        """Return the sparsity at `progress`, 0 to 1. Each change of it chooses a new mask."""
        return self.sparsity

    def share_out(
        self, sparsity: float, matrices: Sequence[Tensor], layers: Sequence[Layer]
    ) -> list[float]:
        """Return each weight's sparsity, given all the weights that have these same settings."""
        return [sparsity] * len(layers)


class Codec(Method, ABC):
    """Turns weights into codes. A subclass has a `bits` field and defines `encode`."""

    bits: int

    @abstractmethod
    def encode(self, matrix: Tensor, state: State) -> PackedWeight:
        """Pack the matrix. This must not change `state`, and need not apply the mask."""

    def allocate(self, layer: Layer) -> dict[str, Tensor]:
        """Create the tensors of `state`, in their final shapes. A `Parameter` is trained."""
        return {}

    def trial(self, matrix: Tensor, state: State) -> Trial:
        """Offer options for a weight, if the codec needs a "trial". That comes before `fit`."""
        raise NotImplementedError(f"{type(self).__name__} needs a trial, but defines none.")

    def choice(self, state: State) -> str | None:
        """Say which option of its trial a weight got, for the report of its modules."""
        return None

    def fit(self, matrix: Tensor, state: State, evidence: CalibrationStats) -> Tensor:
        """Fill `state` from scratch. Return the matrix, perhaps adjusted to encode better."""
        return matrix

    def update(self, matrix: Tensor, state: State) -> None:
        """Let `state` follow the weights, once before each optimizer step."""

    def simulate(self, matrix: Tensor, state: State) -> Tensor:
        """Return the differentiable matrix for training mode. Evaluation always uses `encode`."""
        return straight_through(matrix, self.encode(matrix.detach(), state).matrix())

    def active(self, progress: float) -> bool:
        """Tell whether the codec applies yet. It is fitted again when this turns true."""
        return True

    def freezes_batch_norm(self, progress: float) -> bool:
        """Tell whether batch norms should stop updating their statistics at `progress`."""
        return False

    def input_transform(self) -> InputTransform | None:
        """Create the module that quantizes the layer's input, or return None to leave it float."""
        return None

    def side_bytes(self, layer: Layer) -> int:
        """Predict the bytes that scales, zero points and tables take in the file."""
        return 0


# The name under which the first release documented it.
Evidence = CalibrationStats
