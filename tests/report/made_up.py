"""Run directories with chosen figures, for the report."""

import json

import yaml


def write_run(root, folder, recipe="int8", *, score=0.9, size=100, latency=1.0, **others):
    """`others` are `name`, `metric`, `mode`, `contended`, `module`, and keys of the identity."""
    name, metric = others.pop("name", "run"), others.pop("metric", "accuracy")
    side = {"val_score": score, "backend": "torch"}
    module = {"type": "Linear", "methods": ["quantize"], "bits": 8, "sparsity": 0.25, "bytes": 64}
    names = [others.pop("module", "head"), "fc", "conv2", "conv1"]
    result = {
        "format": 1,
        "status": "finished",
        "metric": metric,
        "mode": others.pop("mode", "max"),
        "baseline": {**side, "score": 0.95, "bytes": 400, "latency_ms": 2.0},
        "optimized": {**side, "score": score, "bytes": size, "latency_ms": latency},
        "modules": [{"name": name, **module, "kernel": "QGemm"} for name in names],
        "benchmark": {"contended": others.pop("contended", False)},
        "command": f"runner optimization={recipe} seed={others.get('seed', 0)}",
    }
    identity = {"seed": 0, "data._target_": "data.Digits", "optimization.recipe": recipe, **others}
    path = root / folder
    path.mkdir(parents=True)
    (path / "result.json").write_text(json.dumps(result))
    (path / "run.json").write_text(json.dumps({"format": 1, "identity": identity}))
    (path / "config.yaml").write_text(yaml.safe_dump({"name": name, "seed": identity["seed"]}))
    lines = (f"{step},train,1,{1 / step},{score * step / (step + 5)}\n" for step in range(1, 101))
    (path / "metrics.csv").write_text("step,stage,epoch,loss,acc\n" + "".join(lines))
    return path
