"""Two residual networks at batch 1, on one thread: our ONNX files against onnxruntime's own.

python -m tests.benchmarks.onnx_resnet18 [resnet18 grey]

`resnet18` takes photographs of 224 px. `grey` has 128 channels, and takes one channel of 28 px.
"""

import copy
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn import functional

from runner.compression.lifecycle import compress
from runner.compression.recipe.config import OptimizationConfig
from runner_plugins.exporters.onnx import OnnxExporter
from runner_plugins.models.resnet import BasicBlock, ResNet18


def crops(count, seed):
    """Random square crops of scikit-learn's two sample photographs, with values from 0 to 1."""
    rng, found = np.random.default_rng(seed), []
    photos = [torch.tensor(x).permute(2, 0, 1) / 255 for x in load_sample_images().images]
    for number in range(count):
        photo, size = photos[number % 2], int(rng.integers(200, 428))
        top, left = (int(rng.integers(side - size + 1)) for side in photo.shape[1:])
        crop = photo[None, :, top : top + size, left : left + size]
        found.append(functional.interpolate(crop, 224, mode="bilinear", antialias=True))
    return torch.cat(found)


def photographs(count, seed):
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return ((crops(count, seed) - mean) / spread).contiguous()


def race(sessions, inputs, rounds):
    """The median milliseconds of each session, over interleaved runs."""
    times = {name: [] for name in sessions}
    for _ in range(rounds):
        for name, session in sessions.items():
            session(inputs)  # The others have pushed its weights out of the cache.
            start = time.perf_counter()
            session(inputs)
            times[name].append((time.perf_counter() - start) * 1000)
    return {name: statistics.median(runs) for name, runs in times.items()}


def processor():
    flags = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    return "The CPU has VNNI." if "vnni" in flags else "The CPU reports no VNNI."


def compressed(model, quantize, batches, by_name=None):
    rules = {"global_config": {"quantize": quantize}, "module_name_configs": by_name}
    config = OptimizationConfig.from_dict(rules)
    return compress(copy.deepcopy(model), config, batches)


def quantize_static(source, target, batches, weight_type):
    class Reader(quantization.CalibrationDataReader):
        rows = iter(torch.cat(batches).split(1))

        def get_next(self):
            return next(({"input": x.numpy()} for x in self.rows), None)

    quantization.quantize_static(
        source,
        target,
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=weight_type,
    )


def grey_network():
    stem = [nn.Conv2d(1, 128, 3, padding=1, bias=False), nn.BatchNorm2d(128), nn.ReLU()]
    body = [BasicBlock(128, 128, 1), nn.MaxPool2d(2), BasicBlock(128, 128, 1)]
    return nn.Sequential(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def grey_images(count, seed):
    return functional.avg_pool2d(photographs(count, seed).mean(1, keepdim=True), 8)


CASES = {
    "resnet18": (lambda: ResNet18((3, 224, 224), 1000), photographs),
    "grey": (grey_network, grey_images),
}


def compare(make_model, images):
    torch.manual_seed(0)
    batches, held_out = list(images(16, seed=0).split(8)), images(8, seed=1)
    model = make_model()
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.fill_(1)
        model.train()(batches[0])
        expected = model.eval()(held_out)
    exporter, example = OnnxExporter(), held_out[:1]
    with tempfile.TemporaryDirectory() as folder:
        names = ["float, torch.onnx.export", "float, ours", "int8, ours", "int8_tuned, ours"]
        names += ["quantize_static, int8 weights", "quantize_static, uint8 weights"]
        paths = [Path(folder, f"{number}.onnx") for number in range(len(names))]
        program = torch.onnx.export(model, (example,), input_names=["input"], verbose=False)
        onnx.save(program.model_proto, paths[0])
        recipes = [{"quantize": {"bits": 8, "activation_bits": 8}}, {"int8_tuned": {}}]
        exporter.export(model, example, [], paths[1])
        for recipe, path in zip(recipes, paths[2:4], strict=True):
            config = OptimizationConfig.from_dict({"global_config": recipe})
            packed = compress(copy.deepcopy(model), config, batches)
            report = exporter.export(packed, example, batches, path)
            print(*report.notes, sep="\n")
        quantize_static(paths[0], paths[4], batches, quantization.QuantType.QInt8)
        quantize_static(paths[0], paths[5], batches, quantization.QuantType.QUInt8)
        sessions = {name: exporter.open(path, 1) for name, path in zip(names, paths, strict=True)}
        times = race(sessions, example, rounds=60)
        fastest_float = min(times[name] for name in names[:2])
        print(f"\n{processor()} The weights are random; the error is against the float model.\n")
        print("| File | MB | ms | Speed-up over float | Time over `quantize_static` | Error |")
        print("|---|---|---|---|---|---|")
        for name, path in zip(names, paths, strict=True):
            outputs = torch.cat([sessions[name](x)[0] for x in held_out.split(1)])
            print(
                f"| {name} | {path.stat().st_size / 1e6:.1f} | {times[name]:.2f} "
                f"| {fastest_float / times[name]:.2f} | {times[name] / times[names[4]]:.2f} "
                f"| {(outputs - expected).norm() / expected.norm():.1%} |"
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for case in sys.argv[1:] or CASES:
        compare(*CASES[case])
