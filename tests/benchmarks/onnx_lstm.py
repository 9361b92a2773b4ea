"""A two-layer LSTM as an int8 ONNX file, against float onnxruntime.

python -m tests.benchmarks.onnx_lstm [HIDDEN ...]

One command trains it on digits, read as 32 rows of 32 pixels. Beside that command's own race, the
two files are timed by CPU time, which other programs on the machine disturb less.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F

from runner_plugins.exporters.onnx import OnnxExporter
from tests.benchmarks.onnx_resnet18 import processor
from tests.command import make_project, run
from tests.project.unusual import Recurrent

SIDE = 32
ROUNDS = 40
CALLS = 10


def save_digits(path):
    pixels, labels = load_digits(return_X_y=True)
    small = torch.tensor(pixels / 16, dtype=torch.float32).view(-1, 1, 8, 8)
    images = F.interpolate(small, size=SIDE, mode="bilinear").numpy()
    np.savez(
        path, x_train=images[400:], y_train=labels[400:], x_test=images[:400], y_test=labels[:400]
    )
    return torch.from_numpy(images[:1])


def cpu_speedup(float_file, int8_file, example):
    """Return the median ratio of CPU times, over rounds in which the two files take turns."""
    sessions = [OnnxExporter().open(file, 1) for file in (float_file, int8_file)]
    ratios = []
    for _ in range(ROUNDS):
        seconds = []
        for session in sessions:
            session(example)
            start = time.thread_time()
            for _ in range(CALLS):
                session(example)
            seconds.append(time.thread_time() - start)
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios)


def main():
    print(f"{processor()} Batch 1, one thread, {SIDE} steps.\n")
    print("| Hidden size | Times smaller | Speed-up | By CPU time | Float accuracy | In ONNX |")
    print("|---|---|---|---|---|---|")
    for hidden in map(int, sys.argv[1:] or [256]):
        options = {"kind": "LSTM", "hidden": hidden, "inputs": SIDE, "num_layers": 2}
        with tempfile.TemporaryDirectory() as scratch:
            example = save_digits(make_project(scratch) / "digits.npz")
            ended = run(
                scratch,
                *("--config-dir", "my_conf", "model=toy", "model._target_=unusual.Recurrent"),
                *(f"+model.{key}={value}" for key, value in options.items()),
                *("data=npz", "data.path=digits.npz", "trainer.max_epochs=4"),
            )
            float_file = Path(scratch, "float.onnx")
            OnnxExporter().export(Recurrent(**options), example, [], float_file)
            by_cpu = cpu_speedup(float_file, ended.directory / "model.onnx", example)
            baseline, file = ended.result["baseline"], ended.result["exports"]["onnx"]
        print(
            f"| {hidden} | {baseline['bytes'] / file['bytes']:.2f} "
            f"| {file['speedup']:.2f} | {by_cpu:.2f} "
            f"| {baseline['score']:.1%} | {file['score']:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
