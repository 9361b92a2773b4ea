"""Bring a batch to a device through the user's transfer hooks, as a Trainer does."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.hooks import DataHooks
from lightning.pytorch.utilities.model_helpers import is_overridden

from runner.workload.lightning.hooks import replaced

_HOOK_NAMES = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def own_transfer_hooks(datamodule: Any, model: Any) -> dict[str, Callable[..., Any]]:
    """Return the hooks that the user wrote, by name. A data module's replaces the model's."""
    hooks = {}
    for owner in (model, datamodule):
        for name in _HOOK_NAMES:
            if isinstance(owner, DataHooks) and is_overridden(name, owner):
                hooks[name] = getattr(owner, name)
    return hooks


def transfer_batch(batch: Any, device: torch.device, datamodule: Any, model: Any) -> Any:
    """Call the three hooks in turn, outside a Trainer's loop. They may change `batch` in place."""
    hooks = own_transfer_hooks(datamodule, model)
    defaults = DataHooks()
    before, move, after = (hooks.get(name, getattr(defaults, name)) for name in _HOOK_NAMES)
    batch = before(batch, 0)
    batch = move(batch, device, 0)
    return after(batch, 0)


@contextmanager
def lent_transfer_hooks(
    module: LightningModule, datamodule: Any, model: Any = None
) -> Iterator[None]:
    """Give `module` the hooks of the data module, and of a `model` that it wraps.

    A Trainer that gets our loaders looks for them only in the module that it runs.
    """
    with ExitStack() as stack:
        for name, hook in own_transfer_hooks(datamodule, model).items():
            stack.enter_context(replaced(module, name, _as_function(hook)))
        yield


def _as_function(method: Callable[..., Any]) -> Callable[..., Any]:
    """Hide the method's owner, so that a callback's deep copy of the module leaves the data."""

    def hook(*args: Any) -> Any:
        try:
            return method(*args)
        except StopIteration as error:
            # The Trainer's loop would take it for the end of the epoch.
            raise RuntimeError(f"{method.__name__} raised StopIteration.") from error

    return hook
