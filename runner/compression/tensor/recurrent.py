"""Work out what a recurrent layer's weights multiply, which torch computes out of sight."""

import copy
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from runner.compression.tensor.calls import map_tensors, tensors

_WEIGHT_NAME = re.compile(r"weight_(?P<role>ih|hh|hr)(_l(?P<layer>\d+))?(?P<reverse>_reverse)?")
_FORWARDS = (nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell)


@torch.no_grad()
def step_inputs(
    module: Any, parameter: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor | None:
    """Return the vectors [..., columns] that one weight meets in this call of the module.

    For a hidden weight these are the states that the steps give, which the next steps take. Return
    None for a projection, and for a subclass whose own `forward` may take anything.
    """
    parts = _WEIGHT_NAME.fullmatch(parameter)
    assert parts is not None
    is_standard = any(type(module).forward is cls.forward for cls in _FORWARDS)
    if parts["role"] == "hr" or not is_standard:
        return None
    arguments = dict(zip(("input", "hx"), args, strict=False)) | kwargs
    layer = int(parts["layer"] or 0)

    if parts["role"] == "ih":
        return _first_layers(module, layer, **arguments)
    if isinstance(module, nn.RNNCellBase):
        return tensors(module.forward(**arguments))[0]
    by_direction = _first_layers(module, layer + 1, **arguments).chunk(1 + module.bidirectional, -1)
    return by_direction[bool(parts["reverse"])]


def _first_layers(module: Any, count: int, input: Any, hx: Any = None) -> Tensor:
    """Return the outputs of the first `count` layers, without a packed sequence's padding."""
    outputs = input
    if count > 0:
        # A compressed module reads its weights by these names on each call.
        shorter = copy.copy(module)
        names = module._flat_weights_names
        shorter._flat_weights_names = names[: len(names) * count // module.num_layers]
        shorter.num_layers = count
        states = count * (1 + module.bidirectional)
        outputs, _ = shorter.forward(input, map_tensors(lambda state: state[:states], hx))
    if isinstance(outputs, PackedSequence):
        return outputs.data
    return outputs  # type: ignore[no-any-return]
