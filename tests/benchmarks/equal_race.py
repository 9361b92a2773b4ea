"""Race two identical models 20 times while another process keeps a core busy.

python -m tests.benchmarks.equal_race
"""

import copy
import subprocess
import sys
from functools import partial

import torch

from runner.compression.runtime import speedup
from runner_plugins.models.cnn import CNN
from runner_plugins.models.resnet import ResNet18

TRIES = 20


def main():
    cases = {
        "cnn, 8 px": (CNN((1, 8, 8), 10), torch.randn(1, 1, 8, 8)),
        "resnet18, 64 px": (ResNet18((3, 64, 64), 10), torch.randn(1, 3, 64, 64)),
    }
    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        for name, (model, x) in cases.items():
            runs = {"a": partial(model.eval(), x), "b": partial(copy.deepcopy(model), x)}
            speeds = [speedup.compare(runs, ["a"], threads=1).speeds["b"] for _ in range(TRIES)]
            ratios = [speed.speedup for speed in speeds]
            print(
                f"{name}: {sum(0.95 <= ratio <= 1.05 for ratio in ratios)} of {TRIES} within 5% "
                f"({min(ratios):.3f} to {max(ratios):.3f}); "
                f"{sum(speed.unsteady for speed in speeds)} flagged"
            )
    finally:
        busy.kill()
        busy.wait()


if __name__ == "__main__":
    main()
