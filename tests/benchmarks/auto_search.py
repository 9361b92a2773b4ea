"""Whether `optimization=auto` keeps its budget on test data, and its time and memory.

    python -m tests.benchmarks.auto_search [CASE ...] [--uniform]

With `--uniform`, recipes of one candidate for all modules are built and scored from the smallest
upward until one keeps the budget on validation; it needs no margin for luck, as the search's does.
Those whose measured divergence is `hopeless` times that of the search's recipe are not built. Times
are CPU seconds. An output root keeps the baselines, but also the measurements: a second search
there costs next to nothing.
"""

import argparse
import json
import logging
import re
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import runner
from runner.pipeline.stages.train import train
from runner.pipeline.stages.trials import Trials
from runner.search.cache import MeasurementCache
from runner.search.units import find_units, rule_label
from runner.system.resources import return_freed_memory
from runner.workload.lightning.quiet import isolate_lightning


@dataclass
class Case:
    overrides: str
    hopeless: float
    drop: float = 0.005
    relative: bool = False


CASES = {
    **{
        f"{name}{seed}": Case(f"data=fashion_mnist trainer.max_epochs={epochs} seed={seed}", 10)
        for name, epochs, seeds in (("cnn", 5, 3), ("brief", 2, 10))
        for seed in range(seeds)
    },
    "memory": Case(
        "data=fashion_mnist model=resnet18 trainer.max_epochs=1 trainer.limit_train_batches=20 "
        "trainer.limit_val_batches=2 trainer.limit_test_batches=2 calibration.batches=2",
        hopeless=5,
        drop=0.05,
    ),
    "resnet18": Case(
        "data=fashion_mnist model=resnet18 trainer.max_epochs=1 trainer.limit_train_batches=150 "
        "trainer.limit_val_batches=24 trainer.limit_test_batches=40 calibration.batches=8",
        hopeless=5,
    ),
    "distilgpt2": Case(
        "model=hf_causal_lm model.name=distilbert/distilgpt2 data=text "
        "data.path=/usr/share/dictd/devil.dict.dz trainer.max_epochs=0 "
        "trainer.limit_val_batches=6 trainer.limit_test_batches=6 calibration.batches=4",
        hopeless=2.5,
        drop=0.05,
        relative=True,
    ),
}


def timed(work):
    started = time.process_time()
    return work(), time.process_time() - started


def peak_of(work):
    """The result, and the most bytes that the process held meanwhile (Linux)."""
    return_freed_memory()
    Path("/proc/self/clear_refs").write_text("5")
    result = work()
    return result, 1024 * int(
        re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    )


def best_uniform(context, checkpoint, record, hopeless):
    """Its bytes and rule, and how many were built."""
    model = context.workload.models.load(checkpoint)
    units, cache = find_units(model), MeasurementCache.of(context.settings, model)
    del model
    ranked = []
    for rule in context.search_config.rules:
        rows = [
            next(c for c in module["candidates"] if same(c["rule"], unit.adapt_rule(rule)))
            for unit, module in zip(units, record["modules"], strict=True)
        ]
        ranked.append((sum(r["bytes"] for r in rows), sum(r["divergence"] for r in rows), rule))
    ours = next(point for point in record["curve"] if point["chosen"])
    before, allowed = record["baseline"]["val_score"], record["budget"]["max_drop"]
    passed, built = [], 0
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(context.workload, context.scorer, checkpoint, cache, Path(folder))
        for listed, divergence, rule in sorted(ranked, key=lambda entry: entry[0]):
            # The listed sizes of large weights come from samples, so near ones are built too.
            if passed and listed > 1.01 * passed[0][0]:
                break
            if divergence <= hopeless * ours["divergence"]:
                checked = trials.check(runner.OptimizationConfig(rule))
                size, after = checked.bytes, checked.val_score
                drop, built = context.scorer.score.drop(before, after), built + 1
                logging.info("%s: %d bytes, drop %.4f", rule_label(rule.as_dict()), size, drop)
                if drop <= allowed:
                    passed.append((listed, size, rule_label(rule.as_dict())))
    return (*min(entry[1:] for entry in passed), built) if passed else (None, "none", built)


def same(data, rule):
    return data is not None and runner.ModuleOptimizationConfig.from_dict(data) == rule


def row(name, case, root, with_uniform):
    words = [*case.overrides.split(), f"output_root={root}", "exporter=none", "optimization=auto"]
    words.append("runtime.mode=default")
    plain = runner.Runner(runner.compose(words))
    plain.train()
    context = plain._context
    with plain._claimed():
        checkpoint = train(context.run, context.fitter)[0]
    model = context.workload.models.load(checkpoint).eval()
    float_test, pass_peak = peak_of(lambda: context.scorer.metrics(model, "test")["score"])
    float_val, pass_seconds = timed(lambda: context.scorer.metrics(model, "val")["score"])
    model = None

    allowed = case.drop * (float_val if case.relative else 1)
    job = runner.Runner(runner.compose([*words, f"optimization.max_drop={allowed:.6g}"]))
    job.train()
    (model, seconds), peak = peak_of(lambda: timed(job.optimize))
    val, test = (context.scorer.metrics(model, split)["score"] for split in ("val", "test"))
    model = None
    size = (job.directory / "model.safetensors").stat().st_size
    record = json.loads((job.directory / "optimization" / "search.json").read_text())
    uniform, rule, built = None, None, 0
    if with_uniform:
        with plain._claimed():
            uniform, rule, built = best_uniform(context, checkpoint, record, case.hopeless)
    return [
        name,
        f"{float_val:.4f}",
        f"{allowed:.4f}",
        f"{context.scorer.score.drop(float_val, val):.4f}",
        f"{context.scorer.score.drop(float_test, test):.4f}",
        f"{record['confidence']:.2f}",
        f"{record['baseline']['bytes']:,}",
        f"{size:,}",
        f"{uniform:,} ({rule}; {built} built)" if uniform else "-",
        f"{uniform / size:.2f}x" if uniform else "-",
        f"{seconds:.0f} s = {seconds / pass_seconds:.0f} passes, {len(record['curve'])} recipes",
        f"{(peak - pass_peak) / 1e6:.0f} MB",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--output-root")
    parser.add_argument("--uniform", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    logging.basicConfig(
        level="INFO" if options.verbose else "ERROR", format="%(asctime)s %(message)s"
    )
    print(
        "| Model | Float val | Budget | Val drop | Test drop | Confidence | Float bytes "
        "| Auto bytes | Best uniform | Smaller by | Search | Peak memory above a float pass's |\n"
        + "|---" * 12
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch, isolate_lightning():
        for name in options.cases:
            cells = row(name, CASES[name], options.output_root or scratch, options.uniform)
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
