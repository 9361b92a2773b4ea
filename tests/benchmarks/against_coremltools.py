"""Post-training quantization and palettization of one Fashion-MNIST `cnn`, ours and coremltools'.

python -m tests.benchmarks.against_coremltools [--weights STATE_DICT] [--split val]

Without --weights it first trains the model for five epochs. Needs `pip install coremltools`.
"""

import argparse
import copy
import logging
import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

import runner
from runner.compression.format.file import float_bytes
from runner.workload.weights import load_weights
from runner_plugins.data.fashion_mnist import FashionMNIST
from runner_plugins.models.cnn import CNN


def train(model, data, epochs=5, batch=128):
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01)
    steps = epochs * -(-len(data) // batch)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=steps)
    for _ in range(epochs):
        for indices in torch.randperm(len(data)).split(batch):
            x, y = data.fetch(indices)
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()


@torch.no_grad()
def accuracy(model, data):
    batches = map(data.fetch, torch.arange(len(data)).split(250))
    return 100 * sum(int((model(x).argmax(1) == y).sum()) for x, y in batches) / len(data)


def timed(compress, model):
    """The result, and the least of three times in milliseconds."""
    times = []
    for _ in range(3):
        fresh = copy.deepcopy(model)
        start = time.perf_counter()
        result = compress(fresh)
        times.append(1000 * (time.perf_counter() - start))
    return result, min(times)


def cases():
    """A label, our rule, and coremltools' function for the same bits and granularity."""
    from coremltools.optimize.torch import palettization, quantization

    def quantize(model, **settings):
        config = quantization.PostTrainingQuantizerConfig.from_dict({"global_config": settings})
        return quantization.PostTrainingQuantizer(model, config).compress(inplace=True)

    def palettize(model, **settings):
        config = palettization.PostTrainingPalettizerConfig.from_dict({"global_config": settings})
        return palettization.PostTrainingPalettizer(model, config).compress(inplace=True)

    for bits in (8, 4):
        for scheme in ("symmetric", "affine"):
            ours = {"quantize": {"bits": bits, "symmetric": scheme == "symmetric"}}
            theirs = partial(quantize, weight_dtype=f"int{bits}", quantization_scheme=scheme)
            yield f"quantize, {bits} bits, {scheme}", ours, theirs
    for bits in (8, 6, 4, 3, 2):
        yield (
            f"palettize, {bits} bits",
            {"palettize": {"bits": bits}},
            partial(palettize, n_bits=bits),
        )


def error(model, original):
    """The squared error of all weights, relative to their size."""
    pairs = list(zip(model.parameters(), original.parameters(), strict=True))
    return sum((a - b).square().sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--weights")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    options = parser.parse_args()
    os.environ["TQDM_DISABLE"] = "1"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    splits = FashionMNIST().load()
    data, build = getattr(splits, options.split), partial(CNN, splits.info.input_shape, 10)
    model = build()
    if options.weights:
        load_weights(model, options.weights)
    else:
        train(model, splits.train)
    print(f"Float: {accuracy(model.eval(), data):.2f}%. Each pair is ours / coremltools'.\n")
    print("| Method | Accuracy, % | Weight error, ours over theirs | ms | Our file is smaller by |")
    print("|---|---|---|---|---|")
    for label, rule, peer in cases():
        ours, our_time = timed(partial(runner.compress, config={"global_config": rule}), model)
        theirs, their_time = timed(peer, model)
        with tempfile.TemporaryDirectory() as folder:
            runner.save(ours, path := Path(folder) / "model.safetensors")
            ours, ratio = (
                runner.load(path, build()).eval(),
                float_bytes(model) / path.stat().st_size,
            )
        print(
            f"| {label} | {accuracy(ours, data):.2f} / {accuracy(theirs, data):.2f} | "
            f"{error(ours, model) / error(theirs, model):.3f} | "
            f"{our_time:.0f} / {their_time:.0f} | {ratio:.1f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
