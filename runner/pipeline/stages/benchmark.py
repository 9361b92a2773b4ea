"""Do `task=benchmark`: time a run's model on every backend, and count its operations."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from runner.compression.lifecycle import detach
from runner.compression.runtime.speedup import Speed
from runner.compression.tensor.calls import Inputs, call
from runner.exporting.contract import Exporter
from runner.pipeline.notes import NO_BATCH_AXIS
from runner.pipeline.stages.backends import Backends
from runner.pipeline.stages.export import backends_of, export, with_runtime
from runner.pipeline.stages.race import race
from runner.runs.result import FailedExport


def benchmark(
    model: nn.Module, exporters: Mapping[str, Exporter], backends: Backends, output_root: Path
) -> dict[str, Any]:
    """Return the content of benchmark.json. This changes `model`."""
    exporters = with_runtime(exporters)
    with tempfile.TemporaryDirectory() as scratch:
        exports = export(model, Path(scratch), exporters, backends)
        contestants = [*backends_of(exports), backends.in_torch(model, backends.mode)]
        # A float model's time does not depend on its weights, so its checkpoint need not be there.
        float_model = backends.workload.models.new_model().eval()
        raced = race(float_model, contestants, exporters, backends, output_root, seconds=1.0)

    notes = [
        f"The export failed ({name}): {file.error}"
        for name, file in exports.items()
        if isinstance(file, FailedExport)
    ]
    batch_size = backends.benchmark.batch_size
    if not backends.workload.samples.batch_axes.exist:
        batch_size = 1
        notes.append(NO_BATCH_AXIS)
    detach(model.cpu())
    tokens = {}
    if raced.tokens.of_float:
        tokens = {
            "float_tokens": attrs.asdict(raced.tokens.of_float),
            "tokens": {name: attrs.asdict(speed) for name, speed in raced.tokens.speeds.items()},
        }
    return {
        "batch_size": batch_size,
        "threads": backends.benchmark.threads,
        "input_shapes": backends.input_shapes(),
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "macs": _count_macs(model, backends.workload.samples.timed_example(1)),
        "float_backends": {name: _times(speed, batch_size) for name, speed in raced.floats.items()},
        "backends": {
            name: _times(speed, batch_size) | _speedup(speed)
            for name, speed in raced.speeds.items()
        },
        **tokens,
        "notes": [*notes, *(note.text for note in raced.notes)],
    }


def _count_macs(model: nn.Module, example: Inputs) -> int:
    # Fused attention, which torch takes without gradients, hides its products from the counter.
    with FlopCounterMode(display=False) as counter, torch.enable_grad():
        call(model, example)
    return int(counter.get_total_flops()) // 2


def _times(speed: Speed, batch_size: int) -> dict[str, Any]:
    return {
        "p50_ms": speed.latency.p50,
        "p90_ms": speed.latency.p90,
        "p99_ms": speed.latency.p99,
        "samples_per_second": 1000 * batch_size / speed.latency.p50,
    }


def _speedup(speed: Speed) -> dict[str, Any]:
    return {
        "speedup": speed.speedup,
        "speedup_interval": list(speed.interval),
        "unsteady": speed.unsteady,
    }
