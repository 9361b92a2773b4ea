"""The ways to run a model: in torch, on our kernels, and from an exported file."""

import textwrap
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
    OpenDecoder,
    call,
    describe_shapes,
    main_output,
    map_tensors,
    replace_tensors,
    tensors,
)
from runner.compression.tensor.on_demand import spool_of
from runner.config.settings import BenchmarkSettings, ExportSettings
from runner.exporting.artifact import Artifact, write_artifact
from runner.exporting.check import checked_rows
from runner.exporting.contract import Exporter, Session, Signature
from runner.exporting.free_axes import add_free_axes
from runner.exporting.source_lines import forward_line
from runner.workload.generation import Generation, decoding_with
from runner.workload.lightning.hooks import replaced
from runner.workload.workload import Workload


class NotScorableError(Exception):
    """An exported file can't get a score of its own. The message says why."""


@attrs.frozen(kw_only=True)
class Backend:
    """One way to run one model.

    Attributes:
        run: answers the benchmark's input once.
        as_module: gives, for the length of a block, a module that computes on this backend.
        open_decoder: generates on this backend, for a model that writes text.
        kernels, reasons: what serves each compressed module, or why nothing does.
    """

    name: str
    run: Callable[[], object]
    as_module: Callable[[], AbstractContextManager[nn.Module]]
    on_gpu: bool = False
    open_decoder: OpenDecoder | None = None
    kernels: dict[str, str] = attrs.field(factory=dict)
    reasons: dict[str, str] = attrs.field(factory=dict)


@attrs.frozen
class Backends:
    """Makes backends that all answer the same input. `mode` is the configured runtime mode."""

    workload: Workload
    benchmark: BenchmarkSettings
    mode: RuntimeMode
    export: ExportSettings

    def example(self) -> Inputs:
        """Return the input that is timed."""
        return self.workload.samples.timed_example(self.benchmark.batch_size)

    def input_shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in tensors(self.example())]

    def in_torch(self, model: nn.Module, mode: RuntimeMode) -> Backend:
        """Convert `model` to `mode`, in place, and run it there. Weights on disk get no kernels."""
        if spool_of(model):
            mode = RuntimeMode.DEFAULT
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
        generation = self.workload.layout.generation
        return Backend(
            name=name,
            open_decoder=partial(generation.in_torch, model) if generation else None,
            run=run,
            as_module=lambda: nullcontext(model),
            on_gpu=on_gpu,
            kernels=kernels,
            reasons=reasons,
        )

    def signature(self, model: nn.Module) -> Signature:
        """Find the axes that a file must leave free, and batches to check it on."""
        samples = self.workload.samples
        example = samples.example(2)
        checks = list(samples.sizes.other_sizes)
        if samples.batch_axes.exist:
            most = checked_rows(example, samples.try_model(model))
            real = samples.batch_axes.count(samples.first())
            # At least three, which is a second size of the batch axis.
            checks.append(samples.example(max(min(most, real), 3)))
        of_data = Signature(
            batch=samples.batch_axes.axes,
            required=frozenset(samples.sizes.varying),
            checks=tuple(checks),
        )
        return add_free_axes(of_data, self.export.free_axes, model.eval(), example)

    def write(self, model: nn.Module, exporter: Exporter, folder: Path, file: str) -> Artifact:
        """Export `model`, which is put in eval mode and otherwise left as it is."""
        self.workload.layout.require_forward("an export")
        samples = self.workload.samples
        calibration = samples.calibration() or ()
        example = samples.example(2)
        signature = self.signature(model) if exporter.traces else None
        return write_artifact(
            exporter, model, example, calibration, signature, folder=folder, file=file
        )

    def open(self, model: nn.Module, exporter: Exporter, artifact: Artifact) -> Backend:
        """Load what was exported from `model` into the exporter's runtime."""
        assert exporter.backend is not None
        session = exporter.open(artifact.path, self.benchmark.threads)
        example = self.example()
        session(example)
        open_decoder = None
        generation = self.workload.layout.generation
        if generation is not None:
            takes_mask = len(tensors(example)) > 1
            open_decoder = file_decoder(exporter, session, generation, takes_mask)
        return Backend(
            name=exporter.backend,
            run=exporter.bind(session, example),
            open_decoder=open_decoder,
            as_module=partial(self._served_by, session, open_decoder, model),
            kernels=artifact.report.kernels,
            reasons=artifact.report.unfused,
        )

    @contextmanager
    def _served_by(
        self, session: Session, open_decoder: OpenDecoder | None, model: nn.Module
    ) -> Iterator[nn.Module]:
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
            try:
                return replace_tensors(outputs, session(_shaped_like(example, args, kwargs)))
            except Exception as error:
                raise NotScorableError(_failed_on_batch(model, (args, kwargs), error)) from error

        with ExitStack() as stack:
            stack.enter_context(decoding_with(model, open_decoder))
            for module in entry_modules:
                stack.enter_context(replaced(module, "forward", forward))
                # The file holds what the module's own hooks do, so they must not do it again.
                for hooks in ("_forward_pre_hooks", "_forward_hooks"):
                    stack.enter_context(replaced(module, hooks, {}))
            yield model
        if not steps_called:
            raise NotScorableError(
                "the module's steps do not go through its forward, so it can't be scored"
            )


def file_decoder(
    exporter: Exporter, session: Session, generation: Generation, takes_mask: bool
) -> OpenDecoder:
    """Generate from the file's cache or, if it has none, by running it on all tokens each time."""
    return exporter.decoder(session) or partial(generation.without_cache, session, takes_mask)


def _failed_on_batch(model: nn.Module, inputs: Any, error: Exception) -> str:
    shapes = describe_shapes(inputs)
    cause = textwrap.shorten(str(error), 240).rstrip(".")
    return (
        f"it fails on a test batch ({shapes}) that {forward_line(model)} takes: {cause}. Set "
        "export.free_axes=all if a size differs, or give each batch the same tensors"
    )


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
