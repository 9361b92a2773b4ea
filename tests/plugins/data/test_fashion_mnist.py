import functools
import gzip
import hashlib
import struct
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch

from runner.errors import UserError
from runner_plugins.data import fashion_mnist
from runner_plugins.data.fashion_mnist import FashionMNIST
from tests.plugins.data.samples import batch

IMAGES = np.random.RandomState(0).randint(256, size=(24, 28, 28), dtype=np.uint8)
LABELS = np.arange(24, dtype=np.uint8) % 3


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    for name in fashion_mnist.SHA256:
        array = IMAGES if "images" in name else LABELS
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        (tmp_path / "files" / f"{name}.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return tmp_path / "files"


@pytest.fixture
def mirror(folder, tmp_path, monkeypatch):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=folder)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        sums = {f.stem: hashlib.sha256(gzip.decompress(f.read_bytes())) for f in folder.iterdir()}
        monkeypatch.setattr(fashion_mnist, "SHA256", {n: s.hexdigest() for n, s in sums.items()})
        monkeypatch.setattr(fashion_mnist, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(fashion_mnist, "DEBIAN", tmp_path / "absent")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_pixels_and_labels_arrive(folder):
    splits = FashionMNIST(path=str(folder)).load()
    images, labels = batch(splits.test)
    np.testing.assert_allclose(images[:, 0], (IMAGES / 255 - 0.286) / 0.353, atol=1e-6)
    assert labels.tolist() == LABELS.tolist()
    assert (len(splits.train), len(splits.val)) == (22, 2)


def test_augmentation_flips_and_shifts_training_images_only(folder):
    plain, varied = (FashionMNIST(path=str(folder), augment=on).load() for on in (False, True))
    assert torch.equal(batch(plain.val, plain.test)[0], batch(varied.val, varied.test)[0])
    torch.manual_seed(0)
    centre, moves = plain.train[0][0][0, 2:-2, 2:-2], set()
    for image in varied.train.fetch(torch.zeros(400, dtype=torch.int64))[0][:, 0]:
        views = torch.stack([image, image.flip(1)]).unfold(1, 24, 1).unfold(2, 24, 1)
        (move,) = (views == centre).all((3, 4)).nonzero().tolist()
        moves.add(tuple(move))
    assert len(moves) == 2 * 5 * 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-50],
        lambda data: gzip.compress(gzip.decompress(data)[:-1]),
        lambda data: gzip.compress(b"\0\0\x08\x03\xff" + gzip.decompress(data)[5:]),
        lambda data: b"",
    ],
)
def test_a_damaged_file_is_named(folder, damage):
    file = folder / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UserError, match=r"t10k-images-idx3-ubyte\.gz: is missing or damaged"):
        FashionMNIST(path=str(folder)).load()


def test_a_download_happens_once(mirror):
    FashionMNIST().load()
    for file in mirror.iterdir():
        file.unlink()
    assert batch(FashionMNIST().load().test)[1].tolist() == LABELS.tolist()


def test_a_wrong_download_is_not_kept(mirror, tmp_path):
    (mirror / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"other"))
    with pytest.raises(UserError, match="checksum is wrong"):
        FashionMNIST().load()
    assert not list((tmp_path / "cache").rglob("*train-images*"))


@pytest.mark.optional
def test_debians_files_have_the_checksums():
    for name, digest in fashion_mnist.SHA256.items():
        content = gzip.decompress((fashion_mnist.DEBIAN / f"{name}.gz").read_bytes())
        assert hashlib.sha256(content).hexdigest() == digest
    splits = FashionMNIST().load()
    assert [len(splits.train), len(splits.val), len(splits.test)] == [55_000, 5_000, 10_000]
