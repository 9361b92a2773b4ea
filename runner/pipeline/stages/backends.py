"""The ways to run a model: torch, our kernels, and an exported file."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import attrs
import torch
from rich import filesize
from torch import Tensor, nn

from runner.compression.runtime import timing
from runner.compression.runtime.convert import convert, kernel_report
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.tensor.calls import (
    Inputs,
    call,
    main_output,
    map_tensors,
    replace_tensors,
    tensors,
)
from runner.errors import UserError
from runner.exporting.contract import ExportReport, Session
from runner.pipeline.context import Context
from runner.workload.lightning.hooks import replaced

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class Backend:
    """`run` answers the benchmark's input; `score` is on the test split, None if it can't be had.

    `kernels` names what serves each compressed module, and `reasons` why nothing does.
    """

    name: str
    run: Callable[[], object]
    score: Callable[[], float | None]
    kernels: dict[str, str] = attrs.field(factory=dict)
    reasons: dict[str, str] = attrs.field(factory=dict)


def in_torch(context: Context, model: nn.Module, mode: RuntimeMode) -> Backend:
    """Converts `model` to `mode`, in place."""
    on_gpu = mode == RuntimeMode.GPU
    example = context.workload.example(context.settings.benchmark.batch_size)
    if on_gpu:
        model, example = model.cuda(), map_tensors(Tensor.cuda, example)
    with timing.inference(context.settings.benchmark.threads):
        convert(model.eval(), mode, example=example)
    choices = kernel_report(model)

    def run() -> None:
        call(model, example)
        if on_gpu:
            torch.cuda.synchronize()

    kernels = {name: choice.kernel for name, choice in choices.items() if choice.kernel}
    return Backend(
        name="torch+cuda" if on_gpu else "torch+kernels" if kernels else "torch",
        run=run,
        score=lambda: context.evaluate(model, "test", on_cpu=not on_gpu).get("score"),
        kernels=kernels,
        reasons={name: str(c.reason) for name, c in choices.items() if not c.kernel},
    )


def export_in_use(context: Context) -> Path:
    """`task=export`. A checkpoint's file gets its own name, beside a packed model's."""
    if context.exporter is None:
        raise UserError("exporter: none is set. Choose exporter=onnx.")
    (model, origin), run = context.model_in_use(), context.run
    path = run.packed.with_suffix(context.exporter.suffix)
    if origin != run.packed and run.packed.exists():
        path = path.with_stem(
            f"model.{origin.stem.removeprefix('model.') if origin else 'weights'}"
        )
    report = _export(context, model, path)
    for line in (
        *report.notes,
        *(f"{name} is not fused: {why}" for name, why in report.unfused.items()),
    ):
        log.info(line)
    log.info("Wrote %s (%s)", path, filesize.decimal(path.stat().st_size))
    return path


def _export(context: Context, model: nn.Module, path: Path) -> ExportReport:
    assert context.exporter is not None
    workload = context.workload
    workload.require_forward("an export")
    return context.exporter.export(model, workload.example(2), workload.calibration() or (), path)


def in_file(context: Context, model: nn.Module, path: Path) -> tuple[Backend, ExportReport]:
    """Export `model` to `path`, and run it from there."""
    assert context.exporter is not None
    report = _export(context, model, path)
    benchmark = context.settings.benchmark
    session = context.exporter.open(path, benchmark.threads)
    example = context.workload.example(benchmark.batch_size)
    with torch.no_grad():
        outputs = call(model, example)
    session(example)
    backend = Backend(
        name=context.exporter.backend,
        run=lambda: session(example),
        score=lambda: _score_session(context, session, example, outputs),
        kernels=report.kernels,
        reasons=report.unfused,
    )
    return backend, report


def _score_session(
    context: Context, session: Session, example: Inputs, outputs: Any
) -> float | None:
    """Score the usual way, with the session in place of the network's forward."""
    model, calls = context.reloaded(), []

    def forward(*args: Any, **kwargs: Any) -> Any:
        calls.append(1)
        single = isinstance(example, Tensor)
        answers = iter(
            session(tensors((args, kwargs))[0] if single else _like(example, args, kwargs))
        )
        return replace_tensors(outputs, answers)

    # A step may call a child, such as `self.net`, that is the whole network.
    children = model.children() if context.workload.feed else ()
    doors = [model, *(child for child in children if _answers_alike(child, example, outputs))]
    with ExitStack() as stack:
        for door in doors:
            stack.enter_context(replaced(door, "forward", forward))
        score = context.evaluate(model, "test", on_cpu=True).get("score")
    return score if calls else None


def _like(example: Inputs, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    if not isinstance(example, dict):
        return args
    return {**dict(zip(example, args, strict=False)), **kwargs}


def _answers_alike(network: nn.Module, example: Inputs, outputs: Any) -> bool:
    try:
        with torch.no_grad():
            return torch.equal(main_output(call(network, example)), main_output(outputs))
    except Exception:
        return False
