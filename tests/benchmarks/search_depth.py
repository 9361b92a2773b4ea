"""How the CPU time of a search grows with a model's depth.

python -m tests.benchmarks.search_depth auto|fast LAYERS ...

The model is `mlp` on digits, with hidden layers of one width. There is no fine-tuning. The number
of recipes that a search tries varies, so it is shown too.
"""

import json
import sys
import tempfile
import time

import runner

SEARCHES = {
    "auto": (64, ("optimization=auto", "exporter=none"), "optimization.max_drop=0.02"),
    "fast": (
        256,
        ("optimization=fast", "optimization.finetune.epochs=0"),
        "optimization.min_speedup=2",
    ),
}


def main(name, *depths):
    width, search, own_budget = SEARCHES[name]
    print("| Modules | Search, CPU seconds | For each module | Recipes tried |\n|---|---|---|---|")
    # The first search pays for the imports, and is not shown.
    for turn, layers in enumerate([1, *map(int, depths)]):
        with tempfile.TemporaryDirectory() as root:
            words = ("model=mlp", f"model.hidden={[width] * layers}", "trainer.max_epochs=3")
            budget = own_budget if turn else "optimization.max_drop=0.5"
            quiet = (f"output_root={root}", "callbacks=[]", "runtime.mode=default")
            job = runner.Runner(runner.compose([*words, *search, budget, *quiet]))
            job.train()
            started = time.process_time()
            job.optimize()
            seconds = time.process_time() - started
            record = json.loads((job.directory / "optimization/search.json").read_text())
        if turn:
            modules, recipes = layers + 1, len(record["curve"])
            print(
                f"| {modules} | {seconds:.0f} | {seconds / modules:.2f} | {recipes} |", flush=True
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
