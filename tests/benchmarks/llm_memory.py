"""The peak memory and CPU time of a whole `llm_q4` run, on Llamas of random bfloat16 weights.

    python -m tests.benchmarks.llm_memory TEXT_FOLDER [--layers 11 22]

With 22 layers the model has the blocks of TinyLlama, and 1.07 billion weights. Its tokenizer is
that of SmolLM2. The peak is that of the largest process, which may be
llama.cpp's if that is on the PATH.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 49152}
HEADS = {"num_attention_heads": 32, "num_key_value_heads": 4}
FEW_TOKENS = (
    *("data.length=32", "data.batch_size=2", "calibration.batches=8"),
    *("trainer.limit_val_batches=1", "trainer.limit_test_batches=2"),
)


def save_llama(folder, layers):
    """Write a shard for each tensor. Those of one shape have the same random values."""
    import torch
    import transformers
    from safetensors.torch import save_file

    config = transformers.LlamaConfig(num_hidden_layers=int(layers), **SIZES, **HEADS)
    config.update({"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True})
    config.dtype = torch.bfloat16
    with torch.device("meta"):
        shapes = dict(transformers.LlamaForCausalLM(config).named_parameters())
    torch.manual_seed(0)
    values = {}
    for shape in dict.fromkeys(empty.shape for empty in shapes.values()):
        values[shape] = (0.02 * torch.randn(shape) + (len(shape) == 1)).bfloat16()
    files = {key: f"{key}.safetensors" for key in shapes}
    for key, file in files.items():
        save_file({key: values[shapes[key].shape]}, Path(folder, file), {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def measured(*words):
    """Run the command. Return its CPU seconds and its peak of resident memory, in bytes."""
    process = subprocess.Popen([sys.executable, "-m", "runner", *words], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--layers", nargs="+", type=int, default=[11, 22])
    options = parser.parse_args()
    print("| Layers | Weights in bfloat16 | GGUF | CPU time | Peak memory |\n" + "|---" * 5 + "|")
    for layers in options.layers:
        with tempfile.TemporaryDirectory() as model, tempfile.TemporaryDirectory() as root:
            saving = f"from {__spec__.name} import save_llama; save_llama({model!r}, {layers})"
            subprocess.run([sys.executable, "-c", saving], check=True)
            seconds, peak = measured(
                *("model=hf", f"model.name={model}", "data=text", f"data.path={options.text}"),
                *("optimization=llm_q4", "exporters=[gguf]", f"output_root={root}", *FEW_TOKENS),
            )
            result = json.loads(next(Path(root).glob("*/result.json")).read_text())
        sizes = (result["baseline"]["bytes"], result["exports"]["gguf"]["bytes"])
        cells = [layers, *(f"{size / 1e6:,.0f} MB" for size in sizes), f"{seconds:.0f} s"]
        print("| " + " | ".join(map(str, [*cells, f"{peak / 1e9:.2f} GB"])) + " |", flush=True)


if __name__ == "__main__":
    main()
