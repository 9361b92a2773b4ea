"""Calibration one repeated block at a time."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

import runner
from runner.compression import fitting
from runner.compression.format.block_files import BlockFiles
from runner.compression.lifecycle import compress_measured
from runner.compression.recipe.config import OptimizationConfig
from runner_plugins.methods.quantize import Quantize
from tests.plugins.models import language_models, tiny_models

GPTQ = {"global_config": {"quantize": {"bits": 3, "algorithm": "gptq"}}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x, gain):
        x += gain * self.down(self.gate(x).sigmoid() * self.up(x))
        return x


class Chain(nn.Module):
    def __init__(self, depth=4, between=lambda x: x, order=list):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(8, 3)
        self.between, self.order = between, order

    def forward(self, x, attention_mask=None):
        gain = x.mean(dim=-1, keepdim=True)
        x = self.first(x)
        for block in self.order(self.blocks):
            x = self.between(block(x, gain=gain))
        return self.head(x)


def batches():
    generator = torch.Generator().manual_seed(0)
    mask = torch.tensor([[1] * 5, [1, 1, 0, 0, 0]])
    return [{"x": torch.randn(2, 5, 8, generator=generator), "attention_mask": mask} for _ in "abc"]


@pytest.fixture
def fitted(monkeypatch):
    """The statistics that each weight is fitted on, in order."""
    seen, fit = [], Quantize.fit

    def record(self, matrix, state, evidence):
        seen.append(evidence)
        return fit(self, matrix, state, evidence)

    monkeypatch.setattr(Quantize, "fit", record)
    return seen


def float_hessians(model, names, data):
    """By whole passes through the float model, without the padding."""
    sums = dict.fromkeys(names, 0)
    for batch in data:
        real = batch["attention_mask"].bool()

        def add(name, x, real=real):
            rows = x[real] if x.shape[:2] == real.shape else x.flatten(0, 1)
            sums[name] = sums[name] + rows.T @ rows

        hooks = [
            model.get_submodule(name).register_forward_pre_hook(lambda _, x, n=name: add(n, x[0]))
            for name in names
        ]
        with torch.no_grad():
            model(**batch)
        for hook in hooks:
            hook.remove()
    return list(sums.values())


def linear_layers(model, inside):
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return [name for name in layers if inside in name]


def assert_fitted_on_float_inputs(model, inside, data, fitted):
    names = linear_layers(model, inside)
    expected = float_hessians(model.eval(), names, data)
    runner.compress(
        model, {"module_name_configs": dict.fromkeys(names, GPTQ["global_config"])}, data
    )
    assert len(fitted) == len(expected)
    for stats, hessian in zip(fitted, expected, strict=True):
        torch.testing.assert_close(stats.hessian[0], hessian, atol=1e-3, rtol=1e-4)


def test_blocks_get_the_float_models_hessians_and_share_those_of_one_input(fitted):
    assert_fitted_on_float_inputs(Chain(), "blocks", batches(), fitted)
    gate, up, down = fitted[:3]
    assert gate.hessian is up.hessian and gate.memo is up.memo and down.memo is not up.memo


def test_a_llama_that_keeps_a_cache_gets_them_too(tmp_path, fitted):
    model = language_models.load(language_models.save(tmp_path))
    ids = language_models.tokens(2)
    data = [{"input_ids": ids, "attention_mask": torch.arange(24) < torch.tensor([[24], [9]])}] * 2
    assert model.config.use_cache
    assert_fitted_on_float_inputs(model, "layers", data, fitted)
    assert fitted[0].hessian is fitted[2].hessian


def test_t5_hands_its_position_bias_on(fitted):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 3, "num_heads": 2}
    model = tiny_models.hf.T5EncoderModel(tiny_models.hf.T5Config(vocab_size=300, **sizes))
    ids = language_models.tokens(2)
    data = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}]
    assert_fitted_on_float_inputs(model, "block", data, fitted)
    assert fitted[-4].hessian is fitted[-5].hessian


@pytest.mark.parametrize("depth", [3, 12])
def test_a_block_runs_as_often_at_any_depth(depth, monkeypatch):
    monkeypatch.setattr(fitting, "_LAYER_GROUP_BYTES", 1)
    model, calls = Chain(depth), Counter()
    for block in model.blocks:
        block.down.register_forward_hook(lambda layer, *_: calls.update([layer]))
    runner.compress(model, {"module_name_configs": {"blocks.*": GPTQ["global_config"]}}, batches())
    # Once for each batch, and once for the proof. The first also shows what a block returns.
    assert [calls[block.down] for block in model.blocks] == [7, *[4] * (depth - 1)]


@pytest.mark.parametrize(
    "options",
    [
        {"between": torch.tanh},
        {"between": torch.Tensor.tanh_},
        {"order": reversed},
        {"order": lambda blocks: [*blocks, *blocks]},
    ],
)
def test_blocks_that_are_no_chain_get_whole_passes(options, fitted):
    assert_fitted_on_float_inputs(Chain(**options), "blocks", batches(), fitted)


def packed_bytes(folder, store):
    model = Chain()
    recipe = copy.deepcopy(GPTQ)
    recipe["global_config"]["quantize"]["activation_bits"] = 8
    compress_measured(model, OptimizationConfig.from_dict(recipe), batches(), store=store)
    runner.save(model, folder / "m.safetensors")
    return (folder / "m.safetensors").read_bytes()


def interrupt(folder, store, after, monkeypatch):
    keep = BlockFiles.keep

    def keep_and_stop(self, chain, position, outputs):
        keep(self, chain, position, outputs)
        if position == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BlockFiles, "keep", keep_and_stop)
        packed_bytes(folder, store)


@pytest.mark.parametrize("after", range(4))
def test_going_on_after_any_block_gives_the_same_bytes(after, tmp_path, fitted, monkeypatch):
    expected = packed_bytes(tmp_path, None)
    store = BlockFiles(tmp_path / "blocks", "key")
    interrupt(tmp_path, store, after, monkeypatch)
    fitted.clear()
    assert packed_bytes(tmp_path, store) == expected
    assert len(fitted) == 2 + 3 * (3 - after)


@pytest.mark.parametrize("fault", ["blocks.0", "blocks.0.outputs", "key"])
def test_damaged_or_foreign_blocks_are_made_again(fault, tmp_path, fitted, monkeypatch):
    expected = packed_bytes(tmp_path, None)
    store = BlockFiles(tmp_path / "blocks", "key")
    interrupt(tmp_path, store, 2, monkeypatch)
    if fault == "key":
        store = BlockFiles(store.folder, "another")
    else:
        file = store.folder / f"{fault}.safetensors"
        file.write_bytes(file.read_bytes()[:-4] + b"bad!")
    fitted.clear()
    assert packed_bytes(tmp_path, store) == expected and len(fitted) == 14
