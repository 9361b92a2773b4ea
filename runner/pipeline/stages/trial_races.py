"""Race the models that a search tries against the float model, as the file that is shipped."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import attrs
from torch import nn

from runner.compression.runtime import speedup
from runner.compression.runtime.modes import RuntimeMode
from runner.config.settings import Settings
from runner.exporting.contract import Exporter
from runner.pipeline.stages.backends import Backend, Backends, NotScorableError
from runner.pipeline.stages.export import export, with_runtime
from runner.runs.result import FailedExport
from runner.search.cache import MeasurementCache
from runner.search.units import Unit
from runner.training.scorer import Scorer

# For each contestant. A search acts on differences of a few percent.
_RACE_SECONDS = 0.4


@attrs.frozen(kw_only=True)
class FloatTime:
    """The float model on its fastest `backend`.

    Attributes:
        file: the name of the file whose speed counts; None for the packed file, run by torch.
        failure: why that is not the exporter's file.
    """

    backend: str
    ms: float
    file: str | None = None
    failure: str | None = None


@attrs.frozen(kw_only=True)
class Raced:
    """One model in the shipped form; only `failure` is set if it could not be exported.

    Attributes:
        error: the standard error of `speedup`, as a share of it.
        unfused: the compressed modules that no kernel serves.
        val_score: of an exported file in its own runtime, if that was asked for and possible.
    """

    speedup: float | None = None
    error: float = 0.0
    unfused: list[str] = attrs.field(factory=list)
    val_score: float | None = None
    failure: str | None = None

    def serves(self, unit: Unit) -> bool:
        """Tell whether the unit is float, or a kernel serves one of its modules."""
        return not set(self.unfused).issuperset(unit.names)


@attrs.define(kw_only=True, slots=False)
class TrialRaces:
    """Every result is stored, so a search that is run again repeats its decisions.

    The shipped file is the first exporter's. Without one that runs, it is the packed file.
    """

    _settings: Settings
    _exporters: Mapping[str, Exporter]
    _backends: Backends
    _scorer: Scorer
    _cache: MeasurementCache
    _float_model: Callable[[], nn.Module]
    _folder: Path

    @cached_property
    def float_time(self) -> FloatTime:
        return FloatTime(**self._stored("float", self._time_float))

    def race(self, key: object, make_model: Callable[[], nn.Module], *, scored: bool) -> Raced:
        """Time the model that `key` stands for. This may change the model."""
        return Raced(**self._stored(key, lambda: self._race(make_model(), scored)))

    def _stored(self, key: object, measure: Callable[[], FloatTime | Raced]) -> dict[str, Any]:
        settings = self._settings
        conditions = [
            list(settings.exporter_nodes.values())[:1],
            attrs.asdict(settings.benchmark),
            attrs.asdict(settings.export),
            str(self._backends.mode),
        ]
        stored = self._cache.get_or_measure(
            ["race", conditions, key], lambda: attrs.asdict(measure())
        )
        return dict(stored)

    @cached_property
    def _exporter(self) -> dict[str, Exporter]:
        """The first exporter by its name; nothing if its file can't be run."""
        return with_runtime(dict(list(self._exporters.items())[:1]))

    @cached_property
    def _float_file(self) -> Backend | FailedExport:
        return self._exported(self._float_model(), "float", " in float, to time it")

    def _float_in_torch(self) -> Backend:
        mode = RuntimeMode.DEFAULT
        if self._backends.mode == RuntimeMode.GPU:
            mode = RuntimeMode.GPU
        return self._backends.in_torch(self._float_model(), mode)

    def _time_float(self) -> FloatTime:
        floats = [self._float_in_torch()]
        file = None
        failure = None
        for exporter in self._exporter.values():
            if isinstance(self._float_file, FailedExport):
                failure = self._float_file.error
            else:
                file = exporter.file_name
                floats.append(self._float_file)
        runs = {backend.name: backend.run for backend in floats}
        standings = speedup.compare(runs, runs, self._settings.benchmark.threads)
        fastest = standings.reference
        ms = standings.speeds[fastest].latency.p50
        return FloatTime(backend=fastest, ms=ms, file=file, failure=failure)

    @cached_property
    def _run_float(self) -> Callable[[], object]:
        if self.float_time.file:
            file = self._float_file
            if isinstance(file, Backend) and file.name == self.float_time.backend:
                return file.run
        return self._float_in_torch().run

    def _race(self, model: nn.Module, scored: bool) -> Raced:
        # The float model is exported first, as an exporter may reuse its trace for this one.
        run_float = self._run_float
        val_score = None
        if self.float_time.file is None:
            backend = self._backends.in_torch(model, self._backends.mode)
        else:
            exported = self._exported(model, "trial", " to time it")
            if isinstance(exported, FailedExport):
                return Raced(failure=exported.error)
            backend = exported
            if scored:
                val_score = self._validation_score(backend)

        runs = {"float": run_float, "trial": backend.run}
        standings = speedup.compare(
            runs, ["float"], self._settings.benchmark.threads, _RACE_SECONDS
        )
        speed = standings.speeds["trial"]
        low, high = speed.interval
        return Raced(
            speedup=speed.speedup,
            error=math.log(high / low) / 4,
            unfused=list(backend.reasons),
            val_score=val_score,
        )

    def _exported(self, model: nn.Module, folder: str, purpose: str) -> Backend | FailedExport:
        path = self._folder / folder
        path.mkdir(exist_ok=True)
        (file,) = export(model, path, self._exporter, self._backends, purpose).values()
        if isinstance(file, FailedExport):
            # A full disk says nothing about the model, so it must not be stored as if it did.
            if file.transient:
                raise OSError(f"The search could not write a file to time: {file.error}")
            return file
        assert file.backend is not None
        return file.backend

    def _validation_score(self, backend: Backend) -> float | None:
        try:
            with backend.as_module() as module:
                return self._scorer.metrics(module, "val", on_cpu=True).get("score", math.nan)
        except NotScorableError:
            return None
