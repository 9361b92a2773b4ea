"""Gather what the README of a run says, and write it."""

import logging
from collections.abc import Mapping

import torch
from torch import nn

from runner.compression.tensor.calls import call, tensors
from runner.config.settings import Settings
from runner.data.source import GuideRequest
from runner.exporting.contract import Exporter
from runner.exporting.names import input_names, output_names
from runner.pipeline.built_in import is_built_in_data, is_built_in_model
from runner.pipeline.kept_files import data_folder
from runner.report.readme import readme
from runner.report.snippet import FileCall, ModelInterface
from runner.runs.directory import RunDirectory
from runner.runs.result import FailedExport, FileFigures, Result
from runner.system.atomic import write_text
from runner.workload.workload import Workload

log = logging.getLogger(__name__)


def write_readme(
    run: RunDirectory,
    model: nn.Module,
    result: Result,
    exporters: Mapping[str, Exporter],
    settings: Settings,
    workload: Workload,
) -> None:
    """Write README.md, unless the folder has one that no run wrote."""
    if run.readme.exists() and not run.has_own_readme():
        log.info("%s is yours, so the run writes none.", run.readme)
        return
    is_ours = is_built_in_model(settings.model)
    title = type(model).__name__
    if is_ours and settings.model.get("name"):
        title = settings.model["name"]
    interface = _interface(run, model, settings, workload)
    text = readme(title, result, interface, _file_call(result, exporters), is_ours=is_ours)
    write_text(run.readme, text)


def _interface(
    run: RunDirectory, model: nn.Module, settings: Settings, workload: Workload
) -> ModelInterface:
    example = workload.samples.timed_example(settings.benchmark.batch_size)
    inputs = dict(zip(input_names(model, example), tensors(example), strict=False))
    with torch.no_grad():
        returned = call(model, example)
    outputs = dict(zip(output_names(returned), tensors(returned), strict=False))
    one_sample = dict(zip(inputs, tensors(workload.samples.timed_example(1)), strict=False))

    guide = None
    source = workload.data.source
    # A user's subclass may prepare its data otherwise than the guide that it inherits says.
    has_guide = is_built_in_data(settings.data) or "input_guide" in vars(type(source))
    if source is not None and has_guide:
        files = data_folder(run, settings.data)
        request = GuideRequest(info=workload.data.info, example=inputs, files=files)
        guide = source.input_guide(request)
    return ModelInterface(
        inputs=inputs,
        outputs=outputs,
        one_sample=one_sample,
        guide=guide,
        reads_new_inputs=is_built_in_data(settings.data),
        objective=workload.task.objective,
    )


def _file_call(result: Result, exporters: Mapping[str, Exporter]) -> FileCall | None:
    """Choose the file to ship if an exporter can run it, and else the first usable export."""
    calls = []
    for name, entry in result.exports.items():
        if isinstance(entry, FailedExport) or (isinstance(entry, FileFigures) and entry.rejected):
            continue
        code = exporters[name].snippet(entry.file)
        if code is not None:
            calls.append(FileCall(file=entry.file, code=code, packages=exporters[name].packages))
    return min(calls, key=lambda found: found.file != result.ship, default=None)
