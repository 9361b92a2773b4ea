"""Single layers in CPU mode against onnxruntime and float torch: speed, threads and memory.

python -m tests.benchmarks.kernel_layers [SECTION ...]

The sections are binary, one_row, many_rows, sparse, int8, threads and memory. Float in and float
out. Times are the best of interleaved runs, on one thread unless it says two. A kernel's share of a
limit is the time of only reading its weight, or of only multiplying, over its own time.
"""

import copy
import os
import sys
import time

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import runner
from runner.compression.attached.weights import compressed_weights
from runner_plugins.kernels import native
from tests.benchmarks.machine_limits import multiplying, reading
from tests.plugins.kernels.memory import held_bytes

SECTIONS = ("binary", "one_row", "many_rows", "sparse", "int8", "threads", "memory")
WIDTH = 4096
BINARY = {"binarize": {"inputs": "sign"}}
INT4 = {"quantize": {"bits": 4, "group_size": 32, "symmetric": False}}
PALETTE4 = {"palettize": {"bits": 4}}
INT8 = {"quantize": {"bits": 8, "activation_bits": 8}}
SPARSE = {"prune": {"sparsity": 0.9}}
TOKENS = {"bits": 4, "activation_bits": 8, "dynamic": "token"}
# Each recipe, and what its kernel multiplies: see machine_limits.c.
LOW_BIT = {
    "4-bit channels, 8-bit inputs": ({"quantize": TOKENS}, "nibbles"),
    "Q4_0, 8-bit inputs": ({"quantize": TOKENS | {"group_size": 32, "grid": "signed"}}, "nibbles"),
    "IQ4_NL, 8-bit inputs": ({"quantize": TOKENS | {"group_size": 32, "grid": "iq4_nl"}}, "bytes"),
    "4-bit affine, groups of 32": (INT4, "floats"),
    "4-bit palette": (PALETTE4, "floats"),
    "4-bit palette, int8 table": ({"palettize": {"bits": 4, "int8_table": True}}, "floats"),
}


def best_ms(candidates, rounds=10, seconds=0):
    """At least so many rounds and seconds: a shared machine's slow spells last for seconds."""
    best, end = dict.fromkeys(candidates, float("inf")), time.perf_counter() + seconds
    while (rounds := rounds - 1) >= 0 or time.perf_counter() < end:
        for name, run in candidates.items():
            for _ in range(3):  # the first brings back what the others pushed out of the cache
                start = time.perf_counter()
                run()
                best[name] = min(best[name], 1e3 * (time.perf_counter() - start))
    return best


def session(model_bytes, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    opened = onnxruntime.InferenceSession(model_bytes, options, ["CPUExecutionProvider"])
    feed = {opened.get_inputs()[0].name: x.numpy()}
    return lambda: opened.run(None, feed)


def graph(nodes, x, **constants):
    values = [numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    source = helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    body = helper.make_graph(nodes, "peer", [source], [result], values)
    return session(
        helper.make_model(body, opset_imports=opsets, ir_version=10).SerializeToString(), x
    )


def peers(layer, x):
    """onnxruntime's float and int8 kernels, and torch's float kernel, for a layer without bias."""
    is_conv = isinstance(layer, nn.Conv2d)
    op, options = ("Conv", {"pads": [1] * 4}) if is_conv else ("MatMul", {})
    weight = (layer.weight if is_conv else layer.weight.t()).detach().contiguous().numpy()
    operands = ["q", "s", "z", "w", "s", "wz", "s", "z"]
    quantized = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"]),
        helper.make_node(f"QLinear{op}", operands, ["r"], **options),
        helper.make_node("DequantizeLinear", ["r", "s", "z"], ["y"]),
    ]
    codes = np.int8(weight / np.abs(weight).max() * 127)
    return {
        "float": graph([helper.make_node(op, ["x", "w"], ["y"], **options)], x, w=weight),
        "int8": graph(quantized, x, w=codes, s=np.float32(0.03), z=np.uint8(128), wz=np.int8(0)),
        "torch": lambda: layer(x),
    }


def fast(layer, recipe, x):
    small = runner.compress(copy.deepcopy(layer), {"global_config": recipe}, [x])
    return runner.convert(small, "cpu")


def on(isa, layer, x):
    def run():
        if native.isa() != isa:
            os.environ[native.ISA_VARIABLE] = isa
            native.isa.cache_clear()
        return layer(x)

    return run


def linear(rows):
    return f"{rows} x {WIDTH} x {WIDTH}", nn.Linear(WIDTH, WIDTH, False), torch.randn(rows, WIDTH)


def convolution():
    layer = nn.Conv2d(256, 256, 3, padding=1, bias=False)
    return "3x3, 256 channels, 28 px", layer, torch.randn(1, 256, 28, 28)


def compare(case, recipes, isas, more_peers=None):
    shape, layer, x = case
    candidates = peers(layer, x) | (more_peers or {})
    products = layer(x).numel() * layer.weight[0].numel()
    for name, (recipe, operands) in recipes.items():
        small = fast(layer, recipe, x)
        candidates |= {(name, isa): on(isa, small, x) for isa in isas}
        candidates[name, "reading"] = reading(held_bytes(small))
        if operands:
            candidates[operands] = multiplying(operands, products)
    times = best_ms(candidates, rounds=5, seconds=15)

    def show(name, ms, *limits):
        ratios = [f"{times[peer] / ms:.2f}" for peer in ("float", "int8", "torch")]
        shares = [f"{times[limit] / ms:.0%}" if limit in times else "" for limit in limits]
        print("|", " | ".join([name, shape, f"{ms:.2f}", *ratios, *shares]), "|", flush=True)

    for name, (_, operands) in recipes.items():
        for isa in isas:
            show(f"{name}, {isa}", times[name, isa], (name, "reading"), operands)
    for name in more_peers or {}:
        show(name, times[name], None, None)


def show_limits():
    count, size = 10**9, 2**28
    runs = {name: multiplying(name, count) for name in ("floats", "nibbles", "bytes")}
    ms = best_ms(runs | {"memory": reading(size)}, seconds=3)
    rates = ", ".join(f"{count / ms[name] / 1e6:.1f} of {name}" for name in runs)
    print(
        f"Memory: {size / ms['memory'] / 1e6:.1f} GB/s. Billion multiply-adds a second: {rates}.\n"
    )


def matmul_nbits(x):
    sizes = {"K": WIDTH, "N": WIDTH, "bits": 4, "block_size": 32, "accuracy_level": 4}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    codes = np.random.default_rng(0).integers(256, size=(WIDTH, WIDTH // 32, 16), dtype=np.uint8)
    scales = np.ones(WIDTH * WIDTH // 32, np.float32)
    return {"onnxruntime's MatMulNBits (8-bit inputs)": graph([node], x, w=codes, s=scales)}


def speed(sections, isas):
    show_limits()
    ratios = "Times float onnxruntime | Times its int8 | Times float torch"
    print(f"| Kernel | Shape | ms | {ratios} | Share of reading | Share of multiplying |")
    print("|---" * 8 + "|")
    if "binary" in sections:
        for case in (linear(256), convolution()):
            compare(case, {"binary": (BINARY, None)}, isas)
    if "one_row" in sections:
        case = linear(1)
        compare(case, LOW_BIT | {"int8": (INT8, "bytes")}, isas, matmul_nbits(case[2]))
    if "many_rows" in sections:
        case = linear(256)
        compare(case, LOW_BIT, isas[:1], matmul_nbits(case[2]))
    if "sparse" in sections:
        for case in (linear(1), linear(256)):
            compare(case, {"90% sparse": (SPARSE, None)}, isas[:1])
    if "int8" in sections:
        for case in (linear(256), convolution()):
            compare(case, {"int8": (INT8, "bytes")}, isas)


def threads(isa):
    print("\n| Kernel | Shape | One thread, ms | Two, ms | Ratio |\n|---|---|---|---|---|")
    for name, recipe, (shape, layer, x) in [
        ("binary", BINARY, linear(256)),
        ("binary", BINARY, convolution()),
        ("4-bit affine", INT4, linear(1)),
        ("4-bit affine", INT4, linear(256)),
        ("90% sparse", SPARSE, linear(1)),
        ("int8", INT8, linear(256)),
        ("int8", INT8, convolution()),
    ]:
        run = on(isa, fast(layer, recipe, x), x)
        runs = {n: lambda n=n, run=run: (torch.set_num_threads(n), run()) for n in (1, 2)}
        ms = best_ms(runs, seconds=15)
        print(f"| {name} | {shape} | {ms[1]:.2f} | {ms[2]:.2f} | {ms[1] / ms[2]:.2f} |", flush=True)
    torch.set_num_threads(1)


def memory():
    print("\n| Weight | Bytes held over bit-packed codes |\n|---|---|")
    _, layer, x = linear(1)
    recipes = {"binary": BINARY, "4-bit affine, groups of 32": INT4, "4-bit palette": PALETTE4}
    for name, recipe in (recipes | {"int8": INT8}).items():
        small = fast(layer, recipe, x)
        bits = next(compressed_weights(small)).packed.bits
        print(f"| {name} | {held_bytes(small) / (WIDTH * WIDTH * bits / 8):.3f} |")


@torch.no_grad()
def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sections = sys.argv[1:] or SECTIONS
    isas = [isa for isa in native.supported_isas() if isa != "portable"] or ["portable"]
    if set(sections) - {"threads", "memory"}:
        speed(sections, isas)
    if "threads" in sections:
        threads(isas[0])
    if "memory" in sections:
        memory()


if __name__ == "__main__":
    main()
