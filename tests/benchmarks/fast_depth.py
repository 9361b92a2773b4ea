"""How the CPU time of the search for speed grows with a model's depth.

python -m tests.benchmarks.fast_depth [LAYERS ...]

The model is `mlp` on digits, with hidden layers of 256. It is searched for twice the speed, without
fine-tuning. The number of recipes that a search tries varies, so it is shown too.
"""

import json
import sys
import tempfile
import time

import runner


def main():
    print("| Hidden layers | Search, CPU seconds | Recipes tried |\n|---|---|---|")
    # The first search pays for the imports, and is not shown.
    for turn, layers in enumerate([1, *map(int, sys.argv[1:] or [4, 8, 16])]):
        with tempfile.TemporaryDirectory() as root:
            words = ("model=mlp", f"model.hidden={[256] * layers}", "trainer.max_epochs=3")
            search = ("optimization=fast", "optimization.finetune.epochs=0")
            budget = "optimization.min_speedup=2" if turn else "optimization.max_drop=0.5"
            quiet = (f"output_root={root}", "callbacks=[]", "runtime.mode=default")
            job = runner.Runner(runner.compose([*words, *search, budget, *quiet]))
            job.train()
            started = time.process_time()
            job.optimize()
            seconds = time.process_time() - started
            record = json.loads((job.directory / "optimization/search.json").read_text())
        if turn:
            print(f"| {layers} | {seconds:.0f} | {len(record['curve'])} |", flush=True)


if __name__ == "__main__":
    main()
