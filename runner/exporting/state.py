"""Go through a model's state one tensor at a time, for exporters that write no graph."""

from collections.abc import Iterator

import attrs
from torch import Tensor, nn

from runner.compression.attached.weights import CompressedWeight, tied_weights
from runner.compression.format.matching import state_key, untied_state
from runner.compression.tensor.layers import layers_of
from runner.compression.tensor.on_demand import loaded
from runner.compression.tensor.packed import row_count, to_matrix


@attrs.frozen(kw_only=True, eq=False)
class StateEntry:
    """One tensor of the state dict.

    Attributes:
        keys: all that it goes by; a tied weight has several.
        uses: empty unless it is compressed.
        axis: that of its output channels.
    """

    keys: list[str]
    uses: list[CompressedWeight]
    axis: int
    _tensor: Tensor

    @property
    def rows(self) -> int:
        return row_count(tuple(self._tensor.shape), self.axis)

    def values(self) -> Tensor:
        return loaded(self._tensor).detach().cpu()

    def matrix(self) -> Tensor:
        """Return the values with a row for each output channel. A vector stays one."""
        values = self.values()
        return to_matrix(values, self.axis) if values.dim() > 1 else values


def state_by_tensor(model: nn.Module) -> Iterator[StateEntry]:
    """Yield the entries in the model's order. A weight is read only when its turn comes."""
    state, ties = untied_state(model)
    groups = tied_weights(model)
    waiting = next(groups, None)
    for key, tensor in state.items():
        uses = []
        if waiting and key == state_key(waiting[0].name, waiting[0].parameter):
            uses = waiting
            waiting = next(groups, None)
        module_name, _, name = key.rpartition(".")
        layer = layers_of(model.get_submodule(module_name)).get(name)
        axis = uses[0].packed.axis if uses else getattr(layer, "axis", 0)
        keys = [key, *(other for other in ties if ties[other] == key)]
        yield StateEntry(keys=keys, uses=uses, axis=axis, tensor=tensor)
