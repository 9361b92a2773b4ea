import math

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.compression.tensor.packed import PackedWeight
from runner_plugins.exporters.onnx.graph import Builder, serialize, sort_and_prune
from runner_plugins.exporters.onnx.storage import StoredWeight
from tests.plugins.exporters.networks import in_openvino


@st.composite
def packed_weights(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    shape = tuple(draw(st.lists(st.integers(1, 9), min_size=2, max_size=4)))
    axis, bits = draw(st.integers(0, 1)), draw(st.integers(1, 8))
    rows, columns = shape[axis], math.prod(shape) // shape[axis]
    parts = {}
    if (density := draw(st.sampled_from([None, 0.0, 0.2, 0.9, 1.0]))) is not None:
        parts["mask"] = torch.rand(rows, columns) < density
    kind = draw(st.sampled_from(["affine", "affine", "table", "values"]))
    if kind == "values":
        return PackedWeight(
            shape=shape, axis=axis, bits=32, values=torch.randn(rows, columns), **parts
        )
    group = draw(st.none() | st.integers(1, 12))
    grid = (draw(st.sampled_from([1, rows])), math.ceil(columns / (group or columns)))
    if kind == "affine" or draw(st.booleans()):
        parts["scale"] = torch.rand(grid).to(draw(st.sampled_from([torch.float16, torch.float32])))
    if kind == "affine":
        parts["zero_point"] = torch.randint(2**bits, draw(st.sampled_from([(1, 1), grid]))).byte()
    else:
        parts["table_rows"] = draw(st.none() | st.integers(1, 4))
        table = 30 * torch.randn(math.ceil(rows / (parts["table_rows"] or rows)), 2**bits)
        parts["table"] = table.to(draw(st.sampled_from([torch.int8, torch.float32])))
    codes = torch.randint(2**bits, (rows, columns)).byte()
    return PackedWeight(shape=shape, axis=axis, bits=bits, codes=codes, group_size=group, **parts)


def written(packed, read):
    model = ir.Model(ir.Graph([], [], nodes=[], opset_imports={"": 21}, name="g"), ir_version=10)
    build = Builder(model.graph)
    model.graph.outputs.append(read(StoredWeight(build, "w", packed, shared=False)))
    model.graph.outputs[0].dtype = ir.DataType.FLOAT
    sort_and_prune(model)
    return serialize(model)


def decoded(data):
    return torch.from_numpy(ort.InferenceSession(data).run(None, {})[0])


@settings(derandomize=True, max_examples=150, deadline=None)
@given(packed_weights())
def test_the_file_decodes_to_exactly_the_packed_weight(packed):
    data = written(packed, StoredWeight.floats)
    assert torch.equal(decoded(data), packed.dequantize())
    assert torch.equal(in_openvino(data)([])[0], packed.dequantize())


@settings(derandomize=True, max_examples=50, deadline=None)
@given(packed_weights().filter(lambda packed: packed.codes is not None and packed.table is None))
def test_a_lookup_gives_rows_of_the_weight(packed):
    indices = np.array([[0, len(packed.codes) - 1, 0]])
    data = written(packed, lambda weight: weight.lookup(weight.build.constant(indices)))
    assert torch.equal(decoded(data), packed.matrix()[torch.tensor(indices)])


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("table", [None, torch.rand(1, 256)], ids=["affine", "table"])
def test_codes_take_their_own_bits_in_the_file(bits, table):
    codes = torch.randint(2**bits, (512, 1024)).byte()
    packed = PackedWeight(shape=(512, 1024), bits=bits, codes=codes, table=table)
    assert 0 < len(written(packed, StoredWeight.floats)) - codes.numel() * bits / 8 < 3000


def test_pruned_weights_take_one_bit():
    mask = torch.arange(256 * 1000).view(256, 1000) % 10 == 0
    packed = PackedWeight(shape=(256, 1000), bits=32, values=torch.rand(256, 1000), mask=mask)
    assert len(written(packed, StoredWeight.floats)) < mask.numel() * (1 + 0.1 * 32) / 8 + 2000
