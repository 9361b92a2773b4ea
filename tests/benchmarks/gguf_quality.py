"""Our GGUF files of SmolLM2 against llama.cpp's own, by `llama-perplexity --kl-divergence`.

    python -m tests.benchmarks.gguf_quality FOLDER TRAIN.txt --texts TEXT ... --ours FILE ...

llama.cpp's files are made from the float model, with an importance matrix from as many tokens of
TRAIN.txt as a run calibrates on. Each text is scored on 12 windows of 256 tokens. FOLDER
keeps the peers' files and the float model's logits for the next call.
"""

import argparse
import re
import subprocess
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = ("IQ4_NL", "Q4_K_M")
WINDOWS = ("-c", 256, "--chunks", 12, "-t", 1)


def llama(program, *words):
    command = [f"llama-{program}", *map(str, words)]
    ended = subprocess.run(command, capture_output=True, check=True, text=True, errors="replace")
    return ended.stdout + ended.stderr


def save_float(path):
    import torch

    import runner
    from runner_plugins.models.hf.model import load

    runner.export(load(MODEL), torch.arange(100, 108)[None], path)


def peer_files(folder, train):
    whole, matrix = folder / "float.gguf", folder / "importance.gguf"
    if not whole.exists():
        save_float(whole)
    if not matrix.exists():
        llama("imatrix", "-m", whole, "-f", train, "-o", matrix, "-c", 512, "--chunks", 16, "-t", 1)
    files = [folder / f"{name}.gguf" for name in PEERS]
    for file in files:
        if not file.exists():
            llama("quantize", "--imatrix", matrix, whole, file, file.stem, 1)
    return whole, files


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("train")
    parser.add_argument("--texts", nargs="+", type=Path, required=True)
    parser.add_argument("--ours", nargs="*", type=Path, default=[])
    parser.add_argument("--only-ours", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    whole, peers = peer_files(options.folder, options.train)

    print("| Text | File | MB | KL divergence | Perplexity |\n" + "|---" * 5 + "|")
    for text in options.texts:
        base = ("--kl-divergence-base", options.folder / f"{text.stem}.logits")
        if not base[1].exists():
            llama("perplexity", "-m", whole, "-f", text, *WINDOWS, *base)
        for file in [*options.ours, *([] if options.only_ours else peers)]:
            printed = llama("perplexity", "-m", file, *WINDOWS, *base, "--kl-divergence")
            divergence = re.search(r"Mean\s+KLD:\s+(\S+)", printed)[1]
            perplexity = re.search(r"Mean PPL\(Q\)\s+:\s+(\S+)", printed)[1]
            size = file.stat().st_size / 1e6
            print(
                f"| {text.name} | {file} | {size:.1f} | {divergence} | {perplexity} |", flush=True
            )


if __name__ == "__main__":
    main()
