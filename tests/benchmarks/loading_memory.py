"""Peak memory of loading a 4-bit language model for `cpu` mode and running it once. Linux only.

python -m tests.benchmarks.loading_memory [FILE]

It downloads SmolLM2-135M-Instruct, and rounds it with `int4_round` into FILE unless that exists.
Each way of loading runs in a fresh process, and counts from its memory after the imports.
"""

import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from importlib.resources import files
from pathlib import Path

import torch
from transformers import AutoConfig, LlamaForCausalLM

from runner import OptimizationConfig, change_mode, compress, load, save

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64


def make_file(path):
    model = LlamaForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    recipe = OptimizationConfig.from_yaml(files("runner_conf") / "optimization/int4_round.yaml")
    save(compress(model, recipe), path)


def resident_bytes(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", status)[1])


def measure(path, config, device):
    """Return the peaks after loading and after a forward pass, and that pass's top tokens."""
    start = resident_bytes("VmRSS")
    with torch.device(device):
        model = LlamaForCausalLM(config)
    with change_mode("cpu"):
        load(path, model).eval()
    loaded = resident_bytes("VmHWM") - start
    with torch.no_grad():
        logits = model(torch.arange(1000, 1000 + TOKENS)[None]).logits
    return loaded, resident_bytes("VmHWM") - start, logits.argmax(-1).tolist()


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(path):
    if not path.exists():
        make_file(path)
    size = path.stat().st_size
    config = AutoConfig.from_pretrained(NAME)
    print(f"The file has {size / 1e6:.1f} MB.\n")
    print(f"| Instance | Peak MB, loading | With {TOKENS} tokens | Times the file |")
    print("|---|---|---|---|")
    answers = []
    for device in ("meta", "cpu"):
        loaded, peak, tokens = in_fresh_process(measure, path, config, device)
        answers.append(tokens)
        print(f"| on {device} | {loaded / 1e6:.0f} | {peak / 1e6:.0f} | {peak / size:.2f} |")
    assert answers[0] == answers[1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1] if sys.argv[1:] else f"{folder}/model.safetensors"))
