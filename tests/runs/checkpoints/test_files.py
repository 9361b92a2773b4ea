import random
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

from runner.errors import UserError
from runner.runs.checkpoints import files
from runner.runs.checkpoints.decision import CheckpointInfo


def write(folder, epoch, **content):
    saved = CheckpointInfo(path=folder / f"model.{epoch:03d}.ckpt", epoch=epoch, step=7)
    files.write(saved, {"state_dict": {"w": torch.arange(300.0)}, **content})
    return saved


def test_the_epoch_is_read_from_the_file_not_its_name(tmp_path):
    write(tmp_path, 3).path.rename(tmp_path / "model.009.ckpt")
    assert [saved.epoch for saved in files.scan(tmp_path)] == [3]


def test_users_state_survives_loading_without_code(tmp_path):
    state = {
        "a": np.arange(3),
        "b": np.float32(2),
        "c": Path("x"),
        "d": OmegaConf.create({"e": [1]}),
    }
    path = write(tmp_path, 1, callbacks=state).path
    torch.load(path, weights_only=True)
    back = files.read(path)["callbacks"]
    assert (back.pop("a") == np.arange(3)).all()
    assert back == {"b": 2.0, "c": Path("x"), "d": {"e": [1]}}


def test_no_flipped_bit_or_cut_changes_what_is_loaded(tmp_path):
    saved = write(tmp_path, 1)
    whole, generator = saved.path.read_bytes(), random.Random(0)
    for attempt in range(150):
        damaged, at = bytearray(whole), generator.randrange(len(whole) - 10)
        if attempt % 5:
            damaged[at] ^= 1 << generator.randrange(8)
        saved.path.write_bytes(damaged if attempt % 5 else whole[: at * (attempt > 0)])
        assert files.scan(tmp_path) == []
    assert len(list(tmp_path.glob("*.damaged*"))) == 150


def test_a_newer_format_is_refused_and_left_in_place(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT", 2)
        saved = write(tmp_path, 1)
    with pytest.raises(UserError, match="newer release"):
        files.scan(tmp_path)
    assert saved.path.exists()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_code_in_a_checkpoint_does_not_run(tmp_path):
    torch.save({"epoch": 0, "global_step": 1, "x": Payload(tmp_path / "ran")}, tmp_path / "a.ckpt")
    with pytest.raises(UserError, match=r"resume\.load"):
        files.inspect_named(str(tmp_path / "a.ckpt"))
    assert not (tmp_path / "ran").exists()
