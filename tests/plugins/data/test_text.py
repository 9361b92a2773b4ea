import gzip

import pytest
import torch

from runner.errors import UserError
from runner_plugins.data.text import Text
from tests.plugins.data import tiny_hub
from tests.plugins.data.samples import batch, stored

LETTERS = "".join(map(chr, range(32, 122)))


def test_splits_are_consecutive_parts_and_targets_are_the_next_tokens(tmp_path):
    (tmp_path / "t.dz").write_bytes(gzip.compress(LETTERS.encode("utf-16")))
    splits = Text(path=str(tmp_path / "t.dz"), length=4).load()
    for part, start, end in [(splits.train, 0, 68), (splits.val, 72, 80), (splits.test, 81, 89)]:
        tokens, following = batch(part)
        assert bytes(tokens.flatten().tolist()).decode() == LETTERS[start:end]
        assert torch.equal(following, tokens + 1)


def test_a_named_encoding_serves_training_and_new_text(tmp_path):
    file = tmp_path / "t.txt"
    file.write_text("Жи" * 30, encoding="cp1251")
    source = Text(path=str(file), length=4, encoding="cp1251")
    splits = source.load()
    for samples in (splits.train, source.read_inputs(file, splits.info).samples):
        assert bytes(samples[0][0].tolist()).decode() == "Жи"


def test_a_folder_gives_the_splits(tmp_path):
    (tmp_path / "train.txt").write_text("a" * 50)
    (tmp_path / "test.txt").write_text("b" * 9)
    splits = Text(path=str(tmp_path), length=4).load()
    assert batch(splits.test)[0].tolist() == [[98] * 4] * 2
    assert batch(splits.train, splits.val)[0].unique().tolist() == [97]
    with pytest.raises(UserError, match=r"test.txt: has 9 tokens.*lower data.length"):
        Text(path=str(tmp_path), length=9).load()


def test_the_models_tokenizer_reads_long_and_new_text(tmp_path):
    model, file = tiny_hub.language_model(tmp_path / "model"), tmp_path / "t.txt"
    file.write_text("a very good film " * 8000)
    splits = Text(path=str(file), length=4, pretrained=model).load()
    assert splits.info.num_outputs == 12
    tokens, _ = splits.train.fetch(torch.arange(len(splits.train)))
    assert tokens.unique(dim=0).tolist() == [[9, 8, 5, 7]]
    file.write_text("a very good film very bad")
    new = Text().read_inputs(file, stored(splits.info))
    assert batch(new.samples)[0].tolist() == [[9, 8, 5, 7], [5, 7, 8, 6]]
    with pytest.raises(UserError, match="takes at most 16 tokens"):
        Text(path=str(file), pretrained=model).load()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "model" / name).unlink()
    with pytest.raises(UserError, match=r"[Tt]okenizer"):
        Text(path=str(file), length=4, pretrained=model).load()
