"""Run a model on calibration batches, in the forms in which users pass them."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.compression.tensor.calls import Inputs, call_arguments, map_tensors, plain_batch
from runner.compression.tensor.precision import in_type_of
from runner.errors import UserError


def refuse_single_batch(batches: Iterable[Inputs]) -> None:
    if isinstance(batches, Tensor | Mapping):
        raise UserError("calibration: this is one batch. Pass an iterable of them: [batch].")


def first_batch(batches: Iterable[Inputs] | None) -> Inputs | None:
    """Return the first of batches that can be read again, if there is one."""
    if batches is None:
        return None
    refuse_single_batch(batches)
    # A shuffling loader draws random numbers, and calibration should get the order it would have.
    with torch.random.fork_rng(devices=[]):
        return next(iter(batches), None)


def peek(batches: Iterator[Inputs]) -> tuple[list[Inputs], Iterator[Inputs]]:
    """Return a list of the first batch, and an iterator of all. Reading that empties the list."""
    first = list(islice(batches, 1))

    def all_batches() -> Iterator[Inputs]:
        if first:
            yield first.pop()
        yield from batches

    return first, all_batches()


def run_batch(model: nn.Module, batch: Inputs) -> Any:
    """Call the model, with the batch on its device and in its type.

    A pair that `forward` can't take is read as (inputs, labels).
    """
    if isinstance(batch, np.ndarray):
        raise UserError("calibration: a batch is a numpy array. Use torch.from_numpy.")
    device = next(model.parameters()).device
    batch = map_tensors(lambda tensor: tensor.to(device), plain_batch(batch))
    batch = in_type_of(model, batch)

    readings = [batch]
    if isinstance(batch, tuple | list) and len(batch) == 2:
        readings.append(batch[0])
    for inputs in readings:
        args, kwargs = call_arguments(inputs)
        try:
            inspect.signature(model.forward).bind(*args, **kwargs)
        except TypeError as error:
            reason = str(error)
        else:
            return model(*args, **kwargs)
    raise UserError(
        f"calibration: a batch does not fit the model's forward ({reason}). Give a tensor, "
        "a tuple of its arguments, or a dict of its keyword arguments."
    )


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards give each module its training flag back."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield
