"""Make the result: scores from the reloaded files, sizes from disk, and speed from a race."""

import copy
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import attrs
from torch import nn

from runner.compression.attached.report import ModuleReport
from runner.compression.format.file import describe
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.runtime.speedup import Speed
from runner.compression.tensor.on_demand import spool_of
from runner.config.settings import Settings
from runner.exporting.contract import Exporter
from runner.pipeline import notes
from runner.pipeline.saved_models import SavedModels
from runner.pipeline.stages.backends import Backend, Backends
from runner.pipeline.stages.export import ExportedFile, Exports, backends_of
from runner.pipeline.stages.race import RaceResult, race
from runner.pipeline.stages.scores import Quality, Scores
from runner.runs import artifacts
from runner.runs.checkpoints.decision import CheckpointInfo
from runner.runs.directory import RunDirectory
from runner.runs.result import (
    ExportEntry,
    FailedExport,
    FileFigures,
    KernelChoices,
    ModelFigures,
    ModuleFigures,
    Note,
    Result,
    Timing,
    UnmeasuredFile,
    file_to_ship,
)
from runner.training.scorer import Scorer
from runner.workload.origin import original_bytes
from runner.workload.workload import Workload

log = logging.getLogger(__name__)


def measure(
    run: RunDirectory,
    checkpoint: CheckpointInfo | None,
    packed_model: nn.Module,
    exports: Exports,
    *,
    exporters: Mapping[str, Exporter],
    backends: Backends,
    scorer: Scorer,
    settings: Settings,
) -> Result:
    """Hold the packed file and each exported file against the float model of `checkpoint`."""
    workload = backends.workload
    output_root = Path(settings.output_root)
    tolerance = settings.benchmark.tolerance
    float_model = workload.models.load(checkpoint).eval()
    float_size = original_bytes(float_model)
    run_notes = notes.about_the_setup(workload, float_model, checkpoint)
    run_notes += notes.about_the_packed_file(run, float_model, packed_model)

    # 1. Score the float model and the packed file.
    log.info("Scoring the float model and the packed file")
    scorer.compare_with(lambda: float_model)
    scores = Scores.take(run, output_root, checkpoint, (float_model, packed_model), scorer)
    run_notes += notes.about_the_test_split(workload, scores.float_test.answers.samples)

    # 2. Time every way to run the compressed model.
    log.info("Timing each file against the float model")
    reference, converted = _torch_backends(run, packed_model, backends)
    exported = backends_of(exports)
    contestants = {backend.name: backend for backend in (reference, converted, *exported)}
    raced = race(float_model, list(contestants.values()), exporters, backends, output_root)
    run_notes += raced.notes

    # 3. Give each file its own figures.
    backend, kernel_notes = _packed_backend(reference, converted, scores, raced, tolerance)
    on_disk = _on_disk(run.path, run.packed.name, [])
    packed = _file_figures(on_disk, backend.name, scores.of_packed(), raced)
    entries = {
        name: _export_entry(file, scores, raced, tolerance) for name, file in exports.items()
    }
    files = [packed, *(entry for entry in entries.values() if isinstance(entry, FileFigures))]
    fastest = min((file for file in files if not file.rejected), key=lambda f: f.latency_ms)

    result = Result(
        metric=scorer.score.name,
        mode=scorer.score.mode,
        objective=workload.task.kind,
        test_samples=scores.float_test.answers.samples,
        baseline=_baseline(scores, raced, float_size),
        optimized=_optimized(scores, packed, fastest),
        packed=packed,
        exports=entries,
        ship=file_to_ship(files, float_size),
        modules=[_module(row, contestants[fastest.backend]) for row in describe(run.packed)],
        runtime=KernelChoices(
            mode=str(backends.mode), kernels=converted.kernels, reasons=converted.reasons
        ),
        benchmark=_timing(backends, raced),
    )
    all_notes = [*notes.about_the_figures(result, exporters), *kernel_notes, *run_notes]
    return attrs.evolve(result, notes=all_notes)


def _torch_backends(
    run: RunDirectory, packed_model: nn.Module, backends: Backends
) -> tuple[Backend, Backend]:
    """Return the packed model without kernels, and in the run's runtime mode."""
    reference = backends.in_torch(packed_model, RuntimeMode.DEFAULT)
    if backends.mode in (RuntimeMode.RAW, RuntimeMode.DEFAULT) or spool_of(packed_model):
        return reference, reference
    second = _second_packed(run, packed_model, backends.workload)
    return reference, backends.in_torch(second, backends.mode)


def _packed_backend(
    reference: Backend, converted: Backend, scores: Scores, raced: RaceResult, tolerance: float
) -> tuple[Backend, list[Note]]:
    """Let the packed file run on kernels if they are faster, and give its answers."""
    pair = (reference.name, converted.name)
    without, with_kernels = (raced.speeds[name].speedup for name in pair)
    if all(name in raced.tokens.speeds for name in pair):
        without, with_kernels = (raced.tokens.speeds[name].generating.speedup for name in pair)
    if with_kernels <= without:
        return reference, []
    rejected = scores.of_backend(converted, tolerance).rejected
    if rejected is None:
        return converted, []
    return reference, [Note(f"{converted.name} is faster but does not count: {rejected}.")]


def _export_entry(
    file: ExportedFile | FailedExport, scores: Scores, raced: RaceResult, tolerance: float
) -> ExportEntry:
    """Score an exported file in its own runtime."""
    if isinstance(file, FailedExport):
        return file
    artifact = file.artifact
    on_disk = _on_disk(artifact.folder, artifact.file, artifact.parts)
    on_disk = attrs.evolve(on_disk, details=artifact.report.notes)
    if file.backend is None:
        return on_disk
    quality = scores.of_backend(file.backend, tolerance)
    figures = _file_figures(on_disk, file.backend.name, quality, raced)
    return attrs.evolve(figures, unfused=artifact.report.unfused)


def _baseline(scores: Scores, raced: RaceResult, size: int) -> ModelFigures:
    return ModelFigures(
        score=scores.float_test.score,
        val_score=scores.float_val,
        bytes=size,
        latency_ms=raced.floats[raced.fastest_float].latency.p50,
        backend=raced.fastest_float,
        agreement=1.0,
        tokens=raced.tokens.of_float,
    )


def _optimized(scores: Scores, packed: FileFigures, fastest: FileFigures) -> ModelFigures:
    return ModelFigures(
        score=packed.score,
        val_score=scores.packed_val,
        bytes=packed.bytes,
        latency_ms=fastest.latency_ms,
        backend=fastest.backend,
        agreement=packed.agreement,
        tokens=fastest.tokens,
    )


def _second_packed(run: RunDirectory, packed_model: nn.Module, workload: Workload) -> nn.Module:
    """Copy the packed model. A LightningModule may hold what can't be copied, so load that anew."""
    if workload.layout.route is None:
        with suppress(Exception):
            return copy.deepcopy(packed_model)
    return SavedModels(run, workload).packed()


def _on_disk(folder: Path, file: str, parts: list[str]) -> UnmeasuredFile:
    return UnmeasuredFile(
        file=file,
        parts=parts,
        bytes=artifacts.size(folder, file, parts),
        sha256=artifacts.digest(folder, file, parts),
    )


def _file_figures(
    on_disk: UnmeasuredFile, backend: str, quality: Quality, raced: RaceResult
) -> FileFigures:
    speed = raced.speeds[backend]
    return FileFigures(
        **attrs.asdict(on_disk),
        backend=backend,
        latency_ms=speed.latency.p50,
        speedup=speed.speedup,
        speedup_interval=speed.interval,
        unsteady=speed.unsteady,
        tokens=raced.tokens.speeds.get(backend),
        **attrs.asdict(quality),
    )


def _timing(backends: Backends, raced: RaceResult) -> Timing:
    speeds: dict[str, Speed] = {f"float {name}": speed for name, speed in raced.floats.items()}
    speeds |= raced.speeds
    return Timing(
        **attrs.asdict(backends.benchmark),
        input_shapes=backends.input_shapes(),
        contended=raced.contended,
        latency_ms={name: speed.latency.p50 for name, speed in speeds.items()},
    )


def _module(row: ModuleReport, backend: Backend) -> ModuleFigures:
    """Add to a module's row what runs it on `backend`."""
    figures = ModuleFigures(**attrs.asdict(row))
    if row.name in backend.kernels and row.name not in backend.reasons:
        return attrs.evolve(figures, kernel=backend.kernels[row.name])
    is_plain_float = row.bits >= 16 and not row.sparsity and row.name not in backend.reasons
    if not row.methods or is_plain_float:
        return figures
    reason = backend.reasons.get(row.name, "torch computes with the dequantized weight")
    return attrs.evolve(figures, no_kernel=reason)
