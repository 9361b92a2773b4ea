"""ResNet-18 at 224 px, batch 1, one thread: our ExecuTorch files against XNNPACKQuantizer's.

python -m tests.benchmarks.executorch_resnet18
"""

import logging
import tempfile
from functools import partial
from pathlib import Path

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import runner
from runner.compression.runtime import speedup
from runner_plugins.exporters.executorch.runtime import set_threads
from runner_plugins.models.resnet import ResNet18
from tests.benchmarks.onnx_resnet18 import compressed, photographs, processor

FLOAT, OURS, THEIRS = "float, ExecuTorch's own export", "int8, ours", "int8, XNNPACKQuantizer"


def lower(model, example, path):
    program = torch.export.export(model, (example,))
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch().buffer)


@torch.no_grad()
def their_int8(model, example, samples):
    config = get_symmetric_quantization_config(is_per_channel=True)
    traced = torch.export.export(model, (example,)).module()
    observed = prepare_pt2e(traced, XNNPACKQuantizer().set_global(config))
    for x in samples.split(1):
        observed(x)
    return convert_pt2e(observed)


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    samples, held_out = photographs(8, seed=0), photographs(4, seed=1)
    example = held_out[:1].clone()
    model = ResNet18((3, 224, 224), 1000)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
        model.train()(samples)
        expected = model.eval()(held_out)

    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder, f"{n}.pte") for n, name in enumerate((FLOAT, OURS, THEIRS))}
        lower(model, example, paths[FLOAT])
        ours = compressed(model, {"bits": 8, "activation_bits": 8}, [samples])
        runner.export(ours, example, paths[OURS], calibration=[samples])
        lower(their_int8(model, example, samples), example, paths[THEIRS])

        set_threads(1)
        programs = {name: Runtime.get().load_program(path) for name, path in paths.items()}
        methods = {name: program.load_method("forward") for name, program in programs.items()}
        runs = {name: partial(method.execute, [example]) for name, method in methods.items()}
        over_float = speedup.compare(runs, [FLOAT], threads=1, seconds=1.0).speeds
        pair = {name: runs[name] for name in (OURS, THEIRS)}
        against_theirs = speedup.compare(pair, [THEIRS], threads=1, seconds=1.0).speeds[OURS]

        print(f"\n{processor()} The weights are random; the error is against the float model.\n")
        print("| File | MB | Speed-up over float (95%) | Error |\n|---|---|---|---|")
        for name, method in methods.items():
            outputs = torch.cat([method.execute([x.clone()])[0] for x in held_out.split(1)])
            low, high = over_float[name].interval
            print(
                f"| {name} | {paths[name].stat().st_size / 1e6:.1f} "
                f"| {over_float[name].speedup:.2f} ({low:.2f} to {high:.2f}) "
                f"| {(outputs - expected).norm() / expected.norm():.1%} |"
            )
        low, high = against_theirs.interval
        ratio = f"{1 / against_theirs.speedup:.2f} ({1 / high:.2f} to {1 / low:.2f})"
        print(f"\nOurs takes {ratio} times the time of XNNPACKQuantizer's.")


if __name__ == "__main__":
    main()
