import copy
import itertools
import pickle
import weakref

import attrs
import pytest
import torch
from torch import nn

import runner
from runner import registry
from runner.compression import fitting
from runner.compression.attached.weights import compressed_weights, release, restore
from runner.compression.format.file import describe
from runner.compression.lifecycle import detach, finalize, set_step
from runner.errors import UserError
from tests.compression.zoo import everywhere, for_training, mlp, token_batches, zoo

INT8 = everywhere(quantize={"activation_bits": 8})
GPTQ = everywhere(quantize={"bits": 3, "algorithm": "gptq"})


def inputs(rows=32, seed=0):
    return torch.randn(rows, 16, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_fast_paths_use_compressed_weights_and_inputs(padded):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 5, 8)
    options = {"src_key_padding_mask": torch.arange(5).expand(3, 5) > 3} if padded else {}
    config = everywhere(binarize={"channel_scale": True})
    runner.compress(model, config, [{"src": x, **options}])
    slow = model(x, **options)[:, :4]
    with torch.no_grad():
        torch.testing.assert_close(model(x, **options)[:, :4], slow)
    detach(model)
    assert (model(x, **options)[:, :4] - slow).abs().max() > 0.1


def test_hugging_face_gpt2_keeps_its_tie_and_generates_after_reloading(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=11, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), token_batches()[0]
    runner.compress(model, GPTQ, [{"input_ids": tokens}])
    column = model.transformer.h[0].mlp.c_proj.weight[:, 0]
    assert len(column) == 32
    assert len(column.unique()) <= 8
    runner.save(model, tmp_path / "m.safetensors")
    loaded = runner.load(tmp_path / "m.safetensors", transformers.GPT2LMHeadModel(config).eval())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    options = {"max_new_tokens": 2, "pad_token_id": 0, "attention_mask": torch.ones_like(tokens)}
    assert torch.equal(loaded.generate(tokens, **options), model.generate(tokens, **options))


def test_copies_and_pickles_compute_the_same_during_and_after_training():
    tokens = token_batches()
    model = for_training(zoo(transposed_linear=False), INT8, tokens).eval()
    for _ in range(2):
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert torch.equal(twin(tokens[0]), model(tokens[0]))
            assert isinstance(twin.mix, nn.Linear)
            finalize(twin)
            assert twin.head.weight is twin.embed.weight
        finalize(model)


def test_a_float_optimizer_goes_on_after_attaching():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    before = for_training(model, everywhere(quantize={"bits": 4})).fc.weight.detach()
    model(inputs()).sum().backward()
    optimizer.step()
    assert not torch.equal(model.fc.weight, before)


@pytest.mark.parametrize("method", ["quantize", "palettize", "binarize"])
def test_a_compressed_model_that_trains_on_stays_compressed(method, tmp_path):
    settings = {"inputs": None} if method == "binarize" else {"bits": 2}
    model = runner.compress(mlp(), everywhere(prune={}, **{method: settings}))
    before = model.fc.weight.detach().clone()
    optimizer = torch.optim.Adam(model.train().parameters(), lr=1.5, fused=True)
    model(inputs()).square().sum().backward()
    optimizer.step()
    after = model.eval().fc.weight
    assert not torch.equal(after, before)
    assert all(len(row.unique()) <= 5 for row in after)
    assert (after == 0).float().mean() >= 0.5
    runner.save(model, tmp_path / "m.safetensors")
    assert torch.equal(runner.load(tmp_path / "m.safetensors", mlp(1)).fc.weight, after)


def test_float_weights_loaded_into_a_compressed_model_are_rounded():
    model = runner.compress(mlp(), everywhere(palettize={"bits": 2}))
    model.load_state_dict(mlp(1).state_dict())
    assert len(model.fc.weight.unique()) == 4


def test_a_weight_stays_on_its_grid_after_a_change_of_type():
    model = runner.compress(mlp(), everywhere(quantize={"bits": 4}))
    weight = model.fc.weight.detach().clone()
    assert torch.equal(model.bfloat16().float().fc.weight, weight)


@pytest.mark.parametrize("made_inside", [False, True])
def test_converting_across_inference_mode_leaves_a_usable_model(made_inside):
    with torch.inference_mode(made_inside):
        model = runner.compress(mlp(), everywhere(quantize={}))
        expected = model(inputs())
        runner.convert(model, "cpu")
    with torch.inference_mode(not made_inside):
        runner.convert(model, "default")
    with torch.inference_mode(made_inside):
        assert torch.equal(model(inputs()), expected)


def test_a_layer_that_pruning_empties_is_reported(tmp_path):
    model = runner.compress(mlp(widths=(16, 8, 1)), everywhere(prune={"pattern": "channel"}))
    runner.save(model, tmp_path / "m.safetensors")
    notes = [row.note for row in describe(tmp_path / "m.safetensors")]
    assert notes == [None, "pruning left none of its weights"]


def test_swapped_arguments_and_classes_are_named(tmp_path):
    path = tmp_path / "m.safetensors"
    for function, args in [
        (runner.save, (path, mlp())),
        (runner.load, (mlp(), path)),
        (runner.load, (path, nn.Linear)),
    ]:
        with pytest.raises(UserError, match="not an instance of nn"):
            function(*args)


def test_a_released_weight_holds_nothing_and_still_saves(tmp_path):
    model = runner.compress(mlp(), everywhere(quantize={}))
    expected, state = model(inputs()), copy.deepcopy(model.state_dict())
    runner.save(model, tmp_path / "a.safetensors")
    packed = next(compressed_weights(model)).packed
    stored, codes = pickle.dumps(packed), weakref.ref(packed.codes)
    del packed
    release(model.fc, "weight", lambda: pickle.loads(stored))
    assert codes() is None
    assert next(model.parameters()).untyped_storage().nbytes() == 0
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    runner.save(model, tmp_path / "b.safetensors")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()
    restore(model.fc, "weight")
    assert torch.equal(next(model.parameters()), state["fc.weight"])
    assert torch.equal(model(inputs()), expected)


def test_detach_leaves_plain_modules_with_the_compressed_weights():
    model = runner.compress(zoo(), INT8, token_batches())
    weight = model.mix.weight.detach().clone()
    detach(model)
    assert [type(m) for m in model.modules()] == [type(m) for m in zoo().modules()]
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert torch.equal(model.mix.weight, weight)
    assert model.head.weight is model.embed.weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_float_types_reload_exactly(dtype, tmp_path):
    x = inputs().to(dtype)
    for number, config in enumerate([INT8, GPTQ, everywhere(prune={})]):
        model = runner.compress(mlp().to(dtype), config, [x])
        runner.save(model, path := tmp_path / f"{number}.safetensors")
        assert torch.equal(runner.load(path, mlp(1).to(dtype))(x), model(x))


def test_autocast_does_not_change_the_weight_and_compile_does_not_break_the_graph():
    model = for_training(mlp(), INT8, [inputs()])
    with torch.autocast("cpu", torch.bfloat16):
        weight = model.fc.weight
        model(inputs()).sum().backward()
    assert torch.equal(weight, model.fc.weight)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(compiled(inputs()), model(inputs()))
    finalize(model.eval())
    assert torch.equal(compiled(inputs()), model(inputs()))


@pytest.mark.parametrize(
    "rule",
    [
        {"quantize": {"bits": 4, "group_size": 4}},
        {"palettize": {"bits": 2}, "prune": {"sparsity": 0.5}},
        {"binarize": {}},
    ],
    ids=lambda rule: "+".join(rule),
)
def test_compile_takes_every_method_in_every_phase(rule):
    model, x = for_training(mlp(), everywhere(**rule), [inputs()]), inputs()
    for finished, training in itertools.product((False, True), (True, False)):
        if finished and training:
            finalize(model)
        torch.compiler.reset()
        compiled = torch.compile(model.train(training), backend="eager")
        assert torch.equal(compiled(x), model(x))


def test_calibration_keeps_no_batch_and_changes_no_mode_or_statistic():
    seen = []

    def batches():
        for seed in range(5):
            assert sum(batch() is not None for batch in seen) <= 1
            seen.append(weakref.ref(batch := token_batches(1, seed)[0]))
            yield batch

    model = zoo().train()
    model.block.eval()
    runner.compress(
        model, everywhere(prune={"algorithm": "sparsegpt"}, **INT8["global_config"]), batches()
    )
    assert len(seen) == 5
    assert (model.training, model.norm.training, model.block.training) == (True, True, False)
    assert model.norm.num_batches_tracked == 0


def test_later_layer_groups_see_what_earlier_ones_changed(monkeypatch):
    batches = [inputs(seed=seed) for seed in range(3)]
    at_once = runner.compress(mlp(), GPTQ, iter(batches))
    first = runner.compress(mlp(), {"module_name_configs": {"fc": GPTQ["global_config"]}}, batches)
    hidden = [first.relu(first.fc(x)).detach() for x in batches]
    expected = runner.compress(mlp().head, GPTQ, hidden).weight
    monkeypatch.setattr(fitting, "_LAYER_GROUP_BYTES", 1)
    assert torch.equal(runner.compress(mlp(), GPTQ, batches).head.weight, expected)
    assert not torch.equal(at_once.head.weight, expected)


@pytest.mark.parametrize(
    ("batches", "cause"),
    [
        ([], "no batches"),
        (inputs(), "one batch"),
        ([inputs().numpy()], "numpy array"),
        ([{"pixels": inputs()}], "does not fit the model's forward"),
        ([inputs(), inputs() / 0], '"fc" holds NaN or infinity'),
    ],
)
def test_bad_calibration_is_refused_and_leaves_the_model_float(batches, cause):
    model = mlp()
    with pytest.raises(UserError, match=cause):
        runner.compress(model, INT8, batches)
    assert type(model.fc) is nn.Linear
    assert torch.equal(model(inputs()), mlp()(inputs()))


def test_labels_in_calibration_batches_are_dropped():
    labelled = runner.compress(mlp(), INT8, [(inputs(), torch.zeros(32))])
    assert torch.equal(labelled(inputs()), runner.compress(mlp(), INT8, [inputs()])(inputs()))


def test_a_weight_with_nan_is_refused():
    model = mlp()
    model.head.weight.data[0, 0] = torch.nan
    with pytest.raises(UserError, match=r'"head.weight" holds NaN'):
        runner.compress(model, everywhere(quantize={}))


def test_a_module_that_calibration_never_calls_is_reported(tmp_path):
    model = nn.Linear(16, 4)
    model.spare = nn.Linear(4, 4)
    config = everywhere(quantize={"activation_bits": 8, "algorithm": "gptq"})
    runner.save(runner.compress(model, config, [inputs()]), tmp_path / "m.safetensors")
    used, spare = describe(tmp_path / "m.safetensors")
    assert used.note is None
    assert "no hessian" in spare.note
    assert "never called" in spare.note


def test_an_unfinished_training_is_not_saved_but_can_be_finalized(tmp_path):
    config = everywhere(
        prune={"schedule": "polynomial", "sparsity": 0.75}, palettize={"begin": 0.9}
    )
    model = for_training(mlp(), config)
    set_step(model, 1, 10)
    assert (model.fc.weight == 0).float().mean() < 0.75
    with pytest.raises(UserError, match="still being compressed"):
        runner.save(model, tmp_path / "m.safetensors")
    finalize(model)
    assert (model.fc.weight == 0).float().mean() == 0.75
    assert len(model.fc.weight.unique()) == 17


def test_a_users_codec_needs_only_encode(tmp_path, monkeypatch):
    monkeypatch.setattr(registry.methods, "_entries", dict(registry.methods._entries))

    @runner.register_method("ternary")
    @attrs.frozen
    class Ternary(runner.Codec):
        bits: int = 2

        def encode(self, matrix, state):
            codes = (matrix.sign() * (matrix.abs() > 0.1) + 1).to(torch.uint8)
            table = matrix.new_tensor([[-0.2, 0, 0.2, 0]])
            return runner.PackedWeight(shape=matrix.shape, bits=self.bits, codes=codes, table=table)

    runner.save(runner.compress(mlp(), everywhere(ternary={})), tmp_path / "m.safetensors")
    loaded = runner.load(tmp_path / "m.safetensors", mlp(1))
    assert loaded.fc.weight.unique().tolist() == pytest.approx([-0.2, 0, 0.2])
    with pytest.raises(UserError, match=r"Ternary.encode is at fault: codes must be"):
        runner.compress(mlp(), everywhere(ternary={"bits": 1}))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_every_method_trains_and_reloads_on_cuda(tmp_path):
    from tests.plugins.methods.test_contract import RECIPES

    tokens = token_batches()
    for recipe in RECIPES:
        model = for_training(zoo().cuda(), {"global_config": recipe}, tokens)
        for step in range(3):
            set_step(model, step, 3)
            with torch.autocast("cuda", torch.bfloat16):
                model(tokens[0].cuda()).sum().backward()
        finalize(model)
        runner.save(model, tmp_path / "m.safetensors")
        loaded = runner.load(tmp_path / "m.safetensors", zoo(1).cuda())
        assert torch.equal(loaded.mix.weight, model.mix.weight)
        on_cpu = runner.load(tmp_path / "m.safetensors", zoo(1))
        assert torch.equal(on_cpu.mix.weight, model.cpu().mix.weight)
