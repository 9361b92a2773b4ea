import hashlib
import random
from pathlib import Path

import attrs
import pytest
import safetensors.torch
import torch
from torch import nn

import runner
from runner.compression.attached.weights import compressed_weights
from runner.compression.format import manifest, streams
from runner.compression.format.file import describe, float_bytes, read_metadata, stored_bytes
from runner.errors import UserError
from tests.compression.zoo import everywhere, mlp, zoo

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.fixture
def path(tmp_path):
    config = everywhere(prune={"sparsity": 0.8}, quantize={"bits": 3, "symmetric": False})
    model = runner.compress(mlp(widths=(64, 24, 4)), config)
    runner.save(model, tmp_path / "m.safetensors", metadata={"classes": ["ä", '"b"'], "n": 0})
    return tmp_path / "m.safetensors"


def load(path):
    return runner.load(path, mlp(1, widths=(64, 24, 4)))


def rewrite(path, data=None, **changes):
    """Change fc.weight as a faulty writer might, so that the checksum holds."""
    content, tensors = manifest.read(path)
    content.weights["fc.weight"] = attrs.evolve(content.weights["fc.weight"], **changes)
    if data is not None:
        tensors["fc.weight"] = data
    manifest.write(target := path.with_name("changed.safetensors"), content, tensors)
    return target


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_take_their_bits_and_no_more(bits, tmp_path):
    model = runner.compress(nn.Linear(300, 100, bias=False), everywhere(palettize={"bits": bits}))
    runner.save(model, path := tmp_path / "m.safetensors")
    assert 0 < path.stat().st_size - 30_000 * bits / 8 < 400 + 2 * 2**bits
    assert describe(path)[0].bytes == stored_bytes(next(compressed_weights(model)).packed)


def test_a_float_model_is_plain_safetensors(tmp_path):
    model = zoo()
    model.memory = nn.LSTM(2, 2)
    safetensors.torch.save_model(model, tmp_path / "plain.safetensors")
    plain = safetensors.torch.load_file(tmp_path / "plain.safetensors")
    assert float_bytes(model) == len(safetensors.torch.save(plain))
    runner.save(model, tmp_path / "m.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "m.safetensors"), plain)


def test_views_of_one_storage_and_modules_with_two_names_are_saved(tmp_path):
    def build(seed):
        model = mlp(seed)
        model.again = model.fc
        whole = torch.randn(6)
        model.register_buffer("left", whole[:4])
        model.register_buffer("right", whole[2:])
        model.register_buffer("nothing", torch.empty(0))
        return model

    model = runner.compress(build(0), everywhere(quantize={}))
    runner.save(model, tmp_path / "m.safetensors")
    loaded = runner.load(tmp_path / "m.safetensors", build(1))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_folder_is_no_place_to_save(tmp_path):
    with pytest.raises(UserError, match="is a folder"):
        runner.save(nn.Linear(2, 2), tmp_path)


def test_metadata_comes_back(path):
    assert read_metadata(path) == {"classes": ["ä", '"b"'], "n": 0}


def test_any_flipped_bit_or_cut_is_refused_or_harmless(path):
    good, expected, rng = path.read_bytes(), load(path).state_dict(), random.Random(0)
    for place in rng.sample(range(len(good)), 120):
        flipped = good[:place] + bytes([good[place] ^ 1 << rng.randrange(8)]) + good[place + 1 :]
        path.write_bytes(flipped)
        try:
            torch.testing.assert_close(load(path).state_dict(), expected, rtol=0, atol=0)
        except UserError as error:
            assert "damaged" in str(error) or "newer" in str(error)
        path.write_bytes(good[:place])
        with pytest.raises(UserError, match="damaged"):
            load(path)


def test_malformed_parts_under_a_good_checksum_never_crash(path):
    good, rng, refused = manifest.read(path)[1]["fc.weight"], random.Random(0), 0
    for trial in range(60):
        data = good[: rng.randrange(len(good)) if trial % 3 == 0 else None].clone()
        if len(data):
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            assert load(rewrite(path, data)).fc.weight.shape == (24, 64)
        except UserError:
            refused += 1
    assert refused >= 20


def test_a_newer_format_says_to_upgrade(path):
    path.write_bytes(path.read_bytes().replace(b'format\\":1', b'format\\":4'))
    with pytest.raises(UserError, match=r"format version 4.*Upgrade"):
        load(path)


@pytest.mark.parametrize("field", ["shape", "scale", "zero_point", "table"])
def test_declaring_more_than_the_model_holds_is_refused_before_expanding(path, field, monkeypatch):
    monkeypatch.setattr(streams, "decode", lambda *_: pytest.fail("expanded"))
    with pytest.raises(UserError, match="1000000"):
        load(rewrite(path, **{field: (10**6, 10**6)}))


def test_another_model_is_refused_and_left_as_it_was(path):
    model = mlp(1)
    model.extra = nn.Linear(1, 1)
    with pytest.raises(UserError) as caught:
        runner.load(path, model)
    assert '"fc.weight" has shape [24, 64] in the file and [24, 16]' in str(caught.value)
    assert '"extra.bias" is missing from the file' in str(caught.value)
    assert torch.equal(model.head.bias, mlp(1).head.bias)


def test_a_broken_tie_is_refused(tmp_path):
    runner.save(runner.compress(zoo(), everywhere(quantize={})), tmp_path / "m.safetensors")
    untied = zoo()
    untied.head = nn.Linear(12, 11, bias=False)
    with pytest.raises(UserError, match=r'"head.weight" is tied'):
        runner.load(tmp_path / "m.safetensors", untied)


def test_other_files_are_named_for_what_they_are(tmp_path):
    safetensors.torch.save_model(mlp(), tmp_path / "plain")
    torch.save(mlp(), tmp_path / "pickle")
    causes = {"plain": "no manifest", "pickle": "not a safetensors", "absent": "no such file"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            runner.load(tmp_path / name, mlp())


def sample_model():
    """The float model of the sample file. Each layer's recipe led to another of the forms."""
    sizes = {"coded": (32, 32), "tiny": (8, 2), "uneven": (96, 64), "across": (64, 32)}
    sizes |= {"down": (60, 128), "wide": (4, 4), "head": (4, 5)}
    model = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
    model.update({"embed": nn.Embedding(5, 4), "conv": nn.Conv2d(2, 2, 3), "bn": nn.BatchNorm2d(2)})
    model.embed.weight = model.head.weight
    return model


def digest(model):
    data = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    return hashlib.sha256(data).hexdigest()[:16]


def test_a_file_of_version_1_still_gives_the_weights_that_were_saved():
    model = runner.load(SAMPLES / "packed_v1.safetensors", sample_model())
    assert digest(model) == "72825f053e0cf490"
    inputs = {weight.name: weight.input for weight in compressed_weights(model)}
    assert (inputs["coded"].scale, inputs["coded"].zero_point) == (pytest.approx(0.02), 50)
    assert (inputs["tiny"].kind, inputs["conv"].pad_value) == ("dynamic", -1)
    assert (inputs["down"].kind, inputs["down"].threshold) == ("step", 0.5)
