"""The ways to run a model: in torch, on our kernels, and from an exported file."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import attrs
import torch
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
from runner.config.settings import BenchmarkSettings
from runner.exporting.contract import Exporter, ExportReport, Session
from runner.workload.lightning.hooks import replaced
from runner.workload.workload import Workload


class NotScorableError(Exception):
    """The module's steps never called the exported file, so their score is not the file's."""


@attrs.frozen(kw_only=True)
class Backend:
    """One way to run one model.

    Attributes:
        run: answers the benchmark's input once.
        as_module: gives, for the length of a block, a module that computes on this backend.
        kernels, reasons: what serves each compressed module, or why nothing does.
        notes: what the exporter has to tell the user.
    """

    name: str
    run: Callable[[], object]
    as_module: Callable[[], AbstractContextManager[nn.Module]]
    on_gpu: bool = False
    kernels: dict[str, str] = attrs.field(factory=dict)
    reasons: dict[str, str] = attrs.field(factory=dict)
    notes: list[str] = attrs.field(factory=list)


@attrs.frozen
class Backends:
    """Makes backends that all answer the same input. `mode` is the configured runtime mode."""

    workload: Workload
    benchmark: BenchmarkSettings
    mode: RuntimeMode

    def example(self) -> Inputs:
        """Return the input that is timed."""
        return self.workload.samples.example(self.benchmark.batch_size)

    def input_shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in tensors(self.example())]

    def in_torch(self, model: nn.Module, mode: RuntimeMode) -> Backend:
        """Convert `model` to `mode`, in place, and run it there."""
        on_gpu = mode == RuntimeMode.GPU
        example = self.example()
        if on_gpu:
            model.cuda()
            example = map_tensors(Tensor.cuda, example)
        with timing.inference(self.benchmark.threads):
            convert(model.eval(), mode, example=example)
        choices = kernel_report(model)
        kernels = {name: choice.kernel for name, choice in choices.items() if choice.kernel}
        reasons = {name: str(choices[name].reason) for name in choices if name not in kernels}

        def run() -> None:
            call(model, example)
            if on_gpu:
                torch.cuda.synchronize()

        name = "torch"
        if on_gpu:
            name = "torch+cuda"
        elif kernels:
            name = "torch+kernels"
        return Backend(
            name=name,
            run=run,
            as_module=lambda: nullcontext(model),
            on_gpu=on_gpu,
            kernels=kernels,
            reasons=reasons,
        )

    def write_file(self, model: nn.Module, exporter: Exporter, path: Path) -> ExportReport:
        """Export `model`, which is left as it is."""
        self.workload.layout.require_forward("an export")
        samples = self.workload.samples
        return exporter.export(model, samples.example(2), samples.calibration() or (), path)

    def in_file(self, model: nn.Module, exporter: Exporter, path: Path) -> Backend:
        """Export `model` to `path`, and run it from there."""
        report = self.write_file(model, exporter, path)
        session = exporter.open(path, self.benchmark.threads)
        example = self.example()
        session(example)
        return Backend(
            name=exporter.backend,
            run=partial(session, example),
            as_module=partial(self._served_by, session, model),
            kernels=report.kernels,
            reasons=report.unfused,
            notes=report.notes,
        )

    @contextmanager
    def _served_by(self, session: Session, model: nn.Module) -> Iterator[nn.Module]:
        """Put the session in place of the network's forward, so that it is scored as any model."""
        example = self.example()
        with torch.no_grad():
            outputs = call(model.eval(), example)
        # A LightningModule's step may call a child, such as `self.net`, that is the whole network.
        entry_modules = [model]
        if self.workload.layout.route is not None:
            entry_modules += [c for c in model.children() if _answers_alike(c, example, outputs)]
        steps_called = False

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal steps_called
            steps_called = steps_called or self.workload.layout.route is None or _in_step(model)
            return replace_tensors(outputs, session(_shaped_like(example, args, kwargs)))

        with ExitStack() as stack:
            for module in entry_modules:
                stack.enter_context(replaced(module, "forward", forward))
            yield model
        if not steps_called:
            raise NotScorableError


def _in_step(module: Any) -> bool:
    """Whether a Trainer is running one of the LightningModule's evaluation steps."""
    return module._trainer is not None and bool(module._trainer.evaluating)


def _shaped_like(example: Inputs, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
    """Give a call's arguments the form that the example has, which the file was made from."""
    if isinstance(example, Tensor):
        return tensors((args, kwargs))[0]
    if isinstance(example, dict):
        return {**dict(zip(example, args, strict=False)), **kwargs}
    return args


def _answers_alike(network: nn.Module, example: Inputs, outputs: Any) -> bool:
    try:
        with torch.no_grad():
            return torch.equal(main_output(call(network, example)), main_output(outputs))
    except Exception:
        return False
