"""The numbers of a result: scores from the reloaded file, sizes from disk, speed from a race."""

import logging
import math
import tempfile
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from runner.compression.format.file import describe, float_bytes
from runner.compression.lifecycle import detach
from runner.compression.runtime import timing
from runner.compression.runtime.modes import RuntimeMode
from runner.compression.tensor.calls import call
from runner.pipeline.context import Context
from runner.pipeline.stages import backends
from runner.pipeline.stages.backends import Backend
from runner.runs import contention
from runner.runs.baselines import shared_scores
from runner.runs.checkpoints.decision import CheckpointInfo

log = logging.getLogger(__name__)


def measure(context: Context, checkpoint: CheckpointInfo | None) -> dict[str, Any]:
    """The part of result.json that describes the float and the packed model."""
    run, benchmark = context.run, context.settings.benchmark
    notes: list[str] = []
    float_model, packed_model = context.workload.model(checkpoint, {}).eval(), context.reloaded()
    log.info("Scoring the float model and the packed file")
    root = Path(context.settings.output_root)
    known = shared_scores(run, root, checkpoint, lambda: _scores(context, float_model))
    baseline: dict[str, Any] = {**known, "bytes": float_bytes(float_model)}
    optimized = {**_scores(context, packed_model), "bytes": run.packed.stat().st_size}

    log.info("Exporting and timing")
    with tempfile.TemporaryDirectory() as scratch:
        floats = _float_backends(context, float_model, Path(scratch), notes)
    reference = backends.in_torch(context, packed_model, RuntimeMode.DEFAULT)
    file_backend, exported = _exported(context, packed_model, notes)
    ours = reference
    if context.mode not in (RuntimeMode.RAW, RuntimeMode.DEFAULT):
        ours = backends.in_torch(context, context.reloaded(), context.mode)
    paths = {path.name: path for path in (reference, ours, file_backend) if path}
    runners = {f"float {path.name}": path.run for path in floats}
    contended = contention.others_at_work(root)
    times = timing.race(runners | {name: p.run for name, p in paths.items()}, benchmark.threads)
    if contended := contended or contention.others_at_work(root):
        notes.append(contention.NOTE)

    fastest_float = min(floats, key=lambda path: times[f"float {path.name}"].p50).name
    baseline |= {"latency_ms": times[f"float {fastest_float}"].p50, "backend": fastest_float}
    scores = {"torch": optimized["score"]}
    if file_backend:
        scores[file_backend.name] = file_backend.score()
        exported |= {"score": scores[file_backend.name], "latency_ms": times[file_backend.name].p50}
    for winner in sorted(paths.values(), key=lambda path: times[path.name].p50):
        if winner.name not in scores:
            scores[winner.name] = winner.score()
        if (why := _disagreement(context, scores[winner.name], optimized["score"])) is None:
            break
        notes.append(f"{winner.name} is faster but does not count: {why}.")
    optimized |= {"latency_ms": times[winner.name].p50, "backend": winner.name}

    return {
        "metric": context.score.name,
        "mode": context.score.mode,
        "baseline": baseline,
        "optimized": optimized,
        "modules": [_module_row(attrs.asdict(row), winner) for row in describe(run.packed)],
        "export": exported or None,
        "runtime": {"mode": str(context.mode), "kernels": ours.kernels, "reasons": ours.reasons},
        "benchmark": {
            **attrs.asdict(benchmark),
            "contended": contended,
            "latency_ms": {name: latency.p50 for name, latency in times.items()},
        },
        "notes": [*_caveats(context, checkpoint), *notes, *_setbacks(baseline, optimized)],
    }


def _scores(context: Context, model: nn.Module) -> dict[str, Any]:
    score = context.evaluate(model, "test").get("score")
    if score is None or math.isnan(score):
        raise ArithmeticError(
            f"The test split gives {'no' if score is None else 'a NaN'} {context.score.name}. "
            "Check the weights, and that trainer.limit_test_batches leaves a batch."
        )
    return {"score": score, "val_score": context.evaluate(model, "val").get("score")}


def _float_backends(
    context: Context, model: nn.Module, scratch: Path, notes: list[str]
) -> list[Backend]:
    found = []
    if context.exporter:
        try:
            found.append(
                backends.in_file(context, model, scratch / f"float{context.exporter.suffix}")[0]
            )
        except Exception as error:
            notes.append(f"The float model was timed in torch only: {_cause(error)}")
    mode = context.mode if context.mode == RuntimeMode.GPU else RuntimeMode.DEFAULT
    return [*found, backends.in_torch(context, model, mode)]


def _exported(
    context: Context, model: nn.Module, notes: list[str]
) -> tuple[Backend | None, dict[str, Any]]:
    if context.exporter is None:
        return None, {}
    path = context.run.packed.with_suffix(context.exporter.suffix)
    try:
        backend, report = backends.in_file(context, model, path)
    except Exception as error:
        log.debug("The export failed", exc_info=True)
        path.unlink(missing_ok=True)
        notes.append(f"The export to {path.name} failed: {_cause(error)}")
        return None, {"error": _cause(error)}
    notes += report.notes
    return backend, {
        "file": path.name,
        "backend": backend.name,
        "bytes": path.stat().st_size,
        "unfused": report.unfused,
    }


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:600] or type(error).__name__


def _disagreement(context: Context, score: float | None, expected: float) -> str | None:
    """Why a backend's score can't stand for the packed file's, if it can't."""
    if score is None:
        return "the module's steps do not go through its forward, so it can't be scored"
    # Scores that grow are mostly shares of 1, where a small value deserves no tighter bound.
    scale = max(abs(expected), 1.0) if context.score.mode == "max" else abs(expected)
    if score == expected or abs(score - expected) <= context.settings.benchmark.tolerance * scale:
        return None
    return f"it scores {score:.4g} against the packed file's {expected:.4g}"


def _module_row(row: dict[str, Any], backend: Backend) -> dict[str, Any]:
    name = row["name"]
    kernel = None if name in backend.reasons else backend.kernels.get(name)
    reason = backend.reasons.get(name, "torch computes with the dequantized weight")
    return {**row, "kernel": kernel, "no_kernel": reason if row["methods"] and not kernel else None}


def _caveats(context: Context, checkpoint: CheckpointInfo | None) -> list[str]:
    data, feed = context.workload.data, context.workload.feed
    caveats = {
        "The data has no test split, so the scores are on its validation split.": (
            data.test is data.val
        ),
        "Nothing was trained or loaded: the weights are those that the model's class gave it.": (
            checkpoint is None and context.settings.weights is None
        ),
        "The latencies are of the module's whole step.": feed and feed.route == "step",
    }
    return [caveat for caveat, holds in caveats.items() if holds]


def _setbacks(baseline: dict[str, Any], optimized: dict[str, Any]) -> list[str]:
    found = []
    if (ratio := optimized["latency_ms"] / baseline["latency_ms"]) > 1:
        found.append(
            f"The packed model is slower than float {baseline['backend']} here: "
            f"it takes {ratio:.2f} times as long."
        )
    if optimized["bytes"] >= baseline["bytes"]:
        found.append("The packed file is no smaller than the float model.")
    return found


def benchmark(context: Context) -> dict[str, Any]:
    """Latency percentiles and throughput on every backend, and the model's size in operations."""
    settings, model = context.settings.benchmark, context.model_in_use()[0]
    paths, notes = [], []
    if context.exporter:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                file = Path(scratch, f"model{context.exporter.suffix}")
                paths.append(backends.in_file(context, model, file)[0])
            except Exception as error:
                notes.append(f"The export failed: {_cause(error)}")
    paths.append(backends.in_torch(context, model, context.mode))
    times = timing.race({path.name: path.run for path in paths}, settings.threads, seconds=1.0)
    detach(model.cpu())
    # Fused attention, which torch takes without gradients, hides its products from the counter.
    with FlopCounterMode(display=False) as counter, torch.enable_grad():
        call(model, context.workload.example(1))
    return {
        "batch_size": settings.batch_size,
        "threads": settings.threads,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "macs": counter.get_total_flops() // 2,
        "backends": {
            name: {
                "p50_ms": latency.p50,
                "p90_ms": latency.p90,
                "p99_ms": latency.p99,
                "samples_per_second": 1000 * settings.batch_size / latency.p50,
            }
            for name, latency in times.items()
        },
        "notes": notes,
    }
