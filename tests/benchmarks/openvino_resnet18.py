"""ResNet-18 at 224 px, batch 1, one thread: our OpenVINO files against NNCF's. Needs `nncf`.

python -m tests.benchmarks.openvino_resnet18
"""

# ruff: noqa: E402
import sys

sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF would report their import.

import logging
import statistics
import tempfile
import time
from pathlib import Path

import nncf
import openvino
import torch

from runner_plugins.exporters.openvino import OpenVinoExporter
from runner_plugins.models.resnet import ResNet18
from tests.benchmarks.onnx_resnet18 import compressed, photographs, processor

ROUNDS = 30


def build(batch):
    """Random weights, with batch norms that fit `batch`."""
    model = ResNet18((3, 224, 224), 1000)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(batch)
    return model.eval()


def write_nncf(source, target, batches):
    samples = [x.numpy() for x in torch.cat(batches).split(1)]
    model = openvino.Core().read_model(source)
    quantized = nncf.quantize(model, nncf.Dataset(samples), subset_size=len(samples))
    openvino.save_model(quantized, target, compress_to_fp16=False)


def write_with_fixed_batch(source, target):
    """Our files take any batch size, but a fixed one is OpenVINO's best case."""
    model = openvino.Core().read_model(source)
    model.reshape([1, 3, 224, 224])
    openvino.save_model(model, target, compress_to_fp16=False)


def paired_times(calls):
    """The CPU milliseconds of each call in each round. The calls take turns."""
    times = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            call()  # The others have pushed its weights out of the cache.
            start = time.process_time()
            call()
            times[name].append((time.process_time() - start) * 1000)
    return times


def ratio(first, second):
    return statistics.median(a / b for a, b in zip(first, second, strict=True))


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    batches = list(photographs(16, seed=0).split(8))
    held_out = photographs(4, seed=1)
    example = held_out[:1]
    model = build(batches[0])
    with torch.no_grad():
        expected = model(held_out)

    exporter = OpenVinoExporter()
    names = ["float", "our int8", "NNCF's int8"]
    fixed = {name: f"{name}, batch fixed" for name in names}
    names += fixed.values()
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{number}.xml") for number, name in enumerate(names)}
        exporter.export(model, example, [], paths["float"])
        int8 = compressed(model, {"bits": 8, "activation_bits": 8}, batches)
        report = exporter.export(int8, example, batches, paths["our int8"])
        write_nncf(paths["float"], paths["NNCF's int8"], batches)
        for name, fixed_name in fixed.items():
            write_with_fixed_batch(paths[name], paths[fixed_name])

        sessions = {name: exporter.open(path, 1) for name, path in paths.items()}
        times = paired_times({name: exporter.bind(sessions[name], example) for name in names})
        fastest_float = min(
            "float", fixed["float"], key=lambda name: statistics.median(times[name])
        )
        peer = times["NNCF's int8"]
        print(f"\n{processor()} The weights are random; the error is against the float model.")
        print(f"In our int8 file, these compute in float: {', '.join(report.unfused) or 'none'}.\n")
        print("| File | MB | ms | Speed-up over float | Time over NNCF's | Error |")
        print("|---|---|---|---|---|---|")
        for name, path in paths.items():
            size = path.stat().st_size + path.with_suffix(".bin").stat().st_size
            outputs = torch.cat([sessions[name](x)[0] for x in held_out.split(1)])
            print(
                f"| {name} | {size / 1e6:.1f} | {statistics.median(times[name]):.1f} "
                f"| {ratio(times[fastest_float], times[name]):.2f} "
                f"| {ratio(times[name], peer):.2f} "
                f"| {(outputs - expected).norm() / expected.norm():.1%} |"
            )


if __name__ == "__main__":
    main()
