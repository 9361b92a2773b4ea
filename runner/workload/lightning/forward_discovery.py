"""Find out what a LightningModule's step gives its network, and how to call that network.

Every batch here has been through the transfer hooks, and is on the model's device.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Literal

import attrs
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torchmetrics import Metric

from runner.compression.tensor.calls import Inputs, call, tensors
from runner.data.batches import seed_torch
from runner.errors import UserError
from runner.workload.lightning.hooks import ForwardOverride, replaced

_STEP_NAMES = ("validation_step", "test_step", "training_step")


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
        kind: through its `forward`; through the `chain` of modules that the step calls, each on
            the output of the one before; or, if neither gives the same, through the whole `step`.
        entry_module: the module whose inputs in the step are the model's inputs: "" for `forward`
            itself, None for the batch's own inputs.
    """

    kind: Literal["forward", "chain", "step"]
    entry_module: str | None = None
    chain: tuple[str, ...] = ()

    def forward_override(self, model: nn.Module) -> ForwardOverride | None:
        """Return the `forward` to give the model, or None if its own serves."""
        # Not closures: a deep copy of the model, as an export makes, must call the copy's layers.
        if self.kind == "chain":
            return ForwardOverride(partial(_run_chain, model, self.chain))
        if self.kind == "step":
            return ForwardOverride(partial(_last_output_in_step, model))
        return None

    def inputs(self, probe: nn.Module, batch: Any, own_inputs: Callable[[Any], Inputs]) -> Inputs:
        """Return what that `forward` takes for a batch.

        `probe` is an instance of the model whose step may be started. `own_inputs` takes the
        inputs out of a batch.
        """
        if self.kind == "step":
            return (batch,)
        if self.entry_module is None:
            return own_inputs(batch)
        inputs = _inputs_in_step(probe, self.entry_module, batch)
        if inputs is None:
            raise UserError(
                "model: on one batch, its step fails or returns before it calls the network. "
                "Make the step call the network on every batch, also outside a Trainer."
            )
        return inputs


def find_route(model: nn.Module, batch: Any, own_inputs: Callable[[Any], Inputs]) -> ForwardRoute:
    """Watch the step on one batch, and take the first route that gives each layer the same.

    This may reseed torch.
    """
    if _inputs_in_step(model, "", batch) is not None:
        return ForwardRoute("forward", "")

    try:
        step_calls = _record_calls(model, partial(_run_step, model, batch))
    except Exception as error:
        raise UserError(
            f"model: its step does not call self(...), and can't run outside a Trainer "
            f"({type(error).__name__}: {error}). Call the network as self(x) in the step."
        ) from error

    for route in _candidate_routes(model, step_calls):
        # A route that fails is simply not the one.
        with suppress(Exception):
            forward = route.forward_override(model) or model.forward
            inputs = route.inputs(model, batch, own_inputs)
            route_calls = _record_calls(model, partial(call, forward, inputs))
            if _layers_see_the_same(model, route_calls, step_calls):
                return route
    return ForwardRoute("step")


def _candidate_routes(model: nn.Module, step_calls: list[_Call]) -> list[ForwardRoute]:
    chain = [seen.name for seen in step_calls if seen.depth == 0]
    # What follows the last layer with weights is a loss or a metric.
    while chain and not _has_weights(model, chain[-1]):
        chain.pop()
    if not chain:
        raise UserError("model: its step calls no layer that has weights.")

    has_own_forward = type(model).forward is not LightningModule.forward
    if has_own_forward:
        return [ForwardRoute("forward"), ForwardRoute("forward", chain[0])]
    return [ForwardRoute("chain", chain[0], tuple(chain))]


def _layers_see_the_same(model: nn.Module, calls: list[_Call], reference: list[_Call]) -> bool:
    """Tell whether the layers with weights are called in the same order, on equal tensors."""
    calls = [seen for seen in calls if _has_weights(model, seen.name)]
    reference = [seen for seen in reference if _has_weights(model, seen.name)]
    if [seen.name for seen in calls] != [seen.name for seen in reference]:
        return False

    for actual, expected in zip(calls, reference, strict=True):
        actual_tensors = tensors(actual.inputs)
        expected_tensors = tensors(expected.inputs)
        if len(actual_tensors) != len(expected_tensors):
            return False
        if not all(map(torch.equal, actual_tensors, expected_tensors)):
            return False
    return True


def _has_weights(model: nn.Module, module_name: str) -> bool:
    parameters = model.get_submodule(module_name).parameters()
    return next(parameters, None) is not None


def _as_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    if kwargs:
        parameter_names = list(inspect.signature(type(module).forward).parameters)[1:]
        named_args = dict(zip(parameter_names, args, strict=False))
        return {**named_args, **kwargs}
    if len(args) == 1 and isinstance(args[0], Tensor):
        return args[0]
    return args


def _run_step(model: Any, batch: Any) -> None:
    """Run the module's first step outside a Trainer. It logs nothing, and its metrics are reset."""
    step_names = [name for name in _STEP_NAMES if is_overridden(name, model)]
    if not step_names:
        raise UserError(f"model: {type(model).__name__} has no {' or '.join(_STEP_NAMES)}.")
    step = getattr(model, step_names[0])

    # A step takes the batch, and may take `batch_idx` and `dataloader_idx`.
    argument_count = len(inspect.signature(step).parameters)
    arguments = (batch, 0, 0)[:argument_count]
    with replaced(model, "log", lambda *args, **kwargs: None), ExitStack() as cleanup:
        for part in model.modules():
            if isinstance(part, Metric):
                cleanup.callback(part.reset)
        step(*arguments)


class _ModuleReached(BaseException):
    """Ends a step once it has shown what it gives a module."""


def _inputs_in_step(model: nn.Module, module_name: str, batch: Any) -> Inputs | None:
    """Run the step up to its first call of a module, and return the inputs; None without one."""
    module = model.get_submodule(module_name)
    captured: list[Inputs] = []

    def capture(*args: Any, **kwargs: Any) -> None:
        captured.append(_as_inputs(module, args, kwargs))
        raise _ModuleReached

    with replaced(module, "forward", capture), torch.no_grad(), suppress(_ModuleReached, Exception):
        _run_step(model, batch)
    if not captured:
        return None
    return captured[0]


@contextmanager
def _recording(model: nn.Module) -> Iterator[list[_Call]]:
    """Yield a list that grows by each call of a submodule."""
    calls: list[_Call] = []
    open_calls: list[_Call] = []
    names = {part: name for name, part in model.named_modules() if name}

    def enter(part: nn.Module, args: Any, kwargs: Any) -> None:
        new_call = _Call(names[part], len(open_calls), _as_inputs(part, args, kwargs))
        calls.append(new_call)
        open_calls.append(new_call)

    def leave(part: nn.Module, args: Any, output: Any) -> None:
        finished_call = open_calls.pop()
        finished_call.output = output

    with ExitStack() as hooks:
        for part in names:
            hooks.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(part.register_forward_hook(leave))
        yield calls


def _record_calls(model: nn.Module, run: Callable[[], object]) -> list[_Call]:
    """List the submodule calls of `run`. This reseeds torch, so that two runs draw the same."""
    seed_torch(0)
    with _recording(model) as calls, torch.no_grad():
        run()
    return calls


def _run_chain(model: nn.Module, chain: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    value = model.get_submodule(chain[0])(*args, **kwargs)
    for name in chain[1:]:
        value = model.get_submodule(name)(value)
    return value


def _last_output_in_step(model: nn.Module, batch: Any) -> Any:
    """Run the whole step, and return the output of the last module with weights that it calls."""
    with _recording(model) as calls:
        _run_step(model, batch)
    outputs = [seen.output for seen in calls if seen.depth == 0 and _has_weights(model, seen.name)]
    return outputs[-1]
