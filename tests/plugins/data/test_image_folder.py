import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from runner.errors import UserError
from runner_plugins.data.image_folder import ImageFolder
from runner_plugins.data.images import pictures
from tests.plugins.data import tiny_hub
from tests.plugins.data.samples import batch, everything, stored


def fill(root, colours, count=5, size=(8, 6)):
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            Image.new("RGB", size, colour).save(root / name / f"{number}.png")
    return str(root)


def test_classes_are_folders_and_litter_is_passed_over(tmp_path, caplog):
    fill(tmp_path, {"train": "blue", "car": "red", ".cache": "white", "__MACOSX": "white"})
    (tmp_path / "car" / "0.png").rename(tmp_path / "car" / "0.PNG")
    (tmp_path / "car" / "loop").symlink_to(tmp_path)
    for litter in ("README.md", "car/._1.png", "car/Thumbs.db", "car/notes.txt"):
        (tmp_path / litter).write_text("x")
    splits = ImageFolder(path=str(tmp_path)).load()
    assert (splits.info.class_names, splits.info.input_shape) == (("car", "train"), (3, 6, 8))
    images, labels = everything(splits)
    assert images[labels == 0].mean((2, 3)).tolist() == [[1, 0, 0]] * 5
    assert images[labels == 1].mean((2, 3)).tolist() == [[0, 0, 1]] * 5
    assert "Skipped 2 file(s)" in caplog.text


def test_given_splits_mixed_sizes_and_new_files(tmp_path):
    fill(tmp_path / "d" / "Train", {"a": "black", "b": "white"}, size=(12, 10))
    fill(tmp_path / "d" / "test", {"b": "white"}, count=2, size=(30, 50))
    splits = ImageFolder(path=str(tmp_path / "d"), channels=1, mean=(0.5,), std=(0.25,)).load()
    images, labels = batch(splits.test)
    assert labels.tolist() == [1, 1] and torch.equal(images, torch.full((2, 1, 10, 10), 2.0))
    new = ImageFolder().read_inputs(tmp_path / "d" / "test", stored(splits.info))
    assert new.names == ["b/0.png", "b/1.png"] and torch.equal(batch(new.samples)[0], images)
    fill(tmp_path / "d" / "test", {"c": "red"})
    with pytest.raises(UserError, match='test/c: the label "c" is not in the training data'):
        ImageFolder(path=str(tmp_path / "d")).load()


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (4, 4), 100), (100, 100, 100)),
        ("deep.png", Image.new("I;16", (4, 4), 100 * 257), (100, 100, 100)),
        ("deep.tif", Image.new("I;16B", (4, 4), 100 * 257), (100, 100, 100)),
        ("deep.pgm", Image.new("I;16", (4, 4), 100 * 257), (100, 100, 100)),
        ("float.tif", Image.new("F", (4, 4), 0.4), (102, 102, 102)),
        ("clear.png", Image.new("RGBA", (4, 4), (9, 9, 9, 0)), (255, 255, 255)),
        ("solid.png", Image.new("LA", (4, 4), (9, 255)), (9, 9, 9)),
        ("print.tif", Image.new("CMYK", (4, 4), (0, 255, 255, 0)), (255, 0, 0)),
        ("palette.gif", Image.new("RGB", (4, 4), "blue"), (0, 0, 255)),
        ("bit.png", Image.new("1", (4, 4), 1), (255, 255, 255)),
    ],
)
def test_every_mode_gives_its_colour(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    assert pictures.decode(str(tmp_path / name)).convert("RGB").getpixel((1, 1)) == expected


def test_exif_rotation_is_applied(tmp_path):
    image, exif, file = Image.new("L", (32, 16)), Image.Exif(), str(tmp_path / "a.jpg")
    image.paste(255, (0, 0, 16, 16))
    exif[0x0112] = 6  # shown turned clockwise, so the left half is on top
    image.save(file, exif=exif)
    assert np.asarray(pictures.decode(file))[[4, 28], 8].tolist() == [255, 0]
    assert pictures.inspect(file) == ((32, 16), True)


def test_unreadable_images_are_all_named_before_training(tmp_path):
    fill(tmp_path, {"a": "red", "b": "blue"})
    Image.effect_noise((64, 64), 50).save(cut := tmp_path / "a" / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-300])
    (tmp_path / "a" / "empty.png").touch()
    (tmp_path / "b" / "huge.pgm").write_bytes(b"P5 9000 9000 255 ")
    Image.new("L", (1, 500)).save(tmp_path / "b" / "thin.png")
    message = (
        r"cut.jpg: can't be read.*\n.*empty.png.*\n.*huge.pgm: is over the limit.*\n.*thin.png"
    )
    with pytest.raises(UserError, match=message):
        ImageFolder(path=str(tmp_path)).load()


def test_wrong_layouts_are_named(tmp_path):
    fill(tmp_path / "training", {"a": "red", "b": "blue"})
    (tmp_path / "training" / "c").mkdir()
    for folder, message in {
        "": "no folder named train",
        "training": "c: has no images",
        "training/c": "c: has no images",
        "training/a/0.png": "is a file",
    }.items():
        with pytest.raises(UserError, match=message):
            ImageFolder(path=str(tmp_path / folder)).load()


def test_pixels_are_read_when_asked_for(tmp_path):
    test = ImageFolder(path=fill(tmp_path, {"a": "red", "b": "red"})).load().test
    Image.new("RGB", (8, 6), "white").save(test.files[0])
    assert test[0][0].min() == 1


def test_the_folders_of_an_embedders_images_need_not_be_classes(tmp_path, caplog):
    from tests.plugins.models import tiny_models

    fill(tmp_path / "d" / "train", {"a": "black", "b": "white"})
    fill(tmp_path / "d" / "test", {"c": "red"})
    model = tiny_models.dinov2(tmp_path / "model")
    splits = ImageFolder(path=str(tmp_path / "d"), pretrained=model).load()
    assert (splits.info.kind, len(splits.test)) == ("unlabelled", 5)
    assert 'test/c: the label "c" is not in the training data' in caplog.text


@pytest.mark.parametrize(
    ("sizes", "loose"),
    [([1] * 4, 0), ([3, 3, 0], 0), ([3, 3], 7)],
    ids=["one each", "an empty folder", "mostly loose"],
)
def test_an_embedder_gets_every_image_of_any_layout(tmp_path, sizes, loose):
    from tests.plugins.models import tiny_models

    tiny_models.images(tmp_path / "d", loose)
    for number, size in enumerate(sizes):
        tiny_models.images(tmp_path / "d" / str(number), size)
    model = tiny_models.dinov2(tmp_path / "model")
    splits = ImageFolder(path=str(tmp_path / "d"), pretrained=model).load()
    assert splits.info.kind == "unlabelled"
    assert len(splits.train) + len(splits.val or ()) + len(splits.test) == sum(sizes) + loose


def test_a_pretrained_classifier_is_scored_on_one_image_of_each_class(tmp_path):
    from tests.plugins.data import tiny_hub
    from tests.plugins.models import tiny_models

    for number in range(10):
        tiny_models.images(tmp_path / "d" / str(number), 1)
    model = tiny_hub.image_classifier(tmp_path / "model", labels="abcdefghij")
    splits = ImageFolder(path=str(tmp_path / "d"), pretrained=model).load()
    parts = [splits.train, splits.val, splits.test]
    assert list(map(len, parts)) == [7, 1, 2]
    labels = [int(part[index][1]) for part in parts for index in range(len(part))]
    assert sorted(labels) == list(range(10))


def test_a_pretrained_model_gives_preprocessing_and_label_numbers(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = tiny_hub.image_classifier(tmp_path / "model")
    root = fill(tmp_path / "d", {"Sea_Lion": "red", "tabby": "lime", "3": "blue"})
    splits = ImageFolder(path=root, pretrained=model).load()
    images, labels = everything(pickle.loads(pickle.dumps(splits)))
    assert splits.info.num_outputs == 4
    brightest = images.mean((2, 3)).argmax(1).tolist()
    assert set(zip(brightest, labels.tolist(), strict=True)) == {(0, 2), (1, 0), (2, 3)}

    image = Image.effect_noise((40, 30), 50).convert("RGB")
    image.save(tmp_path / "new.png")
    new = ImageFolder().read_inputs(tmp_path / "new.png", stored(splits.info))
    processor = transformers.AutoImageProcessor.from_pretrained(model, backend="pil")
    assert torch.equal(batch(new.samples)[0], processor(image, return_tensors="pt").pixel_values)

    fill(tmp_path / "d", {"crane": "white"})  # two of the model's labels
    with pytest.raises(UserError, match='"crane" is not one of the 4 labels'):
        ImageFolder(path=root, pretrained=model).load()
    own = ImageFolder(path=root, pretrained=model, classes="sorted").load()
    assert own.info.class_names == ("3", "Sea_Lion", "crane", "tabby")
