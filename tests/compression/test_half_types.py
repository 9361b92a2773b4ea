import copy
import pickle

import pytest
import torch
from torch import nn

import runner
from tests.compression.zoo import everywhere, mlp, normal

RECIPES = {
    "int8": everywhere(quantize={"bits": 8, "activation_bits": 8}),
    "weight_only": everywhere(quantize={"bits": 4, "algorithm": "gptq"}),
    "sparse": everywhere(prune={"sparsity": 0.95}),
    "binary": everywhere(binarize={"inputs": "sign"}),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kernel", RECIPES)
@torch.no_grad()
def test_a_16_bit_model_calibrates_on_float32_and_gets_kernels(kernel, dtype):
    x = normal(32, 16)
    model = runner.compress(mlp().to(dtype), RECIPES[kernel], [x])
    converted = runner.convert(copy.deepcopy(model), "cpu")
    assert runner.kernel_report(converted)["fc"].kernel == kernel
    for each in (converted, pickle.loads(pickle.dumps(converted))):
        torch.testing.assert_close(each(x.to(dtype)), model(x.to(dtype)), rtol=0.02, atol=0.02)
    runner.convert(converted, "default")
    torch.testing.assert_close(converted.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_an_embedding_kernel_answers_in_the_type_of_its_layer():
    layer = runner.compress(nn.Embedding(9, 16).bfloat16(), everywhere(quantize={"bits": 4}))
    expected = layer(torch.arange(9))
    runner.convert(layer, "cpu")
    assert runner.kernel_report(layer)[""].kernel == "weight_only"
    torch.testing.assert_close(layer(torch.arange(9)), expected, rtol=0, atol=0)
