"""Time each unit's layers under each option, on the kernels that would run them."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from runner.compression.attached.weights import compressed_weights
from runner.compression.fitting import calibrate
from runner.compression.lifecycle import attach, finalize
from runner.compression.recipe.config import OptimizationConfig
from runner.compression.recipe.plan import make_plan
from runner.compression.runtime import timing
from runner.compression.runtime.convert import convert, kernel_report
from runner.compression.runtime.kernels import NO_KERNEL_REASONS
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.tensor.calls import Inputs, call, map_tensors, tensors
from runner.console.progress import track
from runner.search.allocation import Option
from runner.search.cache import MeasurementCache
from runner.search.units import Unit

_RACE_SECONDS = 0.02


def add_layer_times(
    model: nn.Module,
    units: Sequence[Unit],
    table: Sequence[Sequence[Option]],
    cache: MeasurementCache,
    *,
    example: Inputs,
    mode: RuntimeMode,
    threads: int,
) -> list[list[Option]]:
    """Return `table` with `layer_ms` filled in. Layers of one kind and shape are timed once."""
    if mode not in (RuntimeMode.CPU, RuntimeMode.GPU):
        mode = RuntimeMode.INFERENCE_AUTO
    calls = _record_calls(model, units, example)
    timed_table = []
    for unit, options in track(zip(units, table, strict=True), "Timing", len(units)):
        totals = [0.0] * len(options)
        modules = dict.fromkeys(model.get_submodule(name) for name in unit.names)
        for module in modules:
            for inputs in calls.get(module, []):
                times = _time_options(module, inputs, options, cache, mode, threads)
                totals = [total + ms for total, ms in zip(totals, times, strict=True)]
        pairs = zip(options, totals, strict=True)
        timed_table.append([attrs.evolve(option, layer_ms=ms) for option, ms in pairs])
    return timed_table


def _time_options(
    module: nn.Module,
    inputs: Inputs,
    options: Sequence[Option],
    cache: MeasurementCache,
    mode: RuntimeMode,
    threads: int,
) -> list[float]:
    """Return the milliseconds of one call of `module` under each option."""
    shapes = [tensor.shape for tensor in (*tensors(inputs), *module.parameters())]
    layer_key = [repr(module), shapes, str(mode), threads]
    measure_float = partial(_float_ms, module, inputs, mode, threads)
    float_ms = cache.get_or_measure(["time", *layer_key], measure_float)
    times = []
    for option in options:
        ratio = 1.0
        if option.rule:
            measure_ratio = partial(_time_ratio, module, option.rule, inputs, mode, threads)
            ratio = cache.get_or_measure([option.rule, *layer_key], measure_ratio)
        times.append(float_ms * ratio)
    return times


def _record_calls(
    model: nn.Module, units: Sequence[Unit], example: Inputs
) -> dict[nn.Module, list[Inputs]]:
    """Run the model on `example`, and return the inputs of each call of the units' modules."""
    calls: dict[nn.Module, list[Inputs]] = {}

    def keep(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.setdefault(module, []).append((*args, *kwargs.values()))

    # Some kinds of layer have no kernels, so their time is the same for all rules.
    sites = [
        site for unit in units for site in unit.sites if site.layer.kind not in NO_KERNEL_REASONS
    ]
    modules = {model.get_submodule(site.module) for site in sites}
    with ExitStack() as undo, torch.no_grad():
        for module in modules:
            undo.enter_context(module.register_forward_pre_hook(keep, with_kwargs=True))
        call(model, example)
    return calls


def _timed_call(module: nn.Module, inputs: Inputs, mode: RuntimeMode) -> Callable[[], None]:
    on_gpu = mode == RuntimeMode.GPU
    if on_gpu:
        module = module.cuda()
        inputs = map_tensors(Tensor.cuda, inputs)

    def run() -> None:
        call(module, inputs)
        if on_gpu:
            torch.cuda.synchronize()

    return run


def _float_ms(module: nn.Module, inputs: Inputs, mode: RuntimeMode, threads: int) -> float:
    run = _timed_call(copy.deepcopy(module), inputs, mode)
    return timing.race({"float": run}, threads, _RACE_SECONDS)["float"].p50


def _time_ratio(
    module: nn.Module, rule: dict[str, Any], inputs: Inputs, mode: RuntimeMode, threads: int
) -> float:
    """Return the time under `rule` over that in float. One race times both, so load cancels."""
    compressed = _compressed_copy(module, rule, inputs)
    changes_input = any(weight.input for weight in compressed_weights(compressed))
    with timing.inference(threads):
        convert(compressed, mode, example=inputs)
    has_kernel = any(choice.kernel for choice in kernel_report(compressed).values())
    if not changes_input and not has_kernel:
        return 1.0
    contenders = {
        "float": _timed_call(copy.deepcopy(module), inputs, mode),
        "compressed": _timed_call(compressed, inputs, mode),
    }
    times = timing.race(contenders, threads, _RACE_SECONDS)
    return times["compressed"].p50 / times["float"].p50


def _compressed_copy(module: nn.Module, rule: dict[str, Any], inputs: Inputs) -> nn.Module:
    """Copy the module and compress its own weights. Its children stay float."""
    copied = copy.deepcopy(module)
    float_children = {name: None for name, _ in copied.named_children()}
    recipe = OptimizationConfig(global_config=rule, module_name_configs=float_children)
    attach(copied, make_plan(copied, recipe, has_calibration=True))
    calibrate(copied, [inputs])
    finalize(copied)
    return copied
