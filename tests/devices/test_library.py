"""The Python API on a model that is on a GPU."""

import copy

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import runner
from runner.compression.runtime.dispatch import runtime_of
from runner.compression.tensor.calls import tensors
from runner.search.divergence import FloatReference
from runner.workload.logits import OutputFormat
from runner_plugins.methods.kmeans import kmeans

RULES = {
    "int8": {"quantize": {"bits": 8, "activation_bits": 8}},
    "searched ranges": {
        "quantize": {"bits": 4, "range": "mse", "activation_bits": 8, "activation_range": "mse"}
    },
    "gptq": {"quantize": {"bits": 4, "group_size": 8, "algorithm": "gptq"}},
    "rate": {"quantize": {"algorithm": "rate", "step": 0.3, "penalty": 0.01}},
    "sparsegpt": {"prune": {"sparsity": 0.5, "algorithm": "sparsegpt"}},
    "global pruning": {"prune": {"sparsity": 0.5, "scope": "global"}},
    "k-means": {"palettize": {"bits": 3, "channels_per_table": 4, "int8_table": True}},
    "weighted k-means": {"palettize": {"bits": 3, "algorithm": "weighted_kmeans"}},
    "binary": {"binarize": {"inputs": "sign"}},
}


def network():
    layers = [nn.Embedding(20, 16), nn.Conv1d(6, 8, 3, padding=1), nn.Tanh(), nn.Linear(16, 8)]
    return nn.Sequential(*layers).eval()


def tokens():
    return torch.randint(20, (32, 6))


def held_by_kernels(model):
    runtimes = filter(None, map(runtime_of, model.modules()))
    kernels = [kernel for runtime in runtimes for kernel in runtime.kernels.values()]
    return tensors([(kernel.codes, kernel.mask, kernel.packed().scale) for kernel in kernels])


@pytest.mark.parametrize("rule", RULES)
def test_compressing_on_a_gpu_gives_the_model_that_the_cpu_gives(device, rule, tmp_path):
    x = tokens()
    config = {"global_config": RULES[rule], "module_type_configs": {"Embedding": None}}
    model = network()
    expected = runner.compress(copy.deepcopy(model), config, [x])(x)
    float_gap = (model(x) - expected).norm()

    runner.compress(model.to(device), config, [x])
    assert {parameter.device for parameter in model.parameters()} == {device}
    runner.save(model, tmp_path / "model.safetensors")
    on_gpu = runner.load(tmp_path / "model.safetensors", network().to(device))
    on_cpu = runner.load(tmp_path / "model.safetensors", network())
    for outputs in (model(x.to(device)), on_gpu(x.to(device)), on_cpu(x), model.cpu()(x)):
        assert (outputs.cpu() - expected).norm() < float_gap / 2


@pytest.mark.parametrize("count", [500, 2**20 + 1], ids=["sorted", "binned"])
def test_kmeans_finds_the_centroids_of_the_cpu(device, count):
    values = torch.randn(1, count)
    weights = torch.ones_like(values)
    centroids = kmeans(values.to(device), weights.to(device), 4)
    assert centroids.device == device
    torch.testing.assert_close(centroids.cpu(), kmeans(values, weights, 4), atol=1e-3, rtol=0)


def test_the_divergence_over_a_large_vocabulary_is_that_of_the_cpu(device):
    def divergence(where):
        torch.manual_seed(0)
        model = nn.Linear(8, 300).to(where)
        batches = [torch.randn(64, 8).to(where)]
        reference = FloatReference(model, batches, OutputFormat("logits", -1))
        model.weight.data *= 1.5
        return reference.divergence()

    assert divergence(device) == pytest.approx(divergence("cpu"), rel=0.01)


def test_the_codes_of_gpu_mode_move_with_the_model(cuda):
    x = tokens()
    rule = {"prune": {"sparsity": 0.5}, "quantize": {"bits": 4}}
    model = runner.compress(network(), {"global_config": rule})
    expected = model(x)

    runner.convert(model, "gpu")
    assert {tensor.device for tensor in held_by_kernels(model)} == {cuda}
    model.cpu()
    assert {tensor.device.type for tensor in held_by_kernels(model)} == {"cpu"}
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected)
        torch.testing.assert_close(model.cuda()(x.cuda()).cpu(), expected, atol=1e-2, rtol=0)


def test_the_codes_of_default_mode_move_with_the_model(device):
    model = runner.compress(network().to(device), {"global_config": {"quantize": {"bits": 4}}})
    assert model[3].weight_stack._source.codes.device == device
    assert model.cpu()[3].weight_stack._source.codes.is_cpu


class Dropping(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 3))
        self.draws = []

    def on_train_batch_start(self, batch, batch_idx):
        self.draws.append(torch.rand((), device=self.device).item())

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(kind, seed, callbacks):
    torch.manual_seed(seed)
    module = Dropping()
    x = torch.randn(64, 8)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator=kind, devices=1, max_epochs=2, callbacks=callbacks, **quiet)
    trainer.fit(module, DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 16))
    return module


def test_the_callback_fine_tunes_on_a_gpu_and_leaves_its_random_stream_alone(kind, device):
    rule = {"prune": {"sparsity": 0.5}, "palettize": {"bits": 2}}
    callback = runner.OptimizationCallback({"global_config": rule, "finetune": {"epochs": 2}})
    module = fit(kind, 1, [callback])
    weight = module.net[0].weight
    assert (weight == 0).sum() == 64 and len(weight.unique()) <= 5
    assert module.draws == fit(kind, 1, []).draws
