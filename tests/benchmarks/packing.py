"""Saving and loading 100 million weights: this checkout against another install of the package.

python -m tests.benchmarks.packing OTHER_VENV/bin/python

The other install makes each file. The two then take turns to load it and save it again, each in a
process of its own with one thread. The lowest CPU time counts, so other programs matter little.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import runner

LAYERS = 25
WIDTH = 2000
TURNS = 3
RECIPES = {
    "int8": {"quantize": {"bits": 8}},
    "int4": {"quantize": {"bits": 4}},
    "pruned int4": {"prune": {"sparsity": 0.7}, "quantize": {"bits": 4}},
}


def network():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def make(recipe, file):
    """Rows and columns differ in size, as trained ones do, so masks take their slowest form."""
    torch.manual_seed(0)
    model = network()
    for layer in model:
        spread = (torch.rand(WIDTH, 1) + 0.2) * (torch.rand(WIDTH) + 0.2)
        layer.weight.data = 0.02 * spread * torch.randn(WIDTH, WIDTH)
    config = runner.OptimizationConfig.from_dict({"global_config": RECIPES[recipe]})
    runner.save(runner.compress(model, config), file)


def load_and_save(file, copy):
    model = network()
    load, save = runner.load, runner.save  # the imports are not timed
    started = time.process_time()
    model = load(file, model)
    loaded = time.process_time()
    save(model, copy)
    print(json.dumps({"load": loaded - started, "save": time.process_time() - loaded}))


def call(python, function, *arguments):
    command = [python, "-I", "-B", __file__, function.__name__, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def compare(recipe, other_python, folder):
    pythons = {"this": sys.executable, "other": other_python}
    call(other_python, make, recipe, folder / "made")
    turns = {name: [] for name in pythons}
    for _ in range(TURNS):
        for name, python in pythons.items():
            output = call(python, load_and_save, folder / "made", folder / name)
            turns[name].append(json.loads(output))
    for step in ("save", "load"):
        this, other = (min(turn[step] for turn in turns[name]) for name in pythons)
        print(f"{recipe}: {step} {this:.2f} s against {other:.2f} s, {this / other:.2f}x as long")
    this, other = ((folder / name).read_bytes() for name in pythons)
    print(f"{recipe}: {len(this):,} bytes against {len(other):,}; identical: {this == other}")


if __name__ == "__main__":
    workers = {"make": make, "load_and_save": load_and_save}
    if sys.argv[1] in workers:
        torch.set_num_threads(1)
        workers[sys.argv[1]](*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            for recipe in RECIPES:
                compare(recipe, sys.argv[1], Path(scratch))
