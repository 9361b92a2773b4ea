"""The time of each unit's layers under each option, on the kernels that would run them."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.weights import compressed_weights
from runner.compression.lifecycle import attach, calibrate, finalize
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.plan import make_plan
from runner.compression.runtime import timing
from runner.compression.runtime.convert import convert, kernel_report
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.tensor.calls import Inputs, call, map_tensors, tensors
from runner.console.progress import track
from runner.search.allocation import Option
from runner.search.cache import MeasurementCache
from runner.search.units import Unit

_SECONDS = 0.02


def timed(
    model: nn.Module,
    units: Sequence[Unit],
    table: Sequence[Sequence[Option]],
    store: MeasurementCache,
    *,
    example: Inputs,
    mode: RuntimeMode,
    threads: int,
) -> list[list[Option]]:
    """`table` with `layer_ms`. Layers of one kind and shape are timed once."""
    if mode not in (RuntimeMode.CPU, RuntimeMode.GPU):
        mode = RuntimeMode.INFERENCE_AUTO
    calls = _calls(model, units, example)
    result = []
    for unit, options in track(zip(units, table, strict=True), "Timing", len(units)):
        rules, totals = [option.rule for option in options], [0.0] * len(options)
        for module in dict.fromkeys(map(model.get_submodule, unit.names)):
            for inputs in calls.get(module, []):
                shapes = [tensor.shape for tensor in (*tensors(inputs), *module.parameters())]
                where = [repr(module), shapes, str(mode), threads]
                plain = store.once(["time", *where], partial(_time, module, inputs, mode, threads))
                for index, rule in enumerate(rules):
                    if not rule:
                        totals[index] += plain
                        continue
                    ratio = partial(_ratio, module, rule, inputs, mode, threads)
                    totals[index] += plain * store.once([rule, *where], ratio)
        result.append([attrs.evolve(o, layer_ms=ms) for o, ms in zip(options, totals, strict=True)])
    return result


def _calls(
    model: nn.Module, units: Sequence[Unit], example: Inputs
) -> dict[nn.Module, list[Inputs]]:
    """The inputs of each call. Attention has no kernels, so its time is the same for all rules."""
    calls: dict[nn.Module, list[Inputs]] = {}

    def keep(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(module, []).append((*args, *kwargs.values()))

    sites = [site for unit in units for sites in unit.weights for site in sites]
    modules = {model.get_submodule(s.module) for s in sites if s.layer.kind != "attention"}
    with ExitStack() as undo, torch.no_grad():
        for module in modules:
            undo.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
        call(model, example)
    return calls


def _runner(module: nn.Module, inputs: Inputs, mode: RuntimeMode) -> Callable[[], None]:
    on_gpu = mode == RuntimeMode.GPU
    if on_gpu:
        module, inputs = module.cuda(), map_tensors(Tensor.cuda, inputs)

    def run() -> None:
        call(module, inputs)
        if on_gpu:
            torch.cuda.synchronize()

    return run


def _time(module: nn.Module, inputs: Inputs, mode: RuntimeMode, threads: int) -> float:
    runner = _runner(copy.deepcopy(module), inputs, mode)
    return timing.race({"float": runner}, threads, _SECONDS)["float"].p50


def _ratio(
    module: nn.Module, rule: dict[str, Any], inputs: Inputs, mode: RuntimeMode, threads: int
) -> float:
    """The time under `rule` over that in float, from one race, so that other load cancels."""
    ours = copy.deepcopy(module)
    recipe = OptimizationConfig(
        module_name_configs={name: None for name, _ in ours.named_children()}
    )
    attach(ours, make_plan(ours, recipe.set_global(rule), has_calibration=True))
    calibrate(ours, [inputs])
    finalize(ours)
    changes_input = any(weight.input for weight in compressed_weights(ours))
    with timing.inference(threads):
        convert(ours, mode, example=inputs)
    if not changes_input and not any(choice.kernel for choice in kernel_report(ours).values()):
        return 1.0
    contenders = {"float": copy.deepcopy(module), "ours": ours}
    times = timing.race(
        {name: _runner(layer, inputs, mode) for name, layer in contenders.items()},
        threads,
        _SECONDS,
    )
    return times["ours"].p50 / times["float"].p50
