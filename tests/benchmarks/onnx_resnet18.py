"""ResNet-18 at 224 px, batch 1, one thread: our ONNX files against onnxruntime's own.

python -m tests.benchmarks.onnx_resnet18
"""

import copy
import logging
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from sklearn.datasets import load_sample_images
from torch.nn import functional

from runner.compression.lifecycle import compress
from runner.compression.recipe.config import OptimizationConfig
from runner_plugins.exporters.onnx import OnnxExporter
from runner_plugins.models.resnet import ResNet18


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


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    batches, held_out = list(photographs(16, seed=0).split(8)), photographs(8, seed=1)
    model = ResNet18((3, 224, 224), 1000)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.fill_(1)
        model.train()(batches[0])
        expected = model.eval()(held_out)
    exporter, example = OnnxExporter(), held_out[:1]
    with tempfile.TemporaryDirectory() as folder:
        names = ["float, torch.onnx.export", "float, ours", "int8, ours", "int4 weights, ours"]
        names += ["quantize_static, int8 weights", "quantize_static, uint8 weights"]
        paths = [Path(folder, f"{number}.onnx") for number in range(len(names))]
        program = torch.onnx.export(model, (example,), input_names=["input"], verbose=False)
        onnx.save(program.model_proto, paths[0])
        recipes = [{"bits": 8, "activation_bits": 8}, {"bits": 4, "group_size": 32}]
        exporter.export(model, example, [], paths[1])
        for recipe, path in zip(recipes, paths[2:4], strict=True):
            report = exporter.export(compressed(model, recipe, batches), example, batches, path)
            print(*report.notes, sep="\n")
        quantize_static(paths[0], paths[4], batches, quantization.QuantType.QInt8)
        quantize_static(paths[0], paths[5], batches, quantization.QuantType.QUInt8)
        sessions = {name: exporter.open(path, 1) for name, path in zip(names, paths, strict=True)}
        times = race(sessions, example, rounds=25)
        fastest_float = min(times[name] for name in names[:2])
        print(f"\n{processor()} The weights are random; the error is against the float model.\n")
        print("| File | MB | ms | Speed-up over float | Time over `quantize_static` | Error |")
        print("|---|---|---|---|---|---|")
        for name, path in zip(names, paths, strict=True):
            outputs = torch.cat([sessions[name](x)[0] for x in held_out.split(1)])
            print(
                f"| {name} | {path.stat().st_size / 1e6:.1f} | {times[name]:.1f} "
                f"| {fastest_float / times[name]:.2f} | {times[name] / times[names[4]]:.2f} "
                f"| {(outputs - expected).norm() / expected.norm():.1%} |"
            )


if __name__ == "__main__":
    main()
