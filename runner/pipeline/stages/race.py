"""Time a model's backends against the fastest runtime of the float model."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs
from torch import nn

from runner.compression.runtime import speedup
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.runtime.speedup import Speed
from runner.compression.tensor.on_demand import spool_of
from runner.exporting.contract import Exporter
from runner.pipeline.stages.backends import Backend, Backends
from runner.pipeline.stages.export import backends_of, export, with_runtime
from runner.pipeline.stages.token_race import TokenRace, race_tokens
from runner.runs import contention
from runner.runs.result import FailedExport, Note
from runner.system.atomic import PARTIAL

_ON_DISK = (
    "The weights stayed on disk. Times in torch leave out reading them, and the packed file ran "
    "without kernels. To time those too, set runtime.weights=memory."
)


@attrs.frozen(kw_only=True)
class RaceResult:
    """Speeds by the backend's name. All speed-ups are over `floats[fastest_float]`."""

    floats: dict[str, Speed]
    speeds: dict[str, Speed]
    fastest_float: str
    tokens: TokenRace
    contended: bool
    notes: list[Note]


def race(
    float_model: nn.Module,
    contestants: Sequence[Backend],
    exporters: Mapping[str, Exporter],
    backends: Backends,
    output_root: Path,
    seconds: float = 0.25,
) -> RaceResult:
    """Race `contestants` against the float model, in torch and in each exporter's runtime."""
    # A large model's float file goes where its weights wait. A run clears it away after a kill.
    spool = spool_of(float_model)
    with tempfile.TemporaryDirectory(PARTIAL, ".", spool.folder if spool else None) as scratch:
        exporters = with_runtime(exporters)
        exports = export(float_model, Path(scratch), exporters, backends, " in float, to time it")
        on_gpu = backends.mode == RuntimeMode.GPU
        torch_mode = backends.mode if on_gpu else RuntimeMode.DEFAULT
        floats = [*backends_of(exports), backends.in_torch(float_model, torch_mode)]

        references = {f"float {backend.name}": backend.run for backend in floats}
        runs = references | {backend.name: backend.run for backend in contestants}
        contended = contention.others_at_work(output_root)
        standings = speedup.compare(runs, references, backends.benchmark.threads, seconds)
        tokens = race_tokens(floats, contestants, backends, seconds)
        contended = contended or contention.others_at_work(output_root)

    notes = [
        Note(f"The float model was not timed in {exporters[name].backend}: {file.error}")
        for name, file in exports.items()
        if isinstance(file, FailedExport)
    ]
    notes += tokens.notes
    if spool:
        notes.append(Note(_ON_DISK))
    if contended:
        notes.append(Note(contention.NOTE, "contended"))

    return RaceResult(
        floats={backend.name: standings.speeds[f"float {backend.name}"] for backend in floats},
        speeds={backend.name: standings.speeds[backend.name] for backend in contestants},
        fastest_float=standings.reference.removeprefix("float "),
        tokens=tokens,
        contended=contended,
        notes=notes,
    )
