"""Running a user's LightningModule unchanged."""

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


def join(trainer: Any, datamodule: Any) -> None:
    """Let the two see each other, though the Trainer gets its batches from our loaders."""
    trainer.datamodule = datamodule
    if datamodule is not None:
        datamodule.trainer = trainer


def build_layers(model: Any, datamodule: Any) -> None:
    """Run the hooks that may create layers, so that weights and rules can find them."""
    if is_overridden("setup", model) or is_overridden("configure_model", model):
        with isolate_lightning():
            model.trainer = probe_trainer()
            model.trainer.datamodule = datamodule
            if is_overridden("prepare_data", model):
                model.prepare_data()
            model.setup("fit")
            model.configure_model()
            model.trainer = None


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

    with ExitStack() as stack:
        for name in ("setup", "configure_model"):
            stack.enter_context(replaced(model, name, keeping(getattr(model, name))))
        yield


@contextmanager
def in_trainer(model: LightningModule) -> Iterator[None]:
    """The module as its author wrote it, but for one loader a split, and with its layers kept."""

    def for_first_loader(step: Any) -> Any:
        return MethodType(lambda _, batch, batch_idx: step(batch, batch_idx, 0), model)

    with layers_kept(model), ExitStack() as stack:
        if isinstance(model.__dict__.get("forward"), ForwardOverride):
            stack.enter_context(replaced(model, "forward", MethodType(type(model).forward, model)))
        for name in ("validation_step", "test_step"):
            step = getattr(model, name)
            index = inspect.signature(step).parameters.get("dataloader_idx")
            if index and index.default is index.empty:
                stack.enter_context(replaced(model, name, for_first_loader(step)))
        yield
