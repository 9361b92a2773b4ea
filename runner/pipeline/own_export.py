"""Export a model that the user holds in Python, with no run around it."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path

import attrs
from torch import nn

from runner import registry
from runner.compression.attached.shadow import uncompiled
from runner.compression.tensor.batches import first_batch, refuse_single_batch
from runner.compression.tensor.calls import Inputs, tensors
from runner.errors import UserError, suggest
from runner.exporting.artifact import write_artifact
from runner.exporting.check import checked_rows
from runner.exporting.contract import Exporter, Signature
from runner.exporting.free_axes import add_free_axes
from runner.exporting.prepared import PreparedModel, prepare_export, run_model
from runner.exporting.released import as_exporter
from runner.workload.batch_axes import BatchAxes, find_batch_axes

log = logging.getLogger(__name__)
# The ranges of fewer samples than this are likely to clip other inputs.
_ENOUGH_SAMPLES = 32


def export(
    model: nn.Module,
    example: Inputs,
    path: str | PathLike[str],
    *,
    exporter: str | Exporter | None = None,
    calibration: Iterable[Inputs] | None = None,
) -> Path:
    """Write a float or compressed model for another runtime, and return the file's path.

    The file takes its name only if its runtime gives the model's outputs. `model` is not changed.

    Args:
        example: a batch of inputs, without labels.
        exporter: a name such as "onnx", or an `Exporter`. By default the suffix of `path` decides.
        calibration: batches as for `compress`, for the ranges of values that stay 8-bit between
            integer convolutions. By default `example` is the only batch.
    """
    model = uncompiled(model)
    path = Path(path).expanduser()
    chosen = _choose(exporter, path)
    if path.is_dir() and any(path.iterdir()):
        raise UserError(f'path: "{path}" is a folder with files in it. Name a new file or folder.')

    if not chosen.traces:
        return _write(chosen, model, example, (), None, path)

    prepared = _prepare(model, example)
    batch_axes = find_batch_axes(prepared.model, prepared.example)
    if calibration is None:
        _warn_of_few_samples(prepared, batch_axes)
        calibration = [prepared.example]
    calibration = _checked_calibration(calibration, prepared.example)
    pair = batch_axes.take(prepared.example, range(2))
    signature = _signature(prepared, pair, batch_axes)
    del prepared

    return _write(chosen, model, pair, calibration, signature, path)


def _write(
    exporter: Exporter,
    model: nn.Module,
    example: Inputs,
    calibration: Iterable[Inputs],
    signature: Signature | None,
    path: Path,
) -> Path:
    artifact = write_artifact(
        exporter, model, example, calibration, signature, folder=path.parent, file=path.name
    )
    for note in artifact.report.notes:
        log.info("%s: %s", path.name, note)
    for name, reason in artifact.report.unfused.items():
        log.info("%s: %s is not fused: %s", path.name, name, reason)
    return artifact.path


def _choose(exporter: str | Exporter | None, path: Path) -> Exporter:
    if isinstance(exporter, str):
        return as_exporter(registry.exporters.get(exporter)())
    if exporter is not None:
        return as_exporter(exporter)
    classes = [registry.exporters.get(name) for name in registry.exporters.names()]
    by_suffix = {cls.suffix: cls for cls in classes}
    suffix = path.suffix.lower()
    if suffix not in by_suffix:
        raise UserError(
            f'path: no exporter writes a file such as "{path.name}".{suggest(suffix, by_suffix)} '
            "Or name one with exporter=."
        )
    return as_exporter(by_suffix[suffix]())


def _prepare(model: nn.Module, example: Inputs) -> PreparedModel:
    try:
        return prepare_export(model, example)
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raise UserError(
            f"example: a copy of {type(model).__name__} can't run on it: {type(error).__name__}: "
            f"{error}. Give a tensor, a tuple of arguments or a dict of keyword arguments."
        ) from error


@attrs.frozen
class _WithoutLabels:
    """The inputs of each batch. As for `compress`, a pair may be (inputs, labels)."""

    batches: Iterable[Inputs]
    input_count: int

    def __iter__(self) -> Iterator[Inputs]:
        for batch in self.batches:
            inputs = batch
            has_more = len(tensors(batch)) > self.input_count
            if has_more and isinstance(batch, tuple | list) and len(batch) == 2:
                inputs = batch[0]
            # A mapping is matched by name, and may hold more.
            count = len(tensors(inputs))
            if count != self.input_count and not isinstance(inputs, Mapping):
                raise UserError(
                    f"calibration: a batch has {count} tensor(s), and the example has "
                    f"{self.input_count}. Give batches of the example's form."
                )
            yield inputs


def _checked_calibration(batches: Iterable[Inputs], example: Inputs) -> Iterable[Inputs]:
    """Refuse batches that can't serve. An exporter may read those returned more than once."""
    if isinstance(batches, Iterator):
        batches = list(batches)
    refuse_single_batch(batches)
    inputs = _WithoutLabels(batches, len(tensors(example)))
    if first_batch(inputs) is None:
        raise UserError(
            "calibration: there are no batches in it. Pass at least one. If compress has used up "
            "an iterator, give both a list."
        )
    return inputs


def _signature(prepared: PreparedModel, pair: Inputs, batch_axes: BatchAxes) -> Signature:
    """Free the axes that a run does by default, and check on more of the example's samples."""
    checks = []
    if batch_axes.exist:
        most = checked_rows(pair, run_model(prepared.model, pair))
        rows = max(min(most, batch_axes.count(prepared.example)), 3)
        checks.append(batch_axes.take(prepared.example, range(rows)))
    of_example = Signature(batch=batch_axes.axes, checks=tuple(checks))
    return add_free_axes(of_example, "auto", prepared.model, pair)


def _warn_of_few_samples(prepared: PreparedModel, batch_axes: BatchAxes) -> None:
    samples = batch_axes.count(prepared.example)
    has_static_convolution = any(
        weight.input is not None and weight.input.kind == "static" and len(weight.packed.shape) > 2
        for weight in prepared.weights
    )
    if has_static_convolution and samples < _ENOUGH_SAMPLES:
        log.warning(
            "The ranges between integer convolutions come from an example of only %d, and may "
            "clip other inputs. Pass calibration=, with the batches that compress got.",
            samples,
        )
