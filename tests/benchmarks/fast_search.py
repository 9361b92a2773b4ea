"""`optimization=fast` on the Fashion-MNIST `cnn`, against Torch-Pruning and a narrow network.

    pip install torch-pruning
    python -m tests.benchmarks.fast_search [--seeds 0 1 2] [--output-root DIR]

Each seed is searched twice: for 3 times the speed without training, and for 4 times with three
epochs. Torch-Pruning's magnitude pruner narrows all layers alike, to multiples of 8; it gets the
ratio whose file is nearest to our speed. It and the narrow network, which has our
widths and fresh weights, are trained as the float model was. Times are CPU seconds. An output root
keeps the baselines, but also the measurements: a second search there costs next to nothing.
"""

import argparse
import copy
import logging
import math
import tempfile
import time
from pathlib import Path

import torch
import torch_pruning

import runner
from runner.compression.runtime import speedup
from runner.pipeline.stages.train import train
from runner.workload.lightning.quiet import isolate_lightning
from runner_plugins.exporters.onnx import OnnxExporter

EPOCHS = 3
LAYERS = ("conv1", "conv2", "conv3", "fc")
WIDTHS = (32, 64, 128, 256)
RATIOS = (0.5, 0.55, 0.625, 0.7, 0.75)
IMAGE = torch.rand(2, 1, 28, 28)


def job(root, seed, widths, *words):
    *channels, hidden = widths
    shared = ("data=fashion_mnist", f"trainer.max_epochs={EPOCHS}", "runtime.mode=default")
    shape = (f"model.channels={channels}".replace(" ", ""), f"model.hidden={hidden}")
    where = (f"output_root={root}", f"seed={seed}", "callbacks=[]")
    return runner.Runner(runner.compose([*shared, *shape, *where, *words]))


def widths_of(model):
    return tuple(len(model.get_submodule(name).weight) for name in LAYERS)


def timed(work):
    started = time.process_time()
    return work(), time.process_time() - started


class Races:
    """Races ONNX files against the float one. Equal widths are exported once."""

    def __init__(self, folder):
        self._folder, self._exporter, self._runs = Path(folder), OnnxExporter(), {}

    def bound(self, path):
        return self._exporter.bind(self._exporter.open(path, 1), IMAGE[:1])

    def of_model(self, model):
        widths = widths_of(model)
        if widths not in self._runs:
            path = self._folder / f"{widths}.onnx"
            self._exporter.export(model, IMAGE, [], path)
            self._runs[widths] = self.bound(path)
        return self._runs[widths]

    def speedup(self, run):
        runs = {"float": self._runs[WIDTHS], "other": run}
        return speedup.compare(runs, ["float"], 1, seconds=0.5).speeds["other"].speedup


def by_magnitude(model, races, our_speedup):
    found = []
    for ratio in RATIOS:
        pruned = copy.deepcopy(model)
        torch_pruning.pruner.MagnitudePruner(
            pruned,
            IMAGE,
            importance=torch_pruning.importance.MagnitudeImportance(p=2),
            pruning_ratio=ratio,
            round_to=8,
            ignored_layers=[pruned.head],
        ).step()
        found.append((pruned, races.speedup(races.of_model(pruned))))
        if found[-1][1] >= our_speedup:
            break
    return min(found, key=lambda entry: abs(math.log(entry[1] / our_speedup)))


def trained_score(root, seed, widths, *words):
    peer = job(root, seed, widths, "optimization=none", "exporter=none", *words)
    peer.train()
    return peer.test()["score"]


def rows(root, seed, races):
    plain = job(root, seed, WIDTHS, "optimization=none", "exporter=none")
    plain.train()
    context = plain._context
    with plain._claimed():
        model = context.workload.models.load(train(context.run, context.fitter)[0]).eval()
    _, pass_seconds = timed(lambda: context.scorer.validation_score(model))
    races.of_model(model)
    yield "float", WIDTHS, 1, context.scorer.metrics(model, "test")["score"], ""

    for least, epochs in ((3, 0), (4, EPOCHS)):
        words = ["optimization=fast", f"optimization.min_speedup={least}"]
        ours = job(root, seed, WIDTHS, *words, f"optimization.finetune.epochs={epochs}")
        ours.train()
        slim, seconds = timed(ours.optimize)
        file = ours._run_all().exports["onnx"]
        cost = f"{seconds:.0f} s = {seconds / pass_seconds:.0f} passes"
        yield f"fast, {epochs} epochs", widths_of(slim), file.speedup, file.score, cost

        pruned, speed = by_magnitude(model, races, file.speedup)
        score = context.scorer.metrics(pruned, "test")["score"]
        if epochs:
            weights = Path(root, f"pruned{seed}.pt")
            torch.save(pruned.state_dict(), weights)
            score = trained_score(root, seed, widths_of(pruned), f"weights={weights}")
        yield f"Torch-Pruning, {epochs} epochs", widths_of(pruned), speed, score, ""
    score = trained_score(root, seed, widths_of(slim))
    yield f"from scratch, {EPOCHS} epochs", widths_of(slim), file.speedup, score, ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output-root")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    logging.basicConfig(level="ERROR", format="%(asctime)s %(message)s")
    logging.getLogger("runner").setLevel("DEBUG" if options.verbose else "ERROR")
    print("| Seed | Network | Widths | Speed | Test accuracy | Search |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch, isolate_lightning():
        races = Races(scratch)
        for seed in options.seeds:
            for name, widths, speed, score, cost in rows(
                options.output_root or scratch, seed, races
            ):
                cells = [seed, name, widths, f"{speed:.2f}", f"{score:.2%}", cost]
                print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()
