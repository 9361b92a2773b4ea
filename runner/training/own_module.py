"""Running a user's LightningModule unchanged."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from ..compression.inputs import Inputs
from ..errors import UserError
from .trainers import contained, throwaway


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow a method on one instance, for the length of the block."""
    earlier = owner.__dict__.get(name)
    owner.__dict__[name] = value
    try:
        yield
    finally:
        del owner.__dict__[name]
        if earlier is not None:
            owner.__dict__[name] = earlier


def build_layers(model: Any, datamodule: Any) -> None:
    """Run the hooks that may create layers, so that weights and rules can find them."""
    if is_overridden("setup", model) or is_overridden("configure_model", model):
        with contained():
            model.trainer = throwaway()
            model.trainer.datamodule = datamodule
            if is_overridden("prepare_data", model):
                model.prepare_data()
            model.setup("fit")
            model.configure_model()
            model.trainer = None
    if forward := missing_forward(model):
        model.forward = forward


def missing_forward(model: nn.Module) -> Callable[..., Any] | None:
    """A stand-in, if the module has no `forward`."""
    networks = _networks(model)
    if type(model).forward is not LightningModule.forward or not networks:
        return None
    return functools.partial(_in_turn, *networks) if networks[1:] else networks[0].__call__


def _in_turn(*layers_then_input: Any) -> Any:
    """The forward of a module that has none: its networks in the order of their creation."""
    *layers, value = layers_then_input
    for layer in layers:
        value = layer(value)
    return value


def _networks(model: nn.Module) -> list[nn.Module]:
    return [child for child in model.children() if next(child.parameters(), None) is not None]


def entries(model: nn.Module) -> list[nn.Module]:
    """Where a step may enter the network: the module's own forward, or its only network's."""
    networks = _networks(model)
    return [model, *networks] if len(networks) == 1 else [model]


@contextmanager
def layers_kept(model: LightningModule) -> Iterator[None]:
    """A Trainer calls `setup` and `configure_model` again, which would discard trained layers."""

    def keeping(hook: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(hook)
        def kept(*args: Any, **kwargs: Any) -> None:
            tables: list[tuple[Any, Any]] = [
                (table, dict(table))
                for module in model.modules()
                for table in (module._modules, module._parameters, module._buffers)
            ]
            hook(*args, **kwargs)
            for table, before in tables:
                if before:
                    table.clear()
                    table.update(before)

        return kept

    with (
        replaced(model, "setup", keeping(model.setup)),
        replaced(model, "configure_model", keeping(model.configure_model)),
    ):
        yield


class _Entered(BaseException):
    """Ends a step once it has shown what it feeds the network."""


class Feed:
    """Finds the network's inputs for a batch, by starting the module's own step on it."""

    def __init__(self, model: Any) -> None:
        """`model` becomes this object's own: a step may leave traces in it."""
        names = ("validation_step", "test_step", "training_step")
        self._step = next((name for name in names if is_overridden(name, model)), None)
        if self._step is None:
            raise UserError(f"model: {type(model).__name__} has no {' or '.join(names)}.")
        self._model = model.eval()

    def __call__(self, batch: Any) -> Inputs | None:
        """None if the step does not go through `forward`."""
        model, found = self._model, []

        def capture(*args: Any, **kwargs: Any) -> None:
            positional = args[0] if len(args) == 1 and isinstance(args[0], torch.Tensor) else args
            if kwargs and args:
                names = inspect.signature(type(model).forward).parameters
                kwargs = {**dict(zip(list(names)[1:], args, strict=False)), **kwargs}
            found.append(kwargs or positional)
            raise _Entered

        # A module with no forward of its own is entered through its first network.
        door = model if type(model).forward is not LightningModule.forward else _networks(model)[0]
        step = getattr(model, str(self._step))
        batch = model.on_after_batch_transfer(model.on_before_batch_transfer(batch, 0), 0)
        with (
            replaced(door, "forward", capture),
            replaced(model, "log", lambda *args, **kwargs: None),
            torch.no_grad(),
            # A step may need its Trainer before it reaches the network.
            suppress(_Entered, Exception),
        ):
            step(*(batch, 0)[: len(inspect.signature(step).parameters)])
        return found[0] if found else None
