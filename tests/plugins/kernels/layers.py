"""Layers with made-up packed weights, in every form that the format allows."""

import copy

import attrs
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

import runner
from runner.compression.attached.frozen import FrozenWeight
from runner.compression.attached.weights import compressed_weights, install
from runner.compression.runtime.convert import kernel_report
from runner.compression.tensor.packed import PackedWeight

SEEDS = st.integers(0, 2**16)
# Around the vector, panel and tile widths.
SIZES = st.sampled_from([1, 3, 15, 16, 17, 33, 64, 70, 130])
VALUES = st.sampled_from(["normal", "zeros", "huge", "tiny"])


def quick(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def with_weight(module, packed_input=None, *, bits, sparsity=0.0, axis=0, **parts):
    """`module`, holding random codes, or with 32 bits random values."""
    shape = tuple(module.weight.shape)
    matrix = shape[axis], module.weight.numel() // shape[axis]
    if bits == 32:
        parts["values"] = torch.randn(matrix)
    else:
        parts.setdefault("codes", torch.randint(2**bits, matrix, dtype=torch.uint8))
    packed = PackedWeight(shape=shape, axis=axis, bits=bits, **parts)
    if sparsity:
        order = torch.randperm(module.weight.numel()).view(matrix)
        packed = packed.masked(order >= sparsity * order.numel())
    assert packed.problem(*matrix) is None
    install(module, "weight", FrozenWeight(packed, module.weight), packed_input)
    return module.eval()


def binarized(module, packed_input, scale=None):
    """With whole-number biases, so that the float reference is exact too."""
    if module.bias is not None:
        module.bias.data = torch.randint(-5, 6, module.bias.shape).float()
    return with_weight(module, packed_input, bits=1, table=torch.tensor([[-1.0, 1]]), scale=scale)


def inputs(shape, values="normal", strided=False):
    x = torch.randn(*shape[:-1], shape[-1] * (1 + strided))
    if values == "zeros":
        x *= torch.rand_like(x) < 0.5  # leaves -0.0 too
    x *= {"huge": 1e30, "tiny": 1e-30}.get(values, 1)
    return x[..., :: 1 + strided]


def converted(module, kernel):
    """A copy in CPU mode, which uses `kernel` and still knows its packed weight."""
    fast = runner.convert(copy.deepcopy(module), "cpu")
    assert kernel_report(fast)[""].kernel == kernel
    assert_same_weights(fast, module)
    return fast


def assert_same_weights(model, other):
    for ours, theirs in zip(compressed_weights(model), compressed_weights(other), strict=True):
        for name, part in attrs.asdict(theirs.packed, recurse=False).items():
            if isinstance(part, torch.Tensor):
                torch.testing.assert_close(getattr(ours.packed, name), part, rtol=0, atol=0)
            else:
                assert getattr(ours.packed, name) == part


def assert_matches(actual, expected, size):
    """Equal up to float32 rounding in sums whose terms add up to `size` in magnitude."""
    assert actual.shape == expected.shape and actual.dtype == torch.float32
    assert ((actual.double() - expected.double()).abs() <= 1e-6 * size).all()


def assert_linear(fast, module, x):
    weight, bias = module.weight.double(), 0 if module.bias is None else module.bias.double()
    size = x.double().abs().sum(-1, keepdim=True) * weight.abs().max().clamp(min=1) + abs(bias)
    assert_matches(fast(x), x.double() @ weight.t() + bias, size)
