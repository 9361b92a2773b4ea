"""Whole models in CPU and INFERENCE_AUTO mode, on one thread.

python -m tests.benchmarks.kernel_models [binary_cnn] [auto] [distilgpt2]

distilgpt2 needs the `hf` extra and that model.
"""

import copy
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn

import runner
from runner.compression.runtime.convert import kernel_report
from runner_plugins.exporters.onnx import OnnxExporter
from runner_plugins.kernels import native
from runner_plugins.models.binary_cnn import binary_cnn
from runner_plugins.models.cnn import CNN
from runner_plugins.models.mlp import MLP
from tests.benchmarks.kernel_layers import BINARY, INT4, INT8, SPARSE, best_ms, session
from tests.plugins.kernels.memory import held_bytes

IMAGE = (1, 28, 28)
BINARY_CNN = {"global_config": BINARY, "module_name_configs": {"conv1": None, "head": None}}
NEW_TOKENS = 32


def binary_network():
    twin, x = binary_cnn(IMAGE, 10).eval(), torch.randn(64, *IMAGE)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "float.onnx")
        OnnxExporter().export(twin, x, [], path)
        peer = session(path.read_bytes(), x)
    model = runner.convert(runner.compress(copy.deepcopy(twin), BINARY_CNN), "cpu")
    ms = best_ms({"peer": peer, "ours": lambda: model(x)})
    print("| Model | Float onnxruntime, ms | CPU mode, ms | Ratio |\n|---|---|---|---|")
    print(
        f"| binary_cnn, batch 64, {native.isa()} | {ms['peer']:.1f} | {ms['ours']:.1f} "
        f"| {ms['peer'] / ms['ours']:.2f} |\n"
    )


def automatic():
    print("| Model | Batch | Kernels chosen | Timing, s | Default, ms | Auto over default |")
    print("|---|---|---|---|---|---|")
    int4, int8, sparse = ({"global_config": recipe} for recipe in (INT4, INT8, SPARSE))
    encoder = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    tiny = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))
    for name, model, recipe, shape in [
        ("two layers of 16, int4", tiny, int4, (16,)),
        ("mlp, int4", MLP(IMAGE, 10), int4, IMAGE),
        ("mlp, 90% sparse", MLP(IMAGE, 10), sparse, IMAGE),
        ("cnn, int8", CNN(IMAGE, 10), int8, IMAGE),
        ("binary_cnn", binary_cnn(IMAGE, 10), BINARY_CNN, IMAGE),
        ("encoder layer, int4", encoder, int4, (16, 128)),
    ]:
        default = runner.compress(model.eval(), recipe, [torch.randn(8, *shape)])
        for batch in (1, 64):
            x, auto = torch.randn(batch, *shape), copy.deepcopy(default)
            start = time.perf_counter()
            runner.convert(auto, "inference_auto", example=x)
            seconds = time.perf_counter() - start
            runs = {"default": lambda m=default, x=x: m(x), "auto": lambda m=auto, x=x: m(x)}
            ms = best_ms(runs, rounds=200 if batch == 1 else 5)
            chosen = Counter(choice.kernel or "none" for choice in kernel_report(auto).values())
            print(
                f"| {name} | {batch} | {', '.join(f'{n} {k}' for k, n in chosen.items())} "
                f"| {seconds:.2f} | {ms['default']:.3f} | {ms['auto'] / ms['default']:.2f} |",
                flush=True,
            )
    print()


def generation():
    from transformers import AutoModelForCausalLM

    plain = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    int8 = {"quantize": {"bits": 8}}
    named = dict.fromkeys(["transformer.wte", "transformer.wpe", "lm_head"], int8)
    recipe = {"global_config": INT4, "module_name_configs": named}
    small = runner.convert(runner.compress(copy.deepcopy(plain), recipe), "cpu")
    prompt = torch.arange(1000, 1008)[None]
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}
    models = {"float torch": plain, "4 bits, int8 embedding, CPU mode": small}
    runs = {
        name: lambda m=model: m.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        for name, model in models.items()
    }
    ms = best_ms(runs, rounds=2)
    print("| distilgpt2 | Tokens a second | Times float | Tensors held, MB |\n|---|---|---|---|")
    for name, model in models.items():
        print(
            f"| {name} | {1e3 * NEW_TOKENS / ms[name]:.1f} | {ms['float torch'] / ms[name]:.2f} "
            f"| {held_bytes(model) / 1e6:.0f} |"
        )


@torch.no_grad()
def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sections = {"binary_cnn": binary_network, "auto": automatic, "distilgpt2": generation}
    for name in sys.argv[1:] or sections:
        sections[name]()


if __name__ == "__main__":
    main()
