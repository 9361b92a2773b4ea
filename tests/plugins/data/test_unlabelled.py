"""Each source without labels, and texts that are padded to their batch."""

import numpy as np
import pytest
import torch

from runner.errors import UserError
from runner_plugins.data.csv import Csv
from runner_plugins.data.image_folder import ImageFolder
from runner_plugins.data.lines import Lines
from runner_plugins.data.npz import Npz
from runner_plugins.data.splitting import divide_unlabelled
from runner_plugins.data.table import TableSource
from runner_plugins.models.mlp import MLP
from tests.plugins.data.samples import everything, stored
from tests.plugins.models import tiny_models


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_models.bert(tmp_path_factory.mktemp("bert"))


def whole(samples):
    return samples.fetch(torch.arange(len(samples)))[0]


@pytest.mark.parametrize(
    ("count", "sizes"),
    [(2, [1, 0, 1]), (5, [1, 2, 2]), (200, [50, 50, 100]), (2000, [1440, 160, 400])],
)
def test_small_sets_give_more_to_the_test_split_or_say_so(count, sizes, caplog):
    parts = divide_unlabelled({"train": count}, "s.txt")
    assert list(map(len, parts)) == sizes
    assert sorted(np.concatenate(parts)) == list(range(count))
    assert ("agreement is a rough figure" in caplog.text) == (count < 100)


def test_lines_are_padded_to_their_batch_and_named_by_number(tmp_path, bert):
    (tmp_path / "train.txt").write_text("a film\n" * 3)
    (tmp_path / "test.txt").write_bytes(b"\xef\xbb\xbfgood\r\n\r\n very bad film \r\nbad\r\n")
    splits = Lines(path=str(tmp_path), pretrained=bert).load()
    assert (splits.info.kind, splits.info.num_outputs) == ("unlabelled", 0)
    inputs = whole(splits.test)
    assert inputs["input_ids"].tolist() == [[2, 5, 3, 0, 0], [2, 8, 6, 7, 3], [2, 6, 3, 0, 0]]
    assert torch.equal(inputs["attention_mask"], (inputs["input_ids"] > 0).long())
    assert splits.test.fetch(torch.tensor([0, 2]))[0]["input_ids"].shape == (2, 3)

    new = Lines().read_inputs(tmp_path / "test.txt", stored(splits.info))
    assert new.names == ["line 1", "line 3", "line 4"]
    torch.testing.assert_close(whole(new.samples), inputs)


def test_long_lines_are_cut_where_the_embedder_says(tmp_path, caplog):
    name = tiny_models.embedder(tmp_path / "model")
    (tmp_path / "s.txt").write_text(("a " * 20 + "\n") * 4)
    splits = Lines(path=str(tmp_path / "s.txt"), pretrained=name).load()
    assert splits.test[0][0]["input_ids"].tolist() == [2, *[9] * 10, 3]
    assert "4 of 4 texts are cut to data.length=12" in caplog.text


def test_bad_lines_are_refused(tmp_path, bert):
    file = tmp_path / "s.txt"
    for text, message in {" \n\n": "s.txt: is empty", "good\n": "too few samples"}.items():
        file.write_text(text)
        with pytest.raises(UserError, match=message):
            Lines(path=str(file), pretrained=bert).load()
    with pytest.raises(UserError, match="needs a tokenizer"):
        Lines(path=str(file)).load()


@pytest.mark.parametrize("source", [TableSource, Csv])
def test_pairs_say_which_text_each_token_is_from(tmp_path, bert, source):
    (tmp_path / "d.csv").write_text("id,q,p\n" + "1,good,a film\n" * 4)
    splits = source(path=str(tmp_path / "d.csv"), text=("q", "p"), pretrained=bert).load()
    assert splits.info.kind == "unlabelled"
    (tmp_path / "new.csv").write_text("p,q\na film,good\nbad,a\n")
    inputs = whole(source().read_inputs(tmp_path / "new.csv", stored(splits.info)).samples)
    assert inputs["input_ids"].tolist() == [[2, 5, 3, 9, 7, 3], [2, 9, 3, 6, 3, 0]]
    assert inputs["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 0]]
    assert torch.equal(splits.test[0][0]["input_ids"], inputs["input_ids"][0])
    with pytest.raises(UserError, match="one column, or two for pairs"):
        source(text=("id", "q", "p"))


def test_only_csv_pads_labelled_texts_to_one_length(tmp_path, bert):
    (tmp_path / "d.csv").write_text("text,y\n" + "good,up\nbad,down\n" * 4)
    options = {"path": str(tmp_path / "d.csv"), "target": "y", "pretrained": bert}
    assert whole(TableSource(**options).load().test)["input_ids"].shape == (2, 3)
    splits = Csv(**options).load()
    assert whole(splits.test)["input_ids"].shape == (2, 8)
    assert splits.info.preprocessing == {"text": "text", "tokenizer": bert}


def test_a_table_without_a_target_is_all_inputs(tmp_path):
    (tmp_path / "d.csv").write_text("a,b\n" + "".join(f"{n},{2 * n}\n" for n in range(10)))
    splits = TableSource(path=str(tmp_path / "d.csv"), standardize=False).load()
    assert sorted(everything(splits)[0].tolist()) == [[n, 2 * n] for n in range(10)]
    with pytest.raises(UserError, match=r"data without labels.*data\.target=COLUMN"):
        MLP(splits.info.input_shape, splits.info.num_outputs)
    with pytest.raises(UserError, match=r"data\.target: is not set.*a, b"):
        TableSource(path=str(tmp_path / "d.csv"), kind="regression").load()


def test_flat_folders_of_images(tmp_path):
    flat = tiny_models.images(tmp_path / "train", 8)
    splits = ImageFolder(path=flat).load()
    assert (splits.info.kind, len(everything(splits)[0])) == ("unlabelled", 8)
    tiny_models.images(tmp_path / "test", 3)
    assert ImageFolder(path=str(tmp_path)).load().test.files == [
        str(tmp_path / "test" / f"{index}.png") for index in range(3)
    ]
    with pytest.raises(UserError, match=r"data\.classes is set, but .* has no class folders"):
        ImageFolder(path=flat, classes="sorted").load()
    tiny_models.images(tmp_path / "test" / "cat", 1)
    with pytest.raises(UserError, match="train: has no class folders"):
        ImageFolder(path=str(tmp_path)).load()


def test_a_detectors_images_keep_their_shapes_and_get_a_mask(tmp_path):
    name = tiny_models.detr(tmp_path / "model")
    photos = tiny_models.images(tmp_path / "photos", 2)
    info = ImageFolder(path=photos, pretrained=name).load().info
    inputs = whole(ImageFolder().read_inputs(tmp_path / "photos", stored(info)).samples)
    assert inputs["pixel_values"].shape == (2, 3, 32, 48)
    assert inputs["pixel_mask"].sum((1, 2)).tolist() == [32 * 32, 32 * 48]


def npz(tmp_path, **arrays):
    np.savez(tmp_path / "d.npz", **arrays)
    return Npz(path=str(tmp_path / "d.npz")).load()


def test_arrays_without_labels(tmp_path):
    x = np.arange(20.0).reshape(10, 2)
    splits = npz(tmp_path, x_train=x[:7], x_test=x[7:])
    assert splits.info.kind == "unlabelled" and whole(splits.test).tolist() == x[7:].tolist()
    assert sorted(everything(npz(tmp_path, x_train=x))[0].tolist()) == x.tolist()
    with pytest.raises(UserError, match="has no array y_test"):
        npz(tmp_path, x_train=x, y_train=np.arange(10), x_test=x)


@pytest.mark.parametrize(
    ("saved", "read", "classes"),
    [
        ([0, 1, 2], [0, 1, 2], 3),
        ([False, True, True], [0, 1, 1], 2),
        ([0, 255, 0], [0, 1, 0], 2),
        ([0, 3, 255], [0, 3, -100], 4),
    ],
)
@pytest.mark.parametrize("shape", [(10, 4, 3), (10, 1, 4, 3)])
def test_masks_make_a_segmentation(tmp_path, saved, read, classes, shape):
    x = np.zeros((10, 2, 4, 3), np.float32)
    y = np.broadcast_to(saved, shape)
    splits = npz(tmp_path, x_train=x, y_train=y, x_test=x, y_test=y)
    assert (splits.info.kind, splits.info.num_outputs) == ("segmentation", classes)
    assert splits.test[0][1].tolist() == [read] * 4
