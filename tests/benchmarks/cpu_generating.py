"""SmolLM2 in `cpu` mode against float torch and llama.cpp: reading a prompt, and generating.

    python -m tests.benchmarks.cpu_generating FOLDER TEXT

FOLDER keeps the packed and the GGUF files, which are made by rounding, for the next call. The first
tokens of TEXT are the prompt, and the next ones give the KL divergence from the float model. All
take turns on one thread, and the median counts. `llama-bench` is run if it is on the PATH; it
must be built for this CPU.
"""

import copy
import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from torch import nn

import runner
from runner.compression.runtime.timing import time_call
from runner_plugins.models.hf.cache import TorchDecoder
from runner_plugins.models.hf.model import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = 128
ROUNDS = 7
STEPS = 10
TOKEN_INPUTS = {"activation_bits": 8, "dynamic": "token"}
VARIANTS = {
    "Q4_0, 8-bit inputs": ("signed", TOKEN_INPUTS),
    "Q4_0": ("signed", {}),
    "IQ4_NL, 8-bit inputs": ("iq4_nl", TOKEN_INPUTS),
    "IQ4_NL": ("iq4_nl", {}),
}


def recipe(grid, inputs):
    eight_bits = {"quantize": {"bits": 8, "group_size": 32, "grid": "signed", **inputs}}
    return {
        "global_config": {"quantize": {"bits": 4, "group_size": 32, "grid": grid, **inputs}},
        "module_type_configs": {"Embedding": eight_bits},
        "module_name_configs": {"lm_head": eight_bits},
    }


def in_cpu_mode(folder, name, grid, inputs):
    packed = folder / f"{name}.safetensors"
    if not packed.exists():
        model = runner.compress(load(MODEL), recipe(grid, inputs))
        if not inputs:
            runner.export(model, torch.arange(100, 108)[None], folder / f"{name}.gguf")
        runner.save(model, packed)
    with runner.change_mode("cpu"):
        return runner.load(packed, load(MODEL)).eval()


def without_products(model):
    """A twin whose linear layers cost nothing: no kernel can make the model faster than this."""
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if isinstance(layer, nn.Linear):
            zeros = torch.zeros(1, PROMPT, layer.out_features)
            by_length = {PROMPT: zeros, 1: zeros[:, :1]}
            layer.forward = lambda x, by_length=by_length: by_length[x.shape[1]]
    return twin


def torch_seconds(model, prompt):
    """The time of the prompt, and of one token after it."""
    decode = TorchDecoder(model, None)
    reading = time_call(lambda: decode(prompt, 0))
    steps = [time_call(lambda: decode(prompt[:1], PROMPT)) for _ in range(STEPS)]
    return reading, statistics.mean(steps)


def llama_seconds(file):
    def seconds(options):
        command = ["llama-bench", "-m", file, *f"-t 1 -r 1 -o json {options}".split()]
        (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        return result["avg_ns"] / 1e9

    return seconds(f"-p {PROMPT} -n 0"), seconds(f"-p 0 -n {STEPS} -d {PROMPT}") / STEPS


def log_probabilities(model, tokens):
    return model(input_ids=torch.tensor(tokens).view(2, -1))["logits"].log_softmax(-1)


def main(folder, text):
    torch.set_num_threads(1)
    folder.mkdir(exist_ok=True)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text.read_text()[:8000]).input_ids
    prompt, scored = tokens[:PROMPT], tokens[PROMPT : PROMPT + 512]
    ours = {name: in_cpu_mode(folder, name, *variant) for name, variant in VARIANTS.items()}
    plain = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    models = {"float torch": plain, **ours, "no linear layers": without_products(plain)}
    files = sorted(folder.glob("*.gguf")) if shutil.which("llama-bench") else []

    with torch.inference_mode():
        exact = log_probabilities(plain, scored)
        divergences = {}
        for name, model in ours.items():
            terms = exact.exp() * (exact - log_probabilities(model, scored))
            divergences[name] = f"{terms.sum(-1).mean():.3f}"
        rounds = [
            {name: torch_seconds(model, prompt) for name, model in models.items()}
            | {f"llama.cpp, {file.stem}": llama_seconds(file) for file in files}
            for _ in range(ROUNDS)
        ]

    times = {name: torch.tensor([turns[name] for turns in rounds]) for name in rounds[0]}
    print("| Model | Prompt, tokens a second | Times float | Generating | Times float | KL |")
    print("|---" * 6 + "|")
    for name, seconds in times.items():
        rates = torch.tensor([PROMPT, 1]) / seconds.quantile(0.5, dim=0)
        gains = (times["float torch"] / seconds).quantile(0.5, dim=0)
        cells = [f"{rate:.1f} | {gain:.2f}" for rate, gain in zip(rates, gains, strict=True)]
        print(f"| {name} | {' | '.join(cells)} | {divergences.get(name, '')} |")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
