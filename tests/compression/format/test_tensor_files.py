"""Tensors that stay on disk, and the files that are written and read one tensor at a time."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

from runner.compression.format.tensor_files import tensors_on_demand, write_tensors
from runner.compression.tensor.on_demand import OnDemand, Spool
from runner.errors import UserError

TYPES = [
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]


@pytest.mark.parametrize("seed", range(5))
def test_a_file_has_the_librarys_bytes_and_is_read_back(seed, tmp_path):
    torch.manual_seed(seed)
    tensors = {}
    for number in torch.randperm(2 * len(TYPES)).tolist():
        shape = torch.randint(0, 4, (number % 4,)).tolist()
        values = torch.randint(0, 100, shape).to(getattr(torch, TYPES[number // 2]))
        tensors[f'é"{number}'] = values
    spool, metadata = Spool(tmp_path), {"k": 'é\n"\\'}
    write_tensors(tmp_path / "t", {key: spool.keep(t) for key, t in tensors.items()}, metadata)
    assert (tmp_path / "t").read_bytes() == safetensors.torch.save(tensors, metadata)
    read, read_metadata = tensors_on_demand(tmp_path / "t")
    assert read_metadata == metadata and read.keys() == tensors.keys()
    assert all(torch.equal(read[key].load(), tensors[key]) for key in tensors)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_computes_with_weights_on_disk_and_leaves_them_there(mode):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    model[1].weight = model[0].weight
    on_disk = copy.deepcopy(model)
    weight = nn.Parameter(Spool().keep(model[0].weight), requires_grad=False)
    on_disk[0].weight = on_disk[1].weight = weight
    on_disk = copy.deepcopy(on_disk).double()
    with mode():
        actual = on_disk.cpu()(torch.arange(9))
        assert torch.equal(actual, model.double()(torch.arange(9)))
    assert isinstance(on_disk.state_dict()["0.weight"], OnDemand)
    assert on_disk[0].weight is on_disk[1].weight


def test_writing_into_one_is_refused():
    with pytest.raises(UserError, match="can't be changed"):
        Spool().keep(torch.ones(2)).data.mul_(2)
