"""What every method, and every pruner with every codec, must do on every kind of layer."""

import copy
import io
import subprocess
import sys

import pytest
import torch

import runner
from runner import registry
from runner.compression.attached.shadow import stacks_of
from runner.compression.attached.weights import compressed_weights
from runner.compression.format.file import describe
from runner.compression.lifecycle import attach, calibrate, finalize, set_step
from runner.compression.methods import Codec, Pruner, Slimmer
from runner.compression.recipe.plan import make_plan
from tests.compression.zoo import token_batches, zoo

STEPS = 6
MILESTONES = {"observe": 0.1, "quantize": 0.3, "freeze_ranges": 0.6, "freeze_batch_norm": 0.6}
GRADUAL = {"schedule": "polynomial", "updates": 4, "end": 0.7}
VARIANTS = {
    "quantize": [
        {"bits": 3, "group_size": 5, "symmetric": False, "range": "mse", "algorithm": "gptq"},
        {"bits": 4, "activation_bits": 8, "learn_scale": True, "milestones": MILESTONES},
        {"bits": 2, "per_channel": False, "range": "moving_average"}
        | {"activation_bits": 8, "dynamic": True},
        {"algorithm": "rate", "step": 0.7, "penalty": 0.05},
    ],
    "palettize": [
        {"bits": 2, "channels_per_table": 4, "channel_scale": True, "int8_table": True}
        | {"algorithm": "dkm", "begin": 0.3},
        {"bits": 3, "algorithm": "weighted_kmeans"},
    ],
    "binarize": [
        {"weights": "progressive_sign", "inputs": "swish_sign", "channel_scale": True},
        {"weights": "heaviside", "inputs": "dorefa"},
    ],
    "prune": [
        {"sparsity": 0.6, "scope": "global", **GRADUAL},
        {"algorithm": "sparsegpt"},
        {"pattern": "n_m", **GRADUAL},
        {"pattern": "block", "block": [2, 3], "begin": 0.5},
    ],
}


def recipes():
    """Each registered method on a weight with its defaults, its variants, and all pairs.

    A slimmer acts on a whole model, and is tested in tests/compression/slimming.
    """
    names = [
        n for n in registry.methods.names() if not issubclass(registry.methods.get(n), Slimmer)
    ]
    pruners, codecs = (
        [name for name in names if issubclass(registry.methods.get(name), role)]
        for role in (Pruner, Codec)
    )
    for name in names:
        for settings in ({}, *VARIANTS.get(name, [])):
            yield {name: settings}
    for pruner in pruners:
        for codec in codecs:
            yield {pruner: VARIANTS.get(pruner, [{}])[0], codec: VARIANTS.get(codec, [{}])[0]}
    yield {
        "prune": {"algorithm": "sparsegpt", "pattern": "n_m"},
        "quantize": VARIANTS["quantize"][0],
    }


RECIPES = list(recipes())
every_recipe = pytest.mark.parametrize(
    "recipe", RECIPES, ids=[f"{n}-{'+'.join(recipe)}" for n, recipe in enumerate(RECIPES)]
)


def attached_zoo(recipe, seed=0):
    model = zoo(seed)
    config = runner.OptimizationConfig(global_config=recipe)
    attach(model, make_plan(model, config, has_calibration=True))
    return model, torch.optim.Adam(model.parameters(), lr=0.01, foreach=True)


def train(model, optimizer, steps):
    model.train()
    for step in steps:
        set_step(model, step, STEPS)
        tokens = token_batches(1, seed=step)[0]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens), tokens[:, 0]).backward()
        # DDP fails on a parameter without a gradient.
        assert [name for name, p in model.named_parameters() if p.grad is None] == []
        optimizer.step()


def weights(model):
    return {
        (name, parameter): getattr(module, parameter).detach().clone()
        for name, module in model.named_modules()
        for parameter in stacks_of(module)
    }


def outputs(model):
    with torch.no_grad():
        return model.eval()(token_batches(1, seed=99)[0])


@every_recipe
def test_post_training_compression_reaches_every_weight_and_reloads(recipe, tmp_path):
    model, original = zoo(), zoo()
    seed = torch.get_rng_state()
    runner.compress(model, {"global_config": recipe}, token_batches())
    assert torch.equal(seed, torch.get_rng_state())
    assert list(model.state_dict()) == list(original.state_dict())
    matrices = {name for name, p in original.state_dict().items() if p.dim() > 1}
    assert {f"{w.name}.{w.parameter}" for w in compressed_weights(model)} == matrices
    for weight in compressed_weights(model):
        read = getattr(weight.module, weight.parameter)
        assert torch.equal(read, weight.packed.dequantize())
        assert read.isfinite().all()

    runner.save(model, tmp_path / "a.safetensors")
    loaded = runner.load(tmp_path / "a.safetensors", zoo(seed=1))
    assert torch.equal(outputs(loaded), outputs(model))
    assert not torch.equal(outputs(loaded), outputs(original))
    assert loaded.head.weight is loaded.embed.weight
    runner.save(loaded, tmp_path / "b.safetensors")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()

    rows = {row.name: row for row in describe(tmp_path / "a.safetensors")}
    assert sorted(rows["mix"].methods) == sorted(recipe)
    assert rows["norm"].skipped
    if "prune" in recipe:
        read = [w for (name, _), w in weights(loaded).items() if name != "head"]
        zeros = sum(int((w == 0).sum()) for w in read) / sum(w.numel() for w in read)
        assert zeros >= recipe["prune"].get("sparsity", 0.5)


@every_recipe
def test_fine_tuning_resumes_exactly_and_stores_the_trained_weights(recipe, tmp_path):
    model, optimizer = attached_zoo(recipe)
    calibrate(model, token_batches(), training=True)
    train(model, optimizer, range(3))
    checkpoint = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], checkpoint)
    train(model, optimizer, range(3, STEPS))

    resumed, resumed_optimizer = attached_zoo(recipe, seed=1)
    checkpoint.seek(0)
    state, optimizer_state = torch.load(checkpoint, weights_only=True)
    resumed.load_state_dict(state)
    resumed_optimizer.load_state_dict(optimizer_state)
    calibrate(resumed, token_batches(), training=True)
    train(resumed, resumed_optimizer, range(3, STEPS))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    in_training = weights(model)
    trained_outputs = outputs(model)
    torch.testing.assert_close(weights(model), in_training, rtol=0, atol=0)
    finalize(model)
    runner.save(model, tmp_path / "m.safetensors")
    loaded = runner.load(tmp_path / "m.safetensors", zoo(seed=2))
    torch.testing.assert_close(weights(loaded), in_training, rtol=0, atol=0)
    assert torch.equal(outputs(loaded), trained_outputs)
    assert torch.equal(outputs(copy.deepcopy(loaded)), trained_outputs)


def test_a_fresh_process_gives_the_same_outputs(tmp_path):
    expected = []
    for number, recipe in enumerate(RECIPES):
        model = runner.compress(zoo(), {"global_config": recipe}, token_batches(1))
        runner.save(model, tmp_path / f"{number}.safetensors")
        expected.append(outputs(model))
    script = f"""
import runner, torch
from tests.compression.zoo import token_batches, zoo
paths = [f"{tmp_path}/{{n}}.safetensors" for n in range({len(RECIPES)})]
with torch.no_grad():
    outputs = [runner.load(path, zoo(seed=5))(token_batches(1, seed=99)[0]) for path in paths]
torch.save(outputs, "{tmp_path}/outputs.pt")
"""
    root = __file__.rpartition("tests")[0]
    subprocess.run([sys.executable, "-c", script], check=True, cwd=root)
    torch.testing.assert_close(torch.load(tmp_path / "outputs.pt"), expected, rtol=0, atol=0)
