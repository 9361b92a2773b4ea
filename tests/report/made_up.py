"""Results and run directories with chosen figures, for the tables and the report."""

import hashlib
import json

import attrs
import yaml

from runner.runs import result_file
from runner.runs.result import (
    FileFigures,
    Invocation,
    ModelFigures,
    ModuleFigures,
    Result,
    Timing,
    file_to_ship,
)

FLOAT_MS = 2.0


def make_module(name, kind="Linear", *, size=64, skipped=None, **others):
    methods = [] if skipped else ["quantize"]
    figures = {"bits": 8, "sparsity": 0.25, "bytes": size}
    return ModuleFigures(
        name=name, type=kind, methods=methods, skipped=skipped, **figures, **others
    )


def make_file(name="model.onnx", *, score=0.9, size=100, latency=1.0, **others):
    backend = "torch" if name == "model.safetensors" else "onnxruntime"
    figures = {"bytes": size, "score": score, "latency_ms": latency, "speedup": FLOAT_MS / latency}
    return FileFigures(file=name, backend=backend, **figures, **others)


def make_result(packed=None, onnx=None, **others):
    """The float model scores 0.95 in 400 bytes and 2 ms. `others` are fields of `Result`."""
    packed = packed or make_file("model.safetensors")
    files = [file for file in (packed, onnx) if isinstance(file, FileFigures)]
    fastest = min((file for file in files if not file.rejected), key=lambda file: file.latency_ms)
    baseline = ModelFigures(score=0.95, bytes=400, latency_ms=FLOAT_MS, backend="torch")
    optimized = ModelFigures(
        score=packed.score,
        val_score=packed.score,
        bytes=packed.bytes,
        latency_ms=fastest.latency_ms,
        backend=fastest.backend,
    )
    result = Result(
        metric="accuracy",
        baseline=baseline,
        optimized=optimized,
        packed=packed,
        exports={"onnx": onnx} if onnx else {},
        ship=file_to_ship(files, baseline.bytes),
        modules=[make_module(name) for name in ("head", "fc", "conv2", "conv1")],
    )
    return attrs.evolve(result, **others)


def write_run(root, folder, recipe="int8", *, score=0.9, size=100, latency=1.0, **others):
    """`others` are `result`, `name`, `contended`, `module`, `onnx`, `metric`, `mode`, and keys
    of the identity."""
    name = others.pop("name", "run")
    result = others.pop("result", None) or make_result(
        make_file("model.safetensors", score=score, size=size, latency=latency),
        others.pop("onnx", None),
        metric=others.pop("metric", "accuracy"),
        mode=others.pop("mode", "max"),
        benchmark=Timing(contended=others.pop("contended", False)),
        modules=[make_module(n) for n in (others.pop("module", "head"), "fc", "conv2", "conv1")],
    )
    identity = {"seed": 0, "data._target_": "data.Digits", "optimization.recipe": recipe, **others}
    command = f"runner optimization={recipe} seed={identity['seed']}"
    result = attrs.evolve(result, invocation=Invocation(command=command, recipe=recipe))

    path = root / folder
    path.mkdir(parents=True)
    result_file.write(path / "result.json", result)
    for file in result.files:
        (path / file.file).write_bytes(bytes(file.bytes))
    digest = hashlib.sha256(bytes(result.packed.bytes)).hexdigest()
    (path / "run.json").write_text(
        json.dumps({"format": 1, "identity": identity, "packed": digest})
    )
    (path / "config.yaml").write_text(yaml.safe_dump({"name": name, "seed": identity["seed"]}))
    lines = (f"{step},train,1,{1 / step},{score * step / (step + 5)}\n" for step in range(1, 101))
    (path / "metrics.csv").write_text("step,stage,epoch,loss,acc\n" + "".join(lines))
    return path
