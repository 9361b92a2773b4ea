"""Runs of each kind of model and data, each with one new sample as a file and as Python."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import command
from tests.plugins.data import tiny_hub
from tests.plugins.models import tiny_models as tiny

COMMIT = "a" * 40
# Commands are forked from a process that has read the hub's environment variables already.
OFFLINE = """
import os
from huggingface_hub import constants

constants.HF_HUB_CACHE = os.path.abspath("cache")
constants.HF_HUB_OFFLINE = True
"""
ODD_CLASSES = ["<img src=x> | *a*", "[b](http://c) ```"]
ODD_COLUMN = 'size "_cm_"\n# <b>'
TEXT = "A very GOOD film a bad film very bad a good film very good"


@dataclass
class Case:
    """`make` fills the project. `new` writes a file to predict on, and returns it with `sample`."""

    make: Callable[[Path], object]
    words: str
    new: Callable[[Path], tuple[Path, str]]


@dataclass
class MovedRun:
    """A run whose project is gone, and what it answered before that."""

    folder: Path
    new: Path
    sample: str
    answers: dict


def on_hub(model, data):
    def make(project):
        repository = project / "cache/models--someone--tiny"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text(COMMIT)
        model(repository / "snapshots" / COMMIT)
        data(project / "data")

    return make


def table(path):
    draw = np.random.default_rng(0)
    rows = ['"size ""_cm_""\n# <b>",city,label']
    for size in draw.normal(170, 20, 60):
        rows.append(f"{size},{draw.choice(['Oslo', 'New York'])},{ODD_CLASSES[int(size > 170)]}")
    path.write_text("\n".join(rows))


def reviews(path):
    rows = [f"{text},{'xyz'[row % 3]}" for row, text in enumerate(tiny.sentences(36))]
    path.write_text("\n".join(["review,label", *rows]))


def photos_by_class(path):
    for label in ("cat", "dog"):
        tiny.images(path / label)


def prose(path):
    path.write_text(" ".join(tiny.sentences(60)))


def arrays(path):
    x = np.random.default_rng(0).random((30, 4), np.float32)
    with path.open("wb") as file:
        np.savez(file, x_train=x, y_train=100 * x[:, :2], x_test=x, y_test=100 * x[:, :2])


def new_file(name, content, sample):
    def write(folder):
        (folder / name).write_text(content)
        return folder / name, repr(sample)

    return write


def new_image(folder):
    pixels = np.random.default_rng(1).integers(0, 256, (32, 48, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "new.png")
    return folder / "new.png", f"Image.open({str(folder / 'new.png')!r})"


def new_clip(folder):
    stereo = np.random.default_rng(1).uniform(-0.5, 0.5, (9000, 2))
    pytest.importorskip("soundfile").write(folder / "new.wav", stereo, 22050)
    return folder / "new.wav", f"__import__('soundfile').read({str(folder / 'new.wav')!r})"


def new_array(folder):
    np.save(folder / "new.npy", np.float32([[1, 0, 0.5, 2]]))
    return folder / "new.npy", "[np.float32([[1, 0, 0.5, 2]])]"


def only_data(write):
    return lambda project: write(project / "data")


NEW_LINE = new_file("new.txt", TEXT, TEXT)
NEW_WINDOW = new_file("new.txt", "a very good film a bad", "a very good film a bad")
NEW_REVIEW = new_file("new.csv", "review\na good film", "a good film")
NEW_PAIR = new_file("new.csv", "query,passage\na film,very bad", ("a film", "very bad"))
NEW_ROW = new_file(
    "new.csv",
    'city,"size ""_cm_""\n# <b>"\nnew  YORK,151.5',
    {"city": "new  YORK", ODD_COLUMN: 151.5},
)
HF = "model=hf model.name=someone/tiny data.path=data"
GIVEN_HEAD = "model.name=someone/tiny data.path=data trainer.max_epochs=1"
BUILT_IN = "data.path=data trainer.max_epochs=1"
CASES = {
    "table": Case(only_data(table), f"model=mlp {BUILT_IN} data=table data.target=label", NEW_ROW),
    "embedder": Case(
        on_hub(tiny.embedder, tiny.lines), f"{HF} model.revision=main data=lines", NEW_LINE
    ),
    "photos": Case(
        only_data(photos_by_class),
        f"model.channels=[4] {BUILT_IN} data=image_folder data.size=12 data.mean=[0.4,0.5,0.6]",
        new_image,
    ),
    "digits": Case(lambda _: None, "model=resnet18 model.width=4 trainer.max_epochs=1", new_image),
    "arrays": Case(only_data(arrays), f"model=mlp {BUILT_IN} data=npz", new_array),
    "slimmed": Case(
        on_hub(tiny.tagger, tiny.lines), f"{HF} data=lines optimization=slim", NEW_LINE
    ),
    "t5": Case(on_hub(tiny.t5, tiny.lines), f"{HF} data=lines", NEW_LINE),
    "causal": Case(on_hub(tiny.causal, tiny.lines), f"{HF} data=lines", NEW_LINE),
    "tagger": Case(on_hub(tiny.tagger, tiny.lines), f"{HF} data=lines", NEW_LINE),
    "reranker": Case(
        on_hub(tiny.reranker, tiny.pairs), f"{HF} data=table data.text=[query,passage]", NEW_PAIR
    ),
    "dinov2": Case(on_hub(tiny.dinov2, tiny.images), f"{HF} data=image_folder", new_image),
    "segformer": Case(on_hub(tiny.segformer, tiny.images), f"{HF} data=image_folder", new_image),
    "detr": Case(on_hub(tiny.detr, tiny.images), f"{HF} data=image_folder", new_image),
    "whisper": Case(on_hub(tiny.whisper, tiny.clips), f"{HF} data=audio_folder", new_clip),
    "sounds": Case(on_hub(tiny.sound_classifier, tiny.clips), f"{HF} data=audio_folder", new_clip),
    "hf_causal_lm": Case(
        on_hub(tiny_hub.language_model, prose),
        f"model=hf_causal_lm {GIVEN_HEAD} data=text data.length=8",
        NEW_WINDOW,
    ),
    "hf_text_classifier": Case(
        on_hub(tiny_hub.text_classifier, reviews),
        f"model=hf_text_classifier {GIVEN_HEAD} data=csv data.text=review data.target=label "
        "data.classes=sorted",
        NEW_REVIEW,
    ),
    "hf_image_classifier": Case(
        on_hub(tiny_hub.image_classifier, photos_by_class),
        f"model=hf_image_classifier {GIVEN_HEAD} data=image_folder data.classes=sorted",
        new_image,
    ),
}
QUICK = ("table", "embedder")
EVERY_CASE = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.optional) for name in CASES
]


def predict(cwd, run, *words):
    """Return the command's output, and the arrays that it wrote."""
    (cwd / "offline.py").write_text(OFFLINE)
    ended = command.run(cwd, f"run={run}", "task=predict", "predict.output=out.npz", *words)
    return ended.output, dict(np.load(cwd / "out.npz"))


def make_moved_run(case, root):
    """Run the case, predict without the kept files, then delete all but the run's folder."""
    project = root / "project"
    project.mkdir()
    (project / "offline.py").write_text(OFFLINE)
    case.make(project)
    # An exported palette computes in float, so its answers can be compared closely.
    words = ["optimization=palette4", "runtime.mode=default", "plugins=[offline]"]
    by_key = {word.partition("=")[0]: word for word in (*words, *case.words.split())}
    run = command.run(project, *by_key.values()).directory
    new, sample = case.new(root)
    shutil.copytree(run, root / "moved")
    shutil.rmtree(run / "model_files", ignore_errors=True)
    _, answers = predict(project, run, f"predict.input={new}")
    shutil.rmtree(project)
    return MovedRun(root / "moved", new, sample, answers)
