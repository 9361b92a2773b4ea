"""Trace an LSTM with `proj_size`, which ONNX's LSTM operator lacks, as plain LSTMs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def replace_projections(model: nn.Module) -> None:
    """Give each LSTM with a projection a `forward` that computes the same and can be exported."""
    for module in model.modules():
        if isinstance(module, nn.LSTM) and module.proj_size:
            vars(module)["forward"] = partial(_run_replaced, module.forward)


def _run_replaced(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _ReplaceLstm():
        return forward(*args, **kwargs)


class _ReplaceLstm(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # For a packed sequence, the second argument is a tensor of batch sizes.
        if func is torch.lstm and not isinstance(args[1], Tensor):
            return _projected_lstm(*args)
        return func(*args, **(kwargs or {}))


def _projected_lstm(
    x: Tensor,
    state: Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute what `torch.lstm` does in eval mode, one layer and direction at a time."""
    directions = 1 + bidirectional
    per_direction = len(parameters) // (layers * directions)
    if batch_first:
        x = x.transpose(0, 1)
    last_hiddens = []
    last_cells = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            own = parameters[index * per_direction : (index + 1) * per_direction]
            steps = x.flip(0) if direction else x
            hiddens, cell = _one_direction(steps, state[0][index], state[1][index], own)
            last_hiddens.append(hiddens[-1])
            last_cells.append(cell)
            outputs.append(hiddens.flip(0) if direction else hiddens)
        x = torch.cat(outputs, dim=2)
    if batch_first:
        x = x.transpose(0, 1)
    return x, torch.stack(last_hiddens), torch.stack(last_cells)


def _one_direction(
    steps: Tensor, hidden: Tensor, cell: Tensor, parameters: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return all hidden states [steps, batch, projection], and the last cell state.

    The plain LSTM's state is the one before the projection, so its recurrent weight includes the
    projection. The given state is already projected, and enters as more inputs of the first step.
    """
    input_weight, hidden_weight, *biases, projection = parameters
    first_hidden = functional.pad(hidden[None], (0, 0, 0, 0, 0, steps.shape[0] - 1))
    inputs = torch.cat([steps, first_hidden], dim=2)
    weights = [torch.cat([input_weight, hidden_weight], dim=1), hidden_weight @ projection, *biases]
    state = (torch.zeros_like(cell)[None], cell[None])
    unprojected, _, last_cell = torch.lstm(
        inputs, state, weights, bool(biases), 1, 0.0, False, False, False
    )
    return functional.linear(unprojected, projection), last_cell[0]
