"""SIGKILL at seeded random moments; each run must end as the uninterrupted one does.

    python -m tests.benchmarks.kills [CASE ...] [--kills 25]

A run is killed and started again up to five times. One kill in three waits for a file that is being
written. Timings steer `fast`, so its peer is a run of the recipe that it found.
"""

import argparse
import csv
import hashlib
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from tests.command import TOY, Running, make_project, run
from tests.plugins.models import language_models as tiny

OFTEN = (*TOY, "checkpoint.every_n_steps=1", "callbacks.logging.refresh_rate=1")
WIDE = (*OFTEN, "+model.width=64", "+model.depth=2")
RULE = "optimization.global_config"
TUNED = "optimization.finetune.epochs=1"
CASES = {
    # Shuffling, dropout, augmentation, a worker and accumulation, then pruning with fine-tuning.
    "training": (
        *OFTEN,
        *("data.workers=1", "trainer.accumulate_grad_batches=2", "optimization=prune", TUNED),
    ),
    "slim": (*WIDE, "optimization=slim", f"{RULE}.quantize.bits=4", TUNED),
    "rate": (
        *(*WIDE, f"{RULE}.quantize.algorithm=rate", f"{RULE}.quantize.step=0.5"),
        *(f"{RULE}.quantize.penalty=0.01", TUNED),
    ),
    "auto": (*OFTEN, "optimization=auto", "optimization.max_drop=0.03", TUNED),
    "fast": (
        *(*WIDE, "exporter._target_=clocked.Clocked", "optimization=fast", TUNED),
        "optimization.max_drop=0.03",
    ),
    "onnx": (*WIDE, "optimization=int8_tuned", "exporters=[onnx]", "runtime.mode=cpu"),
    "runtimes": (*TOY, "optimization=int8", "exporters=[openvino,executorch]"),
    "blocks": (
        *("model=hf", "model.name=./llama", "data=text", "data.path=text.txt", "data.length=32"),
        *("calibration.batches=4", "optimization=llm_q4", "runtime.weights=disk"),
        "exporters=[gguf,hf]",
    ),
}
_KILLS_PER_RUN = 5
_MODEL_FILES = (".safetensors", ".onnx", ".gguf", ".pte", ".xml", ".bin")


@dataclass
class Tally:
    runs: int = 0
    identical: int = 0
    # By the first words of the last line that the killed process wrote.
    moments: Counter = field(default_factory=Counter)


def _outcome(ended):
    """The digest of each model file, and the rows of metrics.csv."""
    folder = ended.directory
    files = [*folder.glob("model.*"), *folder.glob("hf/*")]
    outcome = {
        str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
        if file.suffix in _MODEL_FILES
    }
    if (folder / "metrics.csv").exists():
        with (folder / "metrics.csv").open() as file:
            outcome["metrics.csv"] = list(csv.DictReader(file))
    return outcome


def _start_and_kill(project, arguments, root, generator, seconds):
    running = Running(project, *arguments, f"output_root={root}")
    if generator.random() > 0.1:  # Starting takes long and writes little, so few kills go there.
        running.wait_for(lambda: running.output)
    deadline = time.monotonic() + generator.uniform(0, seconds)
    waits_for_write = generator.random() < 1 / 3
    while running.alive() and time.monotonic() < deadline:
        time.sleep(0.005)
    left_over = _partial_files(project / root)
    while waits_for_write and running.alive() and not _partial_files(project / root) - left_over:
        time.sleep(0.001)
    with suppress(ProcessLookupError):
        if running.alive():
            os.kill(running.pid, signal.SIGKILL)
    return running.wait()


def _partial_files(root):
    walk = os.walk(root)
    return {name for _, folders, files in walk for name in folders + files if "partial" in name}


def _replayed(project, arguments, ended, root):
    """An uninterrupted run of the recipe that a search found."""
    folder = project / "my_conf/optimization"
    folder.mkdir(exist_ok=True)
    shutil.copy(ended.directory / "optimization/recipe.yaml", folder)
    others = [word for word in arguments if not word.startswith("optimization")]
    return run(project, *others, "optimization=recipe", f"output_root={root}")


def stress(folder, case, kills):
    project, arguments, generator = make_project(folder), CASES[case], random.Random(case)
    if case == "blocks":
        tiny.save(project / "llama", tie_word_embeddings=True)
        (project / "text.txt").write_text(tiny.text(), encoding="utf-8")
    running = Running(project, *arguments, "output_root=whole")
    running.wait_for(lambda: running.output)
    started = time.monotonic()
    whole = running.wait()
    assert whole.code == 0, whole.output
    seconds, tally = time.monotonic() - started, Tally()

    while tally.moments.total() < kills:
        root = f"trial{tally.runs}"
        for _ in range(_KILLS_PER_RUN):
            ended = _start_and_kill(project, arguments, root, generator, 0.6 * seconds)
            assert ended.code in (0, -signal.SIGKILL), ended.output
            if ended.code == 0:
                break
            last_line = ended.output.strip().rpartition("\n")[2]
            tally.moments[" ".join(last_line.split()[:2]) or "starting"] += 1
        ended = run(project, *arguments, f"output_root={root}")
        found, expected = _outcome(ended), _outcome(whole)
        if case == "fast":
            found, expected = ended.packed, _replayed(project, arguments, ended, f"{root}b").packed
        tally.runs += 1
        tally.identical += found == expected
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--kills", type=int, default=25, help="for each case, at least")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Case | Kills | Runs | Bit-identical | Last words before a kill |")
    print("|---" * 5 + "|")
    failed = False
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            tally = stress(scratch, case, options.kills)
        counts = f"{tally.moments.total()} | {tally.runs} | {tally.identical}"
        print(f"| {case} | {counts} | {dict(tally.moments)} |", flush=True)
        failed |= tally.identical < tally.runs
    sys.exit(failed)


if __name__ == "__main__":
    main()
