import math

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from runner.compression.tensor.packed import PackedInput
from tests.plugins.kernels.layers import (
    SEEDS,
    SIZES,
    VALUES,
    assert_linear,
    converted,
    inputs,
    quick,
    with_weight,
)

BATCHES = st.sampled_from([(), (0,), (1,), (2,), (3,), (1, 11), (19,)])
GROUPS = st.sampled_from([None, 5, 8, 32])
SPARSITIES = st.sampled_from([0.0, 0.0, 0.5])


def affine(module, bits, group, sparsity, seed, packed_input=None):
    rows, columns = module.weight.shape
    shape = (rows if seed % 5 else 1), math.ceil(columns / (group or columns))
    scale = (torch.rand(shape) + 0.1) / 2**bits
    if seed % 2:  # float16, with a negative and a subnormal value
        scale[0, 0], scale[-1, -1] = -scale[0, 0], 2**-20
        scale = scale.half().float()
    zero = torch.randint(2**bits, shape) if seed % 3 else torch.tensor([[2 ** (bits - 1)]])
    parts = {"scale": scale, "zero_point": zero.to(torch.uint8), "group_size": group}
    return with_weight(module, packed_input, bits=bits, sparsity=sparsity, **parts)


def palettized(module, bits, table_rows, sparsity, seed):
    rows = len(module.weight)
    table = torch.randn(math.ceil(rows / (table_rows or rows)), 2**bits)
    table = [(table * 30).to(torch.int8), table, table.half().float()][seed % 3]
    scale = torch.rand(rows, 1) if seed % 2 else None
    parts = {"table": table, "table_rows": table_rows, "scale": scale}
    shuffled = bits + bool(sparsity) <= 4 and (len(table) == 1 or table_rows % 16 == 0)
    layer = with_weight(module, bits=bits, sparsity=sparsity, **parts)
    if sparsity and not shuffled and module.weight.numel() <= 3 and isinstance(module, nn.Linear):
        return layer, "sparse"  # so few weights lose more than half
    return layer, "weight_only" if shuffled else "palette_gather"


@pytest.mark.usefixtures("backend")
class TestEveryBackend:
    @quick(25)
    @given(SEEDS, BATCHES, SIZES, SIZES, st.integers(1, 8), GROUPS, SPARSITIES, VALUES)
    @example(1, (1,), 600, 70, 4, 32, 0.0, "normal")
    @example(2, (7,), 600, 70, 4, 96, 0.0, "normal")
    @example(5, (2,), 320, 70, 4, 96, 0.5, "zeros")
    @example(6, (1,), 96, 33, 4, None, 0.0, "normal")
    @example(7, (1,), 96, 7, 3, 32, 0.0, "tiny")
    @example(3, (390,), 9, 17, 8, None, 0.0, "normal")
    def test_affine(self, seed, batch, columns, outputs, bits, group, sparsity, values):
        torch.manual_seed(seed)
        layer = affine(nn.Linear(columns, outputs, bias=seed % 7 > 0), bits, group, sparsity, seed)
        x = inputs((*batch, columns), values, strided=seed % 4 == 0)
        assert_linear(converted(layer, "weight_only"), layer, x)

    @quick(25)
    @given(
        SEEDS,
        BATCHES,
        SIZES,
        SIZES,
        st.sampled_from([1, 2, 3, 4, 4, 7]),
        st.sampled_from([None, 1, 6, 16, 32]),
        SPARSITIES,
        VALUES,
    )
    @example(1, (1,), 300, 70, 4, 16, 0.0, "normal")
    @example(5, (2,), 301, 70, 4, 16, 0.0, "normal")
    @example(3, (1,), 301, 70, 4, 16, 0.0, "normal")
    @example(2, (1,), 64, 7, 3, None, 0.5, "huge")
    @example(1, (9,), 300, 70, 8, None, 0.0, "normal")
    def test_palette(self, seed, batch, columns, outputs, bits, table_rows, sparsity, values):
        torch.manual_seed(seed)
        layer, kernel = palettized(nn.Linear(columns, outputs), bits, table_rows, sparsity, seed)
        assert_linear(converted(layer, kernel), layer, inputs((*batch, columns), values))

    @pytest.mark.parametrize(("rows", "columns", "group"), [(1, 96, 32), (2, 100, 24), (1, 70, 5)])
    @pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
    def test_a_table_with_scales_in_groups(self, rows, columns, group, dtype):
        torch.manual_seed(0)
        table = (torch.rand(1, 16) * 255 - 128).to(dtype)
        scale = torch.rand(70, math.ceil(columns / group))
        layer = with_weight(
            nn.Linear(columns, 70), bits=4, table=table, scale=scale, group_size=group
        )
        assert_linear(converted(layer, "weight_only"), layer, torch.randn(rows, columns))

    @pytest.mark.parametrize(("code", "zero"), [(15, 0), (0, 15)])
    @pytest.mark.parametrize("value", [3.0, -3.0, 0.0, math.inf, math.nan])
    def test_the_largest_sums_of_one_row(self, code, zero, value):
        parts = {"scale": torch.ones(1, 1), "zero_point": torch.tensor([[zero]], dtype=torch.uint8)}
        codes = torch.full((20, 64), code, dtype=torch.uint8)
        layer = with_weight(nn.Linear(64, 20, bias=False), bits=4, codes=codes, **parts)
        y = converted(layer, "weight_only")(torch.full((1, 64), value))
        if math.isfinite(value):
            torch.testing.assert_close(y, torch.full((1, 20), 64 * value * (code - zero)))
        else:
            assert not y.isfinite().any()

    @quick(12)
    @given(SEEDS, BATCHES, SIZES, SIZES, st.integers(1, 7), GROUPS, SPARSITIES, st.booleans())
    def test_embedding_is_exact(self, seed, batch, rows, columns, bits, group, sparsity, table):
        torch.manual_seed(seed)
        layer, kernel = nn.Embedding(rows, columns), "weight_only"
        if table:
            layer, kernel = palettized(layer, bits, group, sparsity, seed)
        else:
            layer = affine(layer, bits + 1, group, sparsity, seed)
        indices = torch.randint(rows, batch, dtype=torch.int32 if seed % 2 else torch.int64)
        assert torch.equal(converted(layer, kernel)(indices), layer(indices))

    @quick(15)
    @given(SEEDS, BATCHES, SIZES, SIZES, st.sampled_from([0.75, 0.95, 1.0]), VALUES)
    @example(0, (35,), 500, 20, 0.75, "normal")
    @example(0, (1,), 2**16, 2, 0.9, "normal")
    def test_sparse(self, seed, batch, columns, outputs, sparsity, values):
        torch.manual_seed(seed)
        layer = with_weight(nn.Linear(columns, outputs), bits=32, sparsity=sparsity)
        x = inputs((*batch, columns), values, strided=seed % 2)
        assert_linear(converted(layer, "sparse"), layer, x)


@pytest.mark.parametrize(("most", "first"), [("half", "float"), ("bfloat16", "half")])
def test_threads_agree_where_one_table_needs_a_wider_type(most, first, built):
    table = torch.rand(32, 16).add(1).to(getattr(torch, most)).float()
    table[0] = (table[0] / 3).to(getattr(torch, first))
    layer = with_weight(nn.Linear(1024, 512), bits=4, table=table, table_rows=16)
    fast, x, before = converted(layer, "weight_only"), torch.randn(1, 1024), torch.get_num_threads()
    outputs = []
    for threads in (1, 2, before):
        torch.set_num_threads(threads)
        outputs.append(fast(x))
    assert torch.equal(outputs[0], outputs[1])
    assert_linear(fast, layer, x)


def test_a_heavily_pruned_palette_goes_to_the_sparse_kernel(built):
    layer, _ = palettized(nn.Linear(70, 33), 4, None, 0.9, seed=1)
    assert_linear(converted(layer, "sparse"), layer, torch.randn(5, 70))


@pytest.mark.parametrize("kind", ["static", "dynamic", "sign"])
def test_the_input_transform_still_applies(kind, built):
    torch.manual_seed(0)
    transform = PackedInput(kind=kind, scale=0.3, zero_point=3)
    layer, x = affine(nn.Linear(64, 20), 4, 8, 0.0, 1, transform), torch.randn(5, 64)
    torch.testing.assert_close(converted(layer, "weight_only")(x), layer(x))


@pytest.mark.parametrize("index", [-1, 20])
def test_an_index_outside_the_embedding_raises(index, calls):
    fast = converted(affine(nn.Embedding(20, 8), 8, None, 0.0, 1), "weight_only")
    with pytest.raises(IndexError, match=f"Index {index} "):
        fast(torch.tensor([0, index]))
    with pytest.raises(ValueError, match="int32 or int64"):
        fast(torch.tensor([0.0]))
    assert not calls
