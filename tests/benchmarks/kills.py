"""SIGKILL at seeded random moments; each run must end as the uninterrupted one does.

python -m tests.benchmarks.kills [COUNT]
"""

import csv
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

from tests.command import TOY, Running, make_project, run

# Shuffling, dropout, augmentation, a worker, accumulation, then pruning with fine-tuning.
ARGUMENTS = (
    *TOY,
    *("data.workers=1", "trainer.accumulate_grad_batches=2", "checkpoint.every_n_steps=1"),
    *("callbacks.logging.refresh_rate=1", "optimization=prune", "optimization.finetune.epochs=1"),
)
KINDS = ("any time", "during a write", "during validation", "twice")


@dataclass
class Trial:
    kind: str
    kills: int
    identical: bool
    steps_once: bool


def _kill(project, root, kind, generator, seconds):
    """Whether the run was still alive to be killed."""
    arguments = (*ARGUMENTS, f"output_root={root}")
    if kind == "during validation":
        trouble = f"validation {generator.randint(1, 12)} SIGKILL"
        return run(project, *arguments, code=None, environment={"TROUBLE": trouble}).code < 0
    running = Running(project, *arguments)
    if kind == "during a write":
        seen, wanted = set(), generator.randint(1, 12)
        while running.alive() and len(seen) < wanted:
            seen.update(project.glob(f"{root}/*/*/.*.ckpt.*.partial"))
    else:
        running.wait_for(lambda: running.output)
        time.sleep(generator.uniform(0, seconds))
    with suppress(ProcessLookupError):
        if running.alive():
            os.kill(running.pid, signal.SIGKILL)
    return running.wait().code < 0


def _rows(ended):
    with (ended.directory / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def stress(folder, count):
    project, generator = make_project(folder), random.Random(0)
    reference = Running(project, *ARGUMENTS, "output_root=whole")
    reference.wait_for("Training from")
    started = time.monotonic()
    reference.wait_for("Timing each file")
    seconds = time.monotonic() - started
    whole, trials = reference.wait(), []
    for number in range(count):
        kind, root = KINDS[(number + 1) % len(KINDS)], f"trial{number}"
        spans = [seconds / 2] * 2 if kind == "twice" else [seconds]
        kills = sum(_kill(project, root, kind, generator, span) for span in spans)
        ended = run(project, *ARGUMENTS, f"output_root={root}")
        steps = [row["step"] for row in _rows(ended)]
        once = len(steps) == len(set(steps)) and _rows(ended) == _rows(whole)
        trials.append(Trial(kind, kills, ended.packed == whole.packed, once))
    return trials


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        results = stress(scratch, int(sys.argv[1]) if sys.argv[1:] else 50)
    print("| Moment | Runs | Kills | Bit-identical | Each step once |\n|---|---|---|---|---|")
    for name in KINDS:
        group = [trial for trial in results if trial.kind == name]
        sums = [sum(getattr(t, f) for t in group) for f in ("kills", "identical", "steps_once")]
        print("|", " | ".join(map(str, [name, len(group), *sums])), "|")
    sys.exit(not all(trial.identical and trial.steps_once for trial in results))
