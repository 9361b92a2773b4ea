"""The files of `optimization=auto` against two peers, on the same weights and budget.

    python -m tests.benchmarks.auto_sizes [cnn0 cnn1 cnn2 resnet18 distilgpt2] [--output-root DIR]
        [--release PYTHON] [--nncodec] [--confidence 0.5 0.9]

The cases are those of `auto_search`. `PYTHON` is an interpreter that has release 0.1. nncodec
needs `pip install --no-deps nncodec h5py`. An output root keeps finished runs.
"""

import argparse
import copy
import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import torch

import runner
from runner.workload.lightning.quiet import isolate_lightning
from tests.benchmarks.auto_search import CASES

# 5% of the float model's validation perplexity.
PERPLEXITY_BUDGET = 2.94
COMPARED = ("cnn0", "cnn1", "cnn2", "resnet18", "distilgpt2")
COMMON = ("exporter=none", "runtime.mode=default")
# nncodec's step doubles every four values. For biases its default, -75, is needlessly fine.
COARSEST_QP = -8
FINEST_QP = -40


def run(python, words, root):
    """Run one job, and return the run's directory."""
    root.mkdir(parents=True, exist_ok=True)
    command = [python, "-m", "runner", *words, *COMMON, f"output_root={root}"]
    with (root / "log.txt").open("w") as log:
        subprocess.run(command, check=True, cwd=root, stdout=log, stderr=log)
    return Path(re.findall(r"(\S+)/result\.json", (root / "log.txt").read_text())[-1])


def float_words(name, root):
    """The overrides that give the case's float model, without training."""
    words = CASES[name].overrides.split()
    if "trainer.max_epochs=0" in words:
        return words
    trained = run(sys.executable, [*words, "optimization=none"], root / "float")
    checkpoint = max(trained.glob("checkpoints/model.*.ckpt"))
    return [*words, f"weights={checkpoint}", "trainer.max_epochs=0"]


def searched(python, words, budget, root):
    """Bytes, validation drop and test drop of the file that `auto` finds."""
    directory = run(python, [*words, "optimization=auto", f"optimization.max_drop={budget}"], root)
    result = json.loads((directory / "result.json").read_text())
    sign = 1 if result["mode"] == "max" else -1
    before, after = result["baseline"], result["optimized"]
    drops = [sign * (before[key] - after[key]) for key in ("val_score", "score")]
    return (directory / "model.safetensors").stat().st_size, *drops


def with_nncodec(words, budget, root):
    """The same for nncodec's coarsest step that keeps the budget, found by bisection."""
    # Its data sets and trainers need torchvision and OpenCV, and the codec needs none of them.
    sys.modules.setdefault("nncodec.framework", Mock())
    from nncodec import nnc

    job = runner.Runner(runner.compose([*words, *COMMON, f"output_root={root}"]))
    scorer = job._context.scorer
    model = job._context.workload.models.load(None).eval()
    arrays = {
        key: tensor.detach().numpy()
        for key, tensor in [*model.named_parameters(), *model.named_buffers()]
        if tensor.is_floating_point()
    }

    @cache
    def float_score(split):
        return scorer.metrics(model, split)["score"]

    @cache
    def encoded(qp):
        options = {"qp": qp, "nonweight_qp": FINEST_QP, "use_dq": True, "opt_qp": True}
        return nnc.compress(copy.deepcopy(arrays), None, return_bitstream=True, **options)

    @cache
    def drop(qp, split):
        decoded = copy.deepcopy(model)
        values = nnc.decompress(bytearray(encoded(qp)))
        decoded.load_state_dict({key: torch.tensor(values[key]) for key in arrays}, strict=False)
        return scorer.score.drop(float_score(split), scorer.metrics(decoded, split)["score"])

    passing, failing = FINEST_QP, COARSEST_QP
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if drop(middle, "val") <= budget:
            passing = middle
        else:
            failing = middle
    return len(encoded(passing)), drop(passing, "val"), drop(passing, "test")


def rows(name, options, root):
    words = float_words(name, root)
    budget = PERPLEXITY_BUDGET if CASES[name].relative else CASES[name].drop
    for confidence in options.confidence:
        sure = [*words, f"optimization.confidence={confidence}"]
        yield f"confidence {confidence}", searched(sys.executable, sure, budget, root / "ours")
    if options.release:
        yield "release 0.1", searched(options.release, words, budget, root / "release")
    if options.nncodec:
        with isolate_lightning():
            yield "nncodec", with_nncodec(words, budget, root / "nncodec")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=COMPARED)
    parser.add_argument("--output-root")
    parser.add_argument("--release", metavar="PYTHON")
    parser.add_argument("--nncodec", action="store_true")
    parser.add_argument("--confidence", nargs="*", default=["0.5", "0.9"])
    options = parser.parse_args()
    print("| Model | Made by | Bytes | Validation drop | Test drop |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.cases:
            root = Path(options.output_root or scratch, name).absolute()
            for maker, (size, val, test) in rows(name, options, root):
                print(f"| {name} | {maker} | {size:,} | {val:.4f} | {test:.4f} |", flush=True)


if __name__ == "__main__":
    main()
