"""Finding out what a LightningModule's step gives its network, and how to call that network."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import attrs
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torchmetrics import Metric

from runner.compression.tensor.calls import Inputs, call, tensors
from runner.errors import UserError
from runner.workload.lightning.hooks import ForwardOverride, replaced


@attrs.define
class _Call:
    """One call of a module. `depth` counts the calls that it is inside of."""

    name: str
    depth: int
    inputs: Inputs
    output: Any = None


@attrs.frozen
class ForwardRoute:
    """How the model is called so that its layers see just what they see in its own step.

    Attributes:
        route: through its `forward`; through the `chain` of modules that the step calls, each on
            the output of the one before; or, if neither gives the same, through the whole `step`.
        door: the module whose inputs in the step are the model's inputs: "" for `forward`
            itself, None for the batch's own inputs.
    """

    route: Literal["forward", "chain", "step"]
    door: str | None = None
    chain: tuple[str, ...] = ()

    def stand_in(self, model: nn.Module) -> ForwardOverride | None:
        """The `forward` to give the model, if its own does not serve."""
        if self.route == "chain":
            return ForwardOverride(
                lambda *args, **kwargs: _in_turn(model, self.chain, args, kwargs)
            )
        return (
            ForwardOverride(lambda batch: _last_output(model, batch))
            if self.route == "step"
            else None
        )

    def inputs(self, probe: nn.Module, batch: Any, raw: Callable[[Any], Inputs]) -> Inputs:
        """`probe` is an instance of the model whose step may be started."""
        if self.route == "step":
            return (batch,)
        return raw(batch) if self.door is None else _entering(probe, self.door, batch)[0]


def find_route(model: nn.Module, batch: Any, raw: Callable[[Any], Inputs]) -> ForwardRoute:
    """Watch the step on one batch, and take the first route that gives each layer the same."""
    if _entering(model, "", batch):
        return ForwardRoute("forward", "")
    try:
        calls = _watch(model, lambda: _step(model, batch))
    except Exception as error:
        raise UserError(
            f"model: its step does not call self(...), and can't run outside a Trainer "
            f"({type(error).__name__}: {error}). Call the network as self(x) in the step."
        ) from error
    weighted = {name for name, part in model.named_modules() if _has_weights(part)}
    outer = [seen for seen in calls if seen.depth == 0]
    while outer and outer[-1].name not in weighted:
        outer.pop()
    if not outer:
        raise UserError("model: its step calls no layer that has weights.")
    routes = [ForwardRoute("chain", outer[0].name, tuple(seen.name for seen in outer))]
    if type(model).forward is not LightningModule.forward:
        routes = [ForwardRoute("forward"), ForwardRoute("forward", outer[0].name)]

    def seen_by_layers(found: list[_Call]) -> list[tuple[str, list[Tensor]]]:
        return [(seen.name, tensors(seen.inputs)) for seen in found if seen.name in weighted]

    for feed in routes:
        with suppress(Exception):
            forward, inputs = feed.stand_in(model) or model.forward, feed.inputs(model, batch, raw)
            ours = seen_by_layers(_watch(model, lambda: call(forward, inputs)))  # noqa: B023
            if all(
                name == other and all(torch.equal(a, b) for a, b in zip(x, y, strict=True))
                for (name, x), (other, y) in zip(ours, seen_by_layers(calls), strict=True)
            ):
                return feed
    return ForwardRoute("step")


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _as_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    if kwargs:
        names = list(inspect.signature(type(module).forward).parameters)[1:]
        return {**dict(zip(names, args, strict=False)), **kwargs}
    return args[0] if len(args) == 1 and isinstance(args[0], Tensor) else args


def _step(model: Any, batch: Any) -> None:
    names = ("validation_step", "test_step", "training_step")
    name = next((name for name in names if is_overridden(name, model)), None)
    if name is None:
        raise UserError(f"model: {type(model).__name__} has no {' or '.join(names)}.")
    step = getattr(model, name)
    batch = model.on_after_batch_transfer(model.on_before_batch_transfer(batch, 0), 0)
    with replaced(model, "log", lambda *args, **kwargs: None), ExitStack() as cleanup:
        for metric in (part for part in model.modules() if isinstance(part, Metric)):
            cleanup.callback(metric.reset)
        step(*(batch, 0, 0)[: len(inspect.signature(step).parameters)])


class _Entered(BaseException):
    """Ends a step once it has shown what it gives a module."""


def _entering(model: nn.Module, door: str, batch: Any) -> list[Inputs]:
    """The inputs of the step's first call of a module, if it gets that far."""
    module, found = model.get_submodule(door), []

    def capture(*args: Any, **kwargs: Any) -> None:
        found.append(_as_inputs(module, args, kwargs))
        raise _Entered

    with replaced(module, "forward", capture), torch.no_grad(), suppress(_Entered, Exception):
        _step(model, batch)
    return found


@contextmanager
def _recording(model: nn.Module) -> Iterator[list[_Call]]:
    calls: list[_Call] = []
    open_calls: list[_Call] = []
    names = {part: name for name, part in model.named_modules() if name}

    def enter(part: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(_Call(names[part], len(open_calls), _as_inputs(part, args, kwargs)))
        open_calls.append(calls[-1])

    def leave(part: nn.Module, args: Any, output: Any) -> None:
        open_calls.pop().output = output

    with ExitStack() as hooks:
        for part in names:
            hooks.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(leave))
        yield calls


def _watch(model: nn.Module, run: Callable[[], object]) -> list[_Call]:
    torch.default_generator.manual_seed(0)
    with _recording(model) as calls, torch.no_grad():
        run()
    return calls


def _in_turn(model: nn.Module, chain: tuple[str, ...], args: Any, kwargs: Any) -> Any:
    value = model.get_submodule(chain[0])(*args, **kwargs)
    for name in chain[1:]:
        value = model.get_submodule(name)(value)
    return value


def _last_output(model: nn.Module, batch: Any) -> Any:
    with _recording(model) as calls:
        _step(model, batch)
    outer = (seen for seen in reversed(calls) if seen.depth == 0)
    return next(seen.output for seen in outer if _has_weights(model.get_submodule(seen.name)))
