"""A sweep of eight post-training recipes against the same jobs one by one in empty output roots.

Run: python -m tests.benchmarks.sweep_speed [--alone N] [OVERRIDE ...]

In full it trains Fashion-MNIST `cnn` for 5 epochs nine times. With `--alone N` only N of the jobs
run alone, and the table says that the total is an estimate. Overrides go to every job.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECIPES = {
    "q8_static": "quantize: {bits: 8, activation_bits: 8}",
    "q4": "quantize: {bits: 4, group_size: 32}",
    "palette4": "palettize: {bits: 4}",
    "prune50": "prune: {sparsity: 0.5}",
    "q8": "quantize: {bits: 8}",
    "q4_gptq": "quantize: {bits: 4, group_size: 32, algorithm: gptq}",
    "palette6": "palettize: {bits: 6}",
    "prune50_q8": "prune: {sparsity: 0.5}, quantize: {bits: 8}",
}
JOB = ("data=fashion_mnist", "model=cnn", "trainer.max_epochs=5")


def seconds(*arguments: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "runner", *arguments], stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--alone", type=int, default=len(RECIPES), choices=range(1, 9))
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        (home / "conf/optimization").mkdir(parents=True)
        for name, rule in RECIPES.items():
            (home / f"conf/optimization/{name}.yaml").write_text(f"global_config: {{{rule}}}")
        job = ("--config-dir", str(home / "conf"), *JOB, *args.overrides)
        grid = ("-m", *job, f"optimization={','.join(RECIPES)}", f"output_root={home / 'sweep'}")
        sweep, repeat = seconds(*grid), seconds(*grid)
        alone, same = [], 0
        for name in list(RECIPES)[: args.alone]:
            alone.append(seconds(*job, f"optimization={name}", f"output_root={home / name}"))
            [file] = (home / name).glob("*/model.safetensors")
            twin = home / "sweep" / file.relative_to(home / name)
            same += file.read_bytes() == twin.read_bytes()
    total = sum(alone) / len(alone) * len(RECIPES)
    how = "" if len(alone) == len(RECIPES) else f" (estimated from {len(alone)})"
    print(f"Jobs: {' '.join([*JOB, *args.overrides])}\n\n| What | Figure | Target |\n|---|---|---|")
    print(f"| Eight jobs one by one{how} | {total:.0f} s | |")
    print(f"| The sweep | {sweep:.0f} s, {total / sweep:.1f} times as fast | 4 times |")
    print(f"| Its repeat, with start and report | {repeat / len(RECIPES):.2f} s a job | 0.3 s |")
    print(f"| Packed files that are the same both ways | {same} of {len(alone)} | all |")


if __name__ == "__main__":
    main()
