"""Adapt a user's LightningModule to our Trainers, by replacing its hooks for a while."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import attrs
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from runner.workload.lightning.quiet import isolate_lightning, probe_trainer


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


@attrs.frozen
class ForwardOverride:
    """A `forward` that we gave a module. Its own steps never see it."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def connect_datamodule(trainer: Any, datamodule: Any) -> None:
    """Let the two see each other, though the Trainer gets its batches from our loaders."""
    trainer.datamodule = datamodule
    if datamodule is not None:
        datamodule.trainer = trainer


def build_layers(model: Any, datamodule: Any) -> None:
    """Run the hooks that may create layers, so that weights and rules can find them."""
    if not is_overridden("setup", model) and not is_overridden("configure_model", model):
        return
    with isolate_lightning():
        model.trainer = probe_trainer()
        model.trainer.datamodule = datamodule
        if is_overridden("prepare_data", model):
            model.prepare_data()
        model.setup("fit")
        model.configure_model()
        model.trainer = None


@contextmanager
def keep_layers(model: LightningModule) -> Iterator[None]:
    """Keep the trained layers when a Trainer calls `setup` and `configure_model` again."""
    with ExitStack() as stack:
        for name in ("setup", "configure_model"):
            hook = _with_layers_restored(model, getattr(model, name))
            stack.enter_context(replaced(model, name, hook))
        yield


@contextmanager
def in_trainer(model: LightningModule) -> Iterator[None]:
    """Prepare the module for one of our Trainers, for the length of the block.

    It keeps its layers, has its own `forward` back, and needs no `dataloader_idx`: a split has
    one loader, and Lightning then passes none.
    """
    with keep_layers(model), ExitStack() as stack:
        if isinstance(model.__dict__.get("forward"), ForwardOverride):
            own_forward = MethodType(type(model).forward, model)
            stack.enter_context(replaced(model, "forward", own_forward))
        for name in ("validation_step", "test_step"):
            step = getattr(model, name)
            if _requires_loader_index(step):
                stack.enter_context(replaced(model, name, _for_first_loader(model, step)))
        yield


def _with_layers_restored(model: LightningModule, hook: Callable[..., None]) -> Callable[..., None]:
    """Wrap a hook, so that the submodules, parameters and buffers that it replaces come back."""

    @functools.wraps(hook)
    def restoring_hook(*args: Any, **kwargs: Any) -> None:
        registries: list[Any] = []
        for module in model.modules():
            registries += [module._modules, module._parameters, module._buffers]
        snapshots = [dict(registry) for registry in registries]

        hook(*args, **kwargs)

        for registry, snapshot in zip(registries, snapshots, strict=True):
            if snapshot:
                registry.clear()
                registry.update(snapshot)

    return restoring_hook


def _requires_loader_index(step: Callable[..., Any]) -> bool:
    parameter = inspect.signature(step).parameters.get("dataloader_idx")
    return parameter is not None and parameter.default is parameter.empty


def _for_first_loader(model: LightningModule, step: Callable[..., Any]) -> MethodType:
    def step_without_index(_: LightningModule, batch: Any, batch_idx: int) -> Any:
        return step(batch, batch_idx, 0)

    return MethodType(step_without_index, model)
