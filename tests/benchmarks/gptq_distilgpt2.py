"""distilgpt2 on The Devil's Dictionary: GPTQ against plain rounding, file size and peak memory.

python -m tests.benchmarks.gptq_distilgpt2 [--split val] [--windows N] [--bits 4 3]

Every recipe has asymmetric groups of 32 and is scored from its reloaded file. Calibration uses
the training part of the text only. Each recipe runs in a process of its own, for its peak memory.
"""

import argparse
import math
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.nn import functional

import runner
from runner.compression.format.file import float_bytes
from runner_plugins.data.text import Text
from runner_plugins.models.hugging_face import causal_lm

NAME, TEXT = "distilbert/distilgpt2", "/usr/share/dictd/devil.dict.dz"
BATCH, CALIBRATION_BATCHES = 4, 16


def recipe(bits, algorithm):
    settings = {"bits": bits, "group_size": 32, "symmetric": False, "algorithm": algorithm}
    int8 = {"quantize": {"bits": 8}}
    return {
        "global_config": {"quantize": settings},
        "module_type_configs": {"Embedding": int8},
        "module_name_configs": {"lm_head": int8},
    }


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def compress(config, batches, path):
    """Seconds to compress, and the peak memory above the imports, model and saving included."""
    from transformers import GPT2LMHeadModel  # noqa: F401

    from runner.compression import lifecycle
    from runner.compression.format import file

    imports = peak_bytes()
    model = causal_lm(NAME)
    start = time.perf_counter()
    lifecycle.compress(model, config, [torch.tensor(batch) for batch in batches])
    seconds = time.perf_counter() - start
    file.save(model, path)
    return seconds, peak_bytes() - imports


@torch.no_grad()
def perplexity(model, tokens, targets):
    total = sum(
        functional.cross_entropy(model.eval()(x).logits.flatten(0, 1), y.flatten(), reduction="sum")
        for x, y in zip(tokens.split(BATCH), targets.split(BATCH), strict=True)
    )
    return math.exp(total / targets.numel())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--windows", type=int, help="score only this many windows of 128 tokens")
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3])
    options = parser.parse_args()
    splits = Text(path=TEXT, pretrained=NAME).load()
    scored = getattr(splits, options.split)
    scored = scored.fetch(torch.arange(len(scored))[: options.windows])
    chosen = torch.randperm(len(splits.train), generator=torch.Generator().manual_seed(0))
    batches = splits.train.fetch(chosen[: BATCH * CALIBRATION_BATCHES])[0].split(BATCH)
    batches = [batch.tolist() for batch in batches]
    model = causal_lm(NAME)
    base, size = perplexity(model, *scored), float_bytes(model)
    del model
    print(
        "| Recipe | Perplexity | Of rounding's rise, removed | Smaller | Peak / float | Seconds |"
    )
    print("|---|---|---|---|---|---|")
    print(f"| float, {size / 1e6:.0f} MB | {base:.2f} | | | | |", flush=True)
    # A forked child starts from the small server process, so its peak is its own.
    context = multiprocessing.get_context("forkserver")
    for bits in options.bits:
        scores = {}
        for algorithm in ("round", "gptq"):
            with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool:
                path = Path(folder) / "model.safetensors"
                seconds, peak = pool.submit(
                    compress, recipe(bits, algorithm), batches, path
                ).result()
                scores[algorithm] = perplexity(runner.load(path, causal_lm(NAME)), *scored)
                removed = (scores["round"] - scores[algorithm]) / (scores["round"] - base)
                print(
                    f"| {bits} bits, {algorithm} | {scores[algorithm]:.2f} | {removed:.0%} | "
                    f"{size / path.stat().st_size:.2f}x | {peak / size:.2f} | {seconds:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
