"""How fast SmolLM2 generates in 4-bit ONNX after 512 tokens, against float torch with its cache.

    python -m tests.benchmarks.onnx_generating FILE.onnx

The file is made if it is not there, on the grids of `llm_q4`, by rounding. The two take turns on
one thread, and are timed by CPU time.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

import runner
from runner_plugins.exporters.onnx import OnnxExporter
from runner_plugins.models.hf.model import load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512
ROUNDS = 20
STEPS = 4
EIGHT_BITS = {"quantize": {"bits": 8, "group_size": 32, "grid": "signed"}}
RECIPE = {
    "global_config": {"quantize": {"bits": 4, "group_size": 32, "grid": "iq4_nl"}},
    "module_type_configs": {"Embedding": EIGHT_BITS},
    "module_name_configs": {"lm_head": EIGHT_BITS},
}


def seconds_a_step(step):
    start = time.thread_time()
    for _ in range(STEPS):
        step()
    return (time.thread_time() - start) / STEPS


def main(path):
    torch.set_num_threads(1)
    prompt = torch.arange(100, 100 + CONTEXT)[None]
    if not path.exists():
        model = load(MODEL)
        runner.compress(model, RECIPE)
        runner.export(model, prompt[:, :16], path)

    exporter = OnnxExporter()
    decode = exporter.decoder(exporter.open(path, 1))(None)
    decode(prompt[0].tolist(), 0)
    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    with torch.inference_mode():
        cache = peer(prompt, use_cache=True, logits_to_keep=1).past_key_values

        def in_torch():
            peer(prompt[:, :1], past_key_values=cache)
            cache.crop(-1)

        steps = (in_torch, lambda: decode([100], CONTEXT))
        rounds = [[seconds_a_step(step) for step in steps] for _ in range(ROUNDS)]
    theirs, ours = (1 / statistics.median(times) for times in zip(*rounds, strict=True))
    low, middle, high = statistics.quantiles(slow / fast for slow, fast in rounds)
    print(f"Tokens a second: {ours:.1f} in ONNX, {theirs:.1f} in float torch.")
    print(f"{middle:.2f} times as fast, with quartiles of {low:.2f} and {high:.2f}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
